import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import IMAGES, SHAPES, flip_bit, reseal, snapshot
from yolotiny.exporting import quantization
from yolotiny.measuring.judging import divide

DATA = SHAPES / "instances.json"


def prefer_int8(content):
    for variant in content["variants"]:
        variant["images_per_second"] = 9 if variant["precision"] == "int8" else 1


@pytest.fixture(scope="module")
def optimized(letterboxed, tmp_path_factory):
    out = shutil.copytree(letterboxed, tmp_path_factory.mktemp("optimized") / "b")
    yolotiny.optimize(out, data=DATA, max_drop=0.2)
    reseal(out, prefer_int8)
    return out


def test_calibration_and_judging_are_disjoint():
    calibrated, judged = divide(206)
    assert calibrated
    assert sorted(calibrated + judged) == list(range(206))


def test_auto_uses_the_fastest_kept_choice(optimized, letterboxed):
    assert (yolotiny.Predictor(optimized).precision, yolotiny.Predictor(letterboxed).precision) == ("int8", "fp32")
    assert yolotiny.Predictor(optimized, "opencv").precision.startswith("fp32")
    assert yolotiny.evaluate(optimized, DATA).ap50 > 0.8
    assert {check.name: check.status for check in yolotiny.verify(optimized).checks}["precision int8"] == "pass"


def test_verify_covers_the_int8_file(optimized, tmp_path):
    copy = shutil.copytree(optimized, tmp_path / "b")
    flip_bit(copy / "model.int8.onnx")
    assert [check.name for check in yolotiny.verify(copy).checks if check.status == "fail"] == ["hash model.int8.onnx"]


def test_int8_that_is_wrong_on_this_machine_falls_back_aloud(optimized, tmp_path, caplog):
    copy = shutil.copytree(optimized, tmp_path / "b")
    model = onnx.load(copy / "model.int8.onnx")
    next(node for node in model.graph.node if node.op_type == "MaxPool").op_type = "AveragePool"
    onnx.save(model, copy / "model.int8.onnx")
    reseal(copy)
    assert not yolotiny.Predictor(copy).precision.startswith("int8")
    assert "not using int8" in caplog.text
    with pytest.raises(yolotiny.YolotinyError, match="not right in int8"):
        yolotiny.Predictor(copy, precision="int8")
    assert [check.name for check in yolotiny.verify(copy).checks if check.status == "fail"] == ["precision int8"]


def test_without_labels_what_disagrees_with_fp32_is_not_kept(cli, own_bundle, monkeypatch):
    quantize = quantization.quantize

    def spoiling(model, *rest, **options):
        flipped = {name: np.flip(array, 0) if array.ndim == 4 else array for name, array in model.weights.items()}
        return quantize(replace(model, weights=flipped), *rest, **options)

    monkeypatch.setattr(quantization, "quantize", spoiling)
    rows = {row["precision"]: row for row in cli("optimize", own_bundle, "--images", SHAPES / "images", "--json").json}
    assert (rows["fp32"]["kept"], rows["fp32"]["ap50"], rows["int8"]["kept"]) == (True, pytest.approx(1), False)
    assert "int8" not in json.dumps(json.loads((own_bundle / "manifest.json").read_text())["files"])
    assert not (own_bundle / "model.int8.onnx").exists()


def test_too_few_images_change_nothing(cli, own_bundle, tmp_path):
    shutil.copy(IMAGES[0], tmp_path)
    before = snapshot(own_bundle)
    cli("optimize", own_bundle, "--images", tmp_path).refused("at least 8")
    assert snapshot(own_bundle) == before


def test_bench_reports_each_kept_precision(cli, optimized):
    rows = cli("bench", optimized, "--backend", "onnxruntime", "--runs", 5, "--json").json["rows"]
    assert {row["precision"] for row in rows} == {"fp32", "fp32+trim", "int8", "int8+trim"}
    for row in rows:
        assert list(row["stages_ms"]) == ["decode", "resize", "network", "boxes"]
        assert row["p99_ms"] >= row["median_ms"] > 0 < row["memory_mb"]


def test_a_bundle_that_was_frozen_again_meanwhile_survives(quick_freeze, monkeypatch):
    bundle = quick_freeze()

    def freeze_meanwhile(*_):
        quick_freeze(score=0.3)

    monkeypatch.setattr("yolotiny.tasks.optimize._Trials.try_lower_precisions", freeze_meanwhile)
    with pytest.raises(yolotiny.YolotinyError, match="newer bundle was kept"):
        yolotiny.optimize(bundle, images=SHAPES / "images")
    assert json.loads((bundle / "manifest.json").read_text())["thresholds"]["score"] == 0.3
    assert yolotiny.verify(bundle).passed
