"""Commands take whatever `freeze` takes, and everything that runs a bundle runs an export folder."""

import gc
import json
import pickle
import shutil
import tempfile

import numpy as np
import pytest
from fastapi.testclient import TestClient

import yolotiny
from tests.helpers import DATA, FLUID, IMAGES, SHAPES, assert_detections, flip_bit
from yolotiny.predicting.opening import EngineChoices
from yolotiny.serving.options import ServeOptions
from yolotiny.serving.routes import build_api
from yolotiny.tasks.verify import verified_engine

COCO = SHAPES / "instances.json"
CHECKPOINT = FLUID / "single-bare"


def test_a_checkpoint_is_frozen_on_the_way_and_nothing_is_left(cli, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    assert yolotiny.evaluate(CHECKPOINT, COCO).ap50 == pytest.approx(1, abs=0.001)
    assert yolotiny.compare(CHECKPOINT, DATA / "picodet-xs.onnx", COCO).ap50["new"] == pytest.approx(0.993, abs=0.01)
    yolotiny.export_model(CHECKPOINT, "onnx", tmp_path / "e")
    outcome = cli("predict", "demo", IMAGES[0])
    assert ("1 triangle, 1 circle" in outcome.out, "were assumed" in outcome.err) == (True, True)
    del outcome
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_it_gets_the_same_checks(cli, tmp_path):
    (tmp_path / "cut").write_bytes(CHECKPOINT.read_bytes()[:-100])
    cli("predict", tmp_path / "cut", IMAGES[0]).refused("cut is truncated")


@pytest.fixture(scope="module", params=["onnx", "openvino", "litert", "ncnn"])
def export(request, bundle, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "e"
    yolotiny.export_model(bundle, request.param, out)
    return out


def test_a_predictor_takes_an_export(export):
    predictor = pickle.loads(pickle.dumps(yolotiny.Predictor(export, device="cpu", threads=2)))
    assert_detections(predictor, SHAPES / "expected-detections.json", SHAPES / "images")
    for streamed, image in zip(predictor.stream(IMAGES), IMAGES, strict=True):
        np.testing.assert_allclose(streamed.boxes, predictor(image).boxes, atol=0.01)
    assert yolotiny.evaluate(predictor, COCO).ap == pytest.approx(0.896, abs=0.001)


def test_bench_and_serve_take_an_export(export, cli):
    (row,) = cli("bench", export, "--runs", 2, "--threads", 1, "--json").json["rows"]
    assert row["backend"].startswith(json.loads((export / "export.json").read_text())["target"])
    api = build_api(verified_engine(export, EngineChoices(threads=1)), ServeOptions(str(export)).limits)
    with TestClient(api) as client:
        assert len(client.post("/predict", content=IMAGES[0].read_bytes()).json()["detections"]) == 2
        assert client.get("/model").json()["labels"] == ["circle", "square", "triangle"]


def test_a_changed_export_is_not_served_and_another_device_is_refused(export, tmp_path, cli):
    copy = shutil.copytree(export, tmp_path / "e")
    if not (copy / "model.onnx").exists():
        cli("predict", copy, IMAGES[0], "--device", "webgpu").refused("does not run on webgpu")
    flip_bit(max(copy.glob("model.*"), key=lambda path: path.stat().st_size))
    with pytest.raises(yolotiny.YolotinyError, match="changed since the export"):
        verified_engine(copy, EngineChoices())


@pytest.mark.parametrize(
    "command",
    ["export {e} --to onnx --out {out}", "predict {e}/model.onnx demo", "deploy {e} --target docker --out {out}"],
)
def test_an_export_is_never_frozen_without_its_settings(cli, tmp_path, command):
    words = (word.format(e=DATA / "format-4/export", out=tmp_path / "out") for word in command.split())
    cli(*words).refused("is an export, not a bundle")


@pytest.mark.parametrize(("record", "is_ours"), [('{"tool": "another"}', False), ('{"form', True), ("", True)])
def test_only_our_own_or_a_broken_export_json_marks_an_export(cli, bundle, tmp_path, record, is_ours):
    shutil.copy(bundle / "model.onnx", tmp_path)
    (tmp_path / "export.json").write_text(record)
    for model in (tmp_path, tmp_path / "model.onnx"):
        assert cli("predict", model, "demo").status == (2 if is_ours else 0)
