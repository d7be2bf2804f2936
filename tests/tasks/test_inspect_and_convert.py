import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers import CHECKPOINTS, DATA, FLUID, snapshot
from yolotiny import read_checkpoint
from yolotiny.extras import require
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model

WRAPPED = CHECKPOINTS / "paddle-3.3/wrapped.pdparams"


def test_inspect_accounts_for_every_byte(cli):
    report = cli("inspect", FLUID / "single-adam-schedule", "--json").json
    rows = {row["name"]: row for row in report["tensors"]}
    assert list(rows) == sorted(rows)
    assert report["totals"]["stored_bytes"] == (FLUID / "single-adam-schedule").stat().st_size
    assert (rows["conv2d_0.w_0"]["payload_bytes"], rows["conv2d_0.w_0"]["stored_bytes"]) == (8 * 27 * 4, 894)
    roles = [rows[name]["role"] for name in ("conv2d_0.w_0", "batch_norm_0.w_2", "conv2d_6.w_0", "#000")]
    assert roles == ["parameter", "statistic", "unread", "optimizer state"]
    assert (report["architecture"]["name"], report["architecture"]["classes"], report["problems"]) == (
        "paddle-tiny",
        3,
        [],
    )


def test_inspect_a_model_that_is_no_yolo(cli, tmp_path):
    save_file({"[bold]w": np.array([[1, 2], [3, 6]], "f")}, tmp_path / "m")
    outcome = cli("inspect", tmp_path / "m", "--values", "--json")
    (row,) = outcome.json["tensors"]
    assert (outcome.status, row["mean"], row["max"], row["values"]) == (0, 3, 6, [[1, 2], [3, 6]])
    assert "[bold]w = [[1.0, 2.0], [3.0, 6.0]]" in cli("inspect", tmp_path / "m", "--values").out


def test_a_damaged_file_is_listed_as_far_as_it_goes(cli, tmp_path):
    (path := tmp_path / "cut").write_bytes((FLUID / "single-bare").read_bytes()[:-9])
    outcome = cli("inspect", path, "--json")
    outcome.refused("truncated")
    assert [row["name"] for row in outcome.json["tensors"]] == sorted(p.name for p in (FLUID / "folder").iterdir())[:-1]


def test_inspect_a_bundle(cli, bundle):
    for path in (bundle, bundle / "model.onnx"):
        report = cli("inspect", path, "--json").json
        assert (len(report["tensors"]), report["settings"]["labels"][0]) == (59, "circle")


def test_the_log_never_overwrites_the_checkpoint(cli, tmp_path, monkeypatch):
    folder = shutil.copytree(FLUID / "frozen-combined", tmp_path / "f")
    before = snapshot(folder)
    for target in (folder / "__model__", folder / "__params__"):
        cli("inspect", folder / "__model__", "--log", target).refused("overwrite")
    assert snapshot(folder) == before
    monkeypatch.chdir(tmp_path)
    assert cli("inspect", "f", "--log", "log").out == (tmp_path / "log").read_text()


def test_diff_sees_through_names(cli, arrays, tmp_path):
    arrays["conv2d_10.w_0"].flat[0] += 0.5
    save_file(arrays, tmp_path / "b")
    report = cli("inspect", WRAPPED, "--diff", tmp_path / "b", "--json").json
    assert report["changed"] == [{"name": "conv2d_10.w_0", "detail": "1 of 18,432 values differ, by up to 0.5"}]
    assert (report["same"], len(report["only_in_second"])) == (58, 10)


def test_a_chain_of_conversions_keeps_every_bit(cli, tmp_path):
    source = FLUID / "single-momentum"
    for name in ("a.safetensors", "b.weights", "c.pdparams", "d"):
        assert cli("convert", source, "--out", tmp_path / name).status == 0
        source = tmp_path / name
        assert load_model(source, Choices()).model.spec.preprocessing.normalize.name == "symmetric"
    assert snapshot(source) == snapshot(FLUID / "folder")


def test_paddle_opens_what_we_write(cli, arrays, tmp_path):
    cli("convert", FLUID / "folder-momentum", "--out", tmp_path / "w.pdparams")
    loaded = require("paddle").load(str(tmp_path / "w.pdparams"))
    assert loaded.keys() == arrays.keys()
    assert all(np.array_equal(loaded[name].numpy(), arrays[name]) for name in arrays)


def test_key_surgery(cli, tmp_path):
    names = ["m.a.w", "m.fc.w", "m.se_fc.w", "x.m.a.w", "m.bn.w", "m.bn2.w"]
    (source := tmp_path / "in").write_bytes(pickle.dumps({name: np.ones(2, "f") for name in names}))
    out = tmp_path / "out.safetensors"
    report = cli(
        "convert", source, "--out", out, "--select", "m.", "--strip", "m.", "--drop", "bn", "--backbone", "--json"
    ).json
    assert sorted(load_file(out)) == ["a.w", "bn2.w", "se_fc.w"]
    assert (sorted(report["dropped"]), report["renamed"]["m.a.w"]) == (["m.bn.w", "m.fc.w", "x.m.a.w"], "a.w")
    cli("convert", source, "--out", out, "--strip", "x.").refused("collide")
    cli("convert", source, "--out", out, "--select", "a.").refused("empty")
    assert len(load_file(out)) == 3


def test_backbone_leaves_out_the_heads(cli, tmp_path):
    cli("convert", WRAPPED, "--backbone", "--out", tmp_path / "b.pdparams")
    gone = read_checkpoint(WRAPPED).keys() - read_checkpoint(tmp_path / "b.pdparams").keys()
    assert gone == {f"model.module.head{n}.{part}" for n in (0, 1) for part in ("weight", "bias")}


@pytest.mark.parametrize(
    ("out", "words"), [("in.pdparams", "overwrite"), ("taken", "is not empty"), ("x.onnx", "--to")]
)
def test_convert_overwrites_no_input_and_no_folder(cli, tmp_path, out, words):
    source = shutil.copy(WRAPPED, tmp_path / "in.pdparams")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes").write_text("mine")
    before = snapshot(tmp_path)
    cli("convert", source, "--out", tmp_path / out).refused(words)
    assert snapshot(tmp_path) == before


def test_the_anchors_of_a_graph_survive_conversion(cli, tmp_path):
    cli("convert", DATA / "fluid/frozen-decoded", "--out", tmp_path / "w.pdparams")
    assert load_model(tmp_path / "w.pdparams", Choices()).model.network.heads[1].layer.priors[0] == (10, 11)


def test_a_darknet_backbone_ends_at_the_first_head(cli, arrays, tmp_path):
    report = cli("convert", FLUID / "folder", "--backbone", "--out", tmp_path / "b.weights", "--json").json
    assert report["dropped"]["conv2d_12.w_0"] == "after a gap"
    kept = [array for name, array in arrays.items() if name not in report["dropped"]]
    assert (len(kept), (tmp_path / "b.weights").stat().st_size) == (55, 20 + sum(array.nbytes for array in kept))
