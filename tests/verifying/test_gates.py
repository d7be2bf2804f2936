"""The gate checks the model at its own thresholds."""

import json

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

import yolotiny
from tests.helpers import AS_SAVED, FLUID, IMAGES, SHAPES, check_named, python, without

DATA = ("--data", SHAPES / "instances.json", "--images", SHAPES / "images")


def test_a_bundle_that_finds_almost_nothing_fails_its_baseline(cli, quick_freeze):
    good, timid = quick_freeze(name="good"), quick_freeze(name="timid", score=0.99)
    outcome = cli("verify", timid, "--baseline", good, *DATA, "--min-recall", 0.99, "--min-precision", 0.5, "--json")
    assert outcome.status == 1
    assert [check_named(outcome, name)["status"] for name in ("baseline", "recall")] == ["fail", "fail"]
    assert "score 0.99 against 0.5" in check_named(outcome, "baseline")["detail"]
    assert cli("verify", good, "--baseline", timid, *DATA, "--min-recall", 0.8, "--min-precision", 0.8).status == 0


def test_low_precision_fails_with_the_share_of_boxes_that_are_right(cli, quick_freeze):
    """Each true box is found, and only once rightly."""
    eager = quick_freeze(score=0.001, nms=0.99)
    detections = sum(map(len, yolotiny.Predictor(eager).batch(IMAGES)))
    true_boxes = len(json.loads(DATA[1].read_text())["annotations"])
    outcome = cli("verify", eager, *DATA, "--min-precision", 0.9, "--json")
    assert [one["name"] for one in outcome.json["checks"] if one["status"] == "fail"] == ["precision"]
    assert check_named(outcome, "precision")["values"]["precision"] == pytest.approx(true_boxes / detections, rel=0.01)
    assert outcome.status == 1


def test_a_lost_class_cannot_hide_in_the_mean(cli, quick_freeze, arrays, tmp_path):
    arrays = {name: np.array(values) for name, values in arrays.items()}
    for name, values in arrays.items():
        if name.startswith("conv2d") and name.endswith(".b_0"):
            values[5::8] = -60
    save_file(arrays, tmp_path / "w.safetensors")
    worse = quick_freeze(tmp_path / "w.safetensors", "worse", accept_suspect=True)
    flags = ("--baseline", quick_freeze(), *DATA, "--max-drop", 0.9, "--json")
    baseline = check_named(cli("verify", worse, *flags), "baseline")
    assert (baseline["status"], "circle" in baseline["detail"]) == ("fail", True)
    assert check_named(cli("verify", worse, *flags, "--max-class-drop", 1), "baseline")["status"] == "pass"


def test_a_config_holds_flags_and_typed_ones_win(cli, tmp_path):
    config = tmp_path / "yolotiny.toml"
    config.write_text(
        'weights = "demo"\n[freeze]\nout = "b"\nonnx-only = true\nscore = 0.3\nnms = 0.6\n'
        "[verify]\nmax_size_mb = 0.01\n"
    )
    thresholds = cli("freeze", "--config", config, "--score", 0.4, "--json").json["thresholds"]
    assert (thresholds["score"], thresholds["nms"]) == (0.4, 0.6)
    assert cli("verify", tmp_path / "b", "--config", config).status == 1
    assert cli("verify", tmp_path / "b", "--config", config, "--max-size-mb", 9).status == 0
    assert cli("verify", "--config", config, "--max-size-mb", 9, "--json").json["subject"] == str(tmp_path / "b")
    for empty in ("", "# nothing\n[verify]\n"):
        config.write_text(empty)
        cli("verify", tmp_path / "b", "--config", config).refused(config, "sets nothing")
    config.write_text("[verify]\nmin-recal = 0.5\n")
    cli("freeze", "--config", config).refused(config, "min-recal", "min-recall")


def test_diagnose_says_what_it_could_not_test_and_draws_a_sheet(cli, quick_freeze, tmp_path):
    outcome = cli("diagnose", quick_freeze(), "--images", SHAPES / "images", "--sheet", tmp_path / "s.png", "--json")
    assert "anchors" in str(outcome.json["untested"])
    assert cv2.imread(str(tmp_path / "s.png")).std() > 10


def test_verify_fails_when_no_backend_ran(tmp_path):
    yolotiny.freeze("demo", tmp_path / "b")
    child = python("-c", without("paddle", "openvino"), "verify", tmp_path / "b")
    assert (child.returncode, "Traceback" in child.stderr) == (1, False)


def test_an_installed_backend_that_cannot_load_the_model_fails(bundle, monkeypatch):
    def broken(*_):
        raise cv2.error("is not usable")

    monkeypatch.setattr(cv2.dnn, "readNetFromONNX", broken)
    assert {one.name: one.status for one in yolotiny.verify(bundle).checks}["outputs opencv"] == "fail"


@pytest.mark.parametrize(
    "source", [AS_SAVED / "cut.weights", FLUID / "single-bare", AS_SAVED / "pytorch/zip.pt"], ids=lambda path: path.name
)
@pytest.mark.parametrize("length", [13, 30, 101, 999])
def test_a_known_format_that_ends_early_is_truncated(cli, tmp_path, source, length):
    (tmp_path / source.name).write_bytes(source.read_bytes()[:length])
    cli("freeze", "--weights", tmp_path / source.name, "--out", tmp_path / "b").refused("truncated")


@pytest.mark.parametrize(
    ("start", "word"),
    [
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"\x1c\0\0\0TFL3", "LiteRT"),
        (b"7767517\n", "ncnn"),
        (b"<!DOCTYPE html>", "HTML"),
    ],
)
def test_a_file_of_another_kind_is_named_and_not_called_damaged(cli, tmp_path, start, word):
    (tmp_path / "w").write_bytes(start + b"abc " * 99)
    outcome = cli("freeze", "--weights", tmp_path / "w", "--out", tmp_path / "b")
    outcome.refused(word)
    assert "damaged" not in outcome.err.replace(str(tmp_path), "")
