"""Reading a network from a graph. The expected values are PaddleDetection's and Paddle's own."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pytest

import yolotiny
from tests.helpers import (
    BACKENDS,
    LABELS,
    MOBILENET,
    REAL,
    SHAPES,
    assert_heads,
    matched_share,
    needs_real_data,
    python,
    seeded_arrays,
    without,
)
from tests.importing.random_graphs import save_random_detector
from yolotiny.exporting.model_formats import ONNX, PADDLE
from yolotiny.extras import installed
from yolotiny.formats.cfg.parsing import parse_cfg
from yolotiny.formats.cfg.presets import NAMED_PRESETS, built_in
from yolotiny.formats.cfg.writing import write_cfg
from yolotiny.formats.frozen import read_graph
from yolotiny.formats.records import write_record
from yolotiny.importing.checkpoints.by_graph import match_graph
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.importing.paddle.operators import OPERATORS
from yolotiny.network.numpy_ops import forward
from yolotiny.runtimes.paddle_inference import parse_program
from yolotiny.tasks.freeze import freeze_checkpoint
from yolotiny.verifying.sources.checking import check_source

PPYOLO = REAL / "paddledetection/ppyolo-tiny"
EXPORTS = [MOBILENET, pytest.param(PPYOLO, marks=needs_real_data)]
pytestmark = pytest.mark.skipif(not installed("paddle"), reason="paddle is not installed")


def assert_gives_heads(weights, folder, **choices):
    model = load_model(weights, Choices(**choices)).model
    assert_heads(lambda image: forward(model.network, model.weights, image), folder / "expected-heads.npz")
    return model


@pytest.fixture(scope="module", params=EXPORTS, ids=lambda folder: folder.name)
def frozen(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("lifted") / "bundle"
    checks = freeze_checkpoint(request.param / "export", out, Choices(), [PADDLE, ONNX]).checks
    assert {check.name: check.status for check in checks}["source graph"] == "pass"
    return request.param, out


def graphs_nms(folder):
    return json.loads((folder / "config-values.json").read_text())["BBoxPostProcess"]["nms"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_export_gives_paddledetections_heads_and_boxes(frozen, backend):
    folder, bundle = frozen
    predictor = yolotiny.Predictor(bundle, backend)
    assert_heads(predictor.raw, folder / "expected-heads.npz")
    detect = partial(predictor, score=graphs_nms(folder)["score_threshold"])
    assert matched_share(lambda path: detect(path).to_json()["detections"], folder / "expected-detections.json") >= 0.95


def test_the_manifest_says_which_file_stated_each_setting(frozen):
    folder, bundle = frozen
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert "assumed" not in manifest["origins"].values()
    assert [manifest["read_from"][name] for name in ("labels", "anchors")] == ["infer_cfg.yml", "model.pdmodel"]
    assert "draw_threshold: 0.5" in (folder / "export/infer_cfg.yml").read_text()
    assert manifest["thresholds"] == {"score": 0.5, "nms": graphs_nms(folder)["nms_threshold"], "max_boxes": 100}
    assert yolotiny.verify(bundle, weights=folder / "model_final.pdparams")


@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: folder.name)
def test_a_frozen_model_loads_another_checkpoint_by_name(folder, tmp_path):
    weights = folder / "model_final.pdparams"
    assert assert_gives_heads(weights, folder, arch=folder / "export").spec.labels == LABELS
    # Paddle 3 writes no names beside its export. The state dict's own table then leads to the graph's.
    assert_gives_heads(weights, folder, arch=shutil.copy(folder / "export/model.pdmodel", tmp_path))


@needs_real_data
def test_ppyolo_tiny_is_recognised_from_its_state_dict():
    model = assert_gives_heads(PPYOLO / "model_final.pdparams", PPYOLO)
    exported = load_model(PPYOLO / "export", Choices()).model
    assert (model.network.name, model.network) == ("ppyolo-tiny", exported.network)


@needs_real_data
@pytest.mark.parametrize("name", ["ppyolo-r18vd", "yolov3-darknet53", "yolov3-mobilenet-v1", "yolov3-mobilenet-v3"])
def test_stock_graphs_with_seeded_values_give_what_paddle_computes(name, tmp_path):
    graph = read_graph(path := shutil.copy(REAL / f"paddledetection/graphs/{name}.pdmodel", tmp_path / "model.pdmodel"))
    arrays = seeded_arrays({key: shape for key, (_, shape) in sorted(graph.parameters.items())})
    path.with_suffix(".pdiparams").write_bytes(b"".join(map(write_record, arrays.values())))
    imported = load_model(path, Choices())
    assert "within" in check_source(imported, imported.binding.trace)
    if name in NAMED_PRESETS:
        assert match_graph(built_in(name), imported.binding.trace.nodes, name)


@pytest.mark.parametrize("pir", [False, True], ids=["program", "pir"])
@pytest.mark.parametrize("seed", range(25))
def test_random_networks_lift_to_the_same_function(tmp_path, seed, pir):
    image, expected = save_random_detector(tmp_path / "model", seed, pir)
    model = load_model(tmp_path, Choices()).model
    for found, wanted in zip(forward(model.network, model.weights, image), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)
    assert parse_cfg(write_cfg(model.network, model.spec.stated()), "again").network == model.network


@pytest.mark.parametrize(
    ("seed", "pir"), [(1, False), (3, False), (1, True), pytest.param(4, True, marks=pytest.mark.slow)]
)
def test_random_networks_pass_every_check(tmp_path, seed, pir):
    save_random_detector(tmp_path / "in/model", seed, pir)
    checks = freeze_checkpoint(tmp_path / "in", tmp_path / "b", Choices(), [PADDLE, ONNX]).checks
    assert {check.name: check.status for check in checks}["source graph"] == "pass"
    verdict = yolotiny.verify(tmp_path / "b", weights=tmp_path / "in")
    assert verdict.passed, verdict


def test_a_graph_that_is_misread_fails_the_check_against_its_source(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "leaky_relu", OPERATORS["relu"])
    with pytest.raises(yolotiny.YolotinyError, match="not read as Paddle runs it"):
        yolotiny.freeze(MOBILENET / "export", tmp_path / "b", onnx_only=True, accept_suspect=True)
    assert not os.listdir(tmp_path)


def test_without_paddle_the_source_check_is_shown_as_skipped(tmp_path):
    child = python(
        "-c", without("paddle"), "freeze", "--weights", MOBILENET / "export", "--onnx-only", "--out", tmp_path / "b"
    )
    assert (child.returncode, "\nskip    source graph" in child.stdout) == (0, True)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda f, x: f.gelu(x), r"operator \d+ \(gelu, which writes %\d+\), this operator is not supported"),
        (lambda f, x: f.interpolate(x, scale_factor=2, mode="bicubic"), "bicubic_interp"),
        (lambda f, x: f.max_pool2d(x, 2, 1), "pool2d.*shrink or grow"),
        (lambda f, x: f.max_pool2d(f.pad(x, [1] * 4, mode="reflect"), 3, 1), "only padding with zeros"),
    ],
)
def test_an_unsupported_operator_is_refused_by_name_and_place(tmp_path, step, words):
    def detector(builder, image):
        return [builder.head(step(builder.functional, builder.head(image)))]

    save_random_detector(tmp_path / "model", 0, True, detector)
    with pytest.raises(yolotiny.YolotinyError, match=words):
        load_model(tmp_path, Choices())


def test_a_graph_with_a_cycle_or_cut_short_or_too_large_is_refused(cli, tmp_path):
    folder = shutil.copytree(MOBILENET / "export", tmp_path / "export")
    whole = (folder / "model.pdmodel").read_bytes()
    cyclic = parse_program(whole)
    relus = [op for op in cyclic.blocks[0].ops if op.type == "relu"]
    relus[0].inputs[0].arguments[0] = relus[1].outputs[0].arguments[0]
    large = parse_program(whole)
    large.blocks[0].ops.extend([relus[0]] * 50_000)
    cases = {"cycle": cyclic.SerializeToString(), "truncated": whole[:30_000], "limit": large.SerializeToString()}
    for words, data in cases.items():
        (folder / "model.pdmodel").write_bytes(data)
        cli("freeze", "--weights", folder, "--onnx-only", "--out", tmp_path / "b").refused("model.pdmodel", words)


def test_a_lifted_model_is_fine_tuned_and_frozen_again(cli, tmp_path):
    data = ("--data", SHAPES / "instances.json", "--epochs", 1, "--size", 96, "--workers", 0)
    assert cli("train", "--weights", MOBILENET / "export", *data, "--out", tmp_path / "run").status == 0
    manifest = yolotiny.freeze(tmp_path / "run", tmp_path / "b", onnx_only=True)
    assert (manifest["labels"], manifest["preprocessing"]["normalize"]) == (list(LABELS), "imagenet")
    assert cli("inspect", MOBILENET / "export", "--json").json["architecture"]["size"] == [160, 160]
