"""A model from ONNX is an ordinary bundle. The real files are held to their own frameworks' answers."""

import json

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import BACKENDS, IMAGES, LABELS, REAL, needs_real_data, python
from tests.importing.from_onnx.families import BLOCKS, ULTRALYTICS, build, ultralytics
from tests.importing.from_onnx.spellings import Builder, Spelling, run, save
from yolotiny.extras import installed

LICENSE = ULTRALYTICS["license"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(build(ultralytics, metadata=ULTRALYTICS, blocks=BLOCKS), tmp_path_factory.mktemp("onnx") / "m.onnx")


@pytest.fixture(scope="module")
def frozen(source):
    """At another size than the file's."""
    has_paddle = installed("paddle")
    yolotiny.freeze(source, source.parent / "bundle", size="128x96", onnx=True, onnx_only=not has_paddle)
    return source.parent / "bundle"


def test_freeze_shows_the_family_the_licence_and_where_each_setting_came_from(cli, source, tmp_path):
    shown = [
        line.split()
        for line in cli("freeze", "--weights", source, "--onnx-only", "--out", tmp_path / "b").out.splitlines()
    ]
    assert ["family", "inferred", "YOLO11"] in shown
    assert ["license", "read", "from", "m.onnx", *LICENSE.split()] in shown
    assert ["size", "read", "from", "m.onnx", "96x64"] in shown
    assert ["padding", "assumed", "114"] in shown
    manifest = cli("freeze", "--weights", source, "--onnx-only", "--out", tmp_path / "b", "--json").json
    assert (manifest["family"], manifest["license"], manifest["labels"]) == ("YOLO11", LICENSE, list(LABELS))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_computes_the_network_at_another_size(frozen, backend):
    builder = Builder(Spelling(), size=(128, 96))
    larger = builder.model(ultralytics(builder, "raw", BLOCKS))
    image = np.random.default_rng(0).random((1, 3, 96, 128), np.float32)
    for ours, theirs in zip(
        yolotiny.Predictor(frozen, backend=backend).raw(image), run(larger, image)[::-1], strict=True
    ):
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_verify_holds_the_bundle_to_its_source(cli, frozen, source, tmp_path):
    assert cli("verify", frozen, "--weights", source).status == 0
    other = save(build(ultralytics, seed=1, blocks=BLOCKS), tmp_path / "other.onnx")
    outcome = cli("verify", frozen, "--weights", other)
    assert outcome.status == 1
    assert "was not frozen from" in outcome.out


def test_the_licence_travels_into_an_export_that_can_be_frozen_again(cli, frozen, tmp_path):
    assert cli("export", frozen, "--to", "onnx", "--outputs", "boxes", "--out", tmp_path / "e").status == 0
    assert json.loads((tmp_path / "e/export.json").read_text())["license"] == LICENSE
    assert "licence" in (tmp_path / "e/README.md").read_text()
    assert LICENSE in [entry.value for entry in onnx.load(tmp_path / "e/model.onnx").metadata_props]
    yolotiny.freeze(tmp_path / "e/model.onnx", tmp_path / "again", onnx_only=True)
    before, after = (yolotiny.Predictor(bundle)(IMAGES[0]) for bundle in (frozen, tmp_path / "again"))
    assert len(before)
    assert after.boxes == pytest.approx(before.boxes, abs=0.01)


def test_inspect_describes_the_file(cli, source):
    out = cli("inspect", source).out
    for words in (
        "in opset 13",
        "input: images float32 [1, 3, 64, 96]",
        " Softmax",
        f"license: {LICENSE}",
        "family: YOLO11",
    ):
        assert words in out


def matched(expected, found):
    """The share of detections that both lists have, for each image. Extra ones count against."""
    hits = 0
    for wanted, got in zip(expected, found, strict=True):
        hits += sum(
            any(
                one["label"] == entry["label"]
                and abs(one["score"] - entry["score"]) <= 0.01
                and np.abs(np.subtract(one["box"], entry["box"])).max() <= 1.5
                for one in got
            )
            for entry in wanted
        )
    return hits / sum(map(max, map(len, expected), map(len, found)))


@needs_real_data
@pytest.mark.parametrize(
    ("name", "folder"),
    [("yolo11n", "coco/images"), ("yolo26-shapes", "shapes/images"), ("yolov8n-bccd", "bccd/JPEGImages")],
)
@pytest.mark.slow
def test_real_files_give_ultralytics_own_detections(cli, tmp_path, name, folder):
    yolotiny.freeze(REAL / f"onnx/{name}.onnx", tmp_path / "b", onnx_only=True)
    expected = json.loads((REAL / f"onnx/{name}.expected.json").read_text())
    images = [REAL / folder / image for image in expected]
    lines = cli("predict", tmp_path / "b", *images, "--json").lines
    assert matched(list(expected.values()), [line["detections"] for line in lines]) >= 0.95
    if name == "yolo11n" and installed("ncnn"):
        assert cli("export", tmp_path / "b", "--to", "ncnn", "--out", tmp_path / "e").status == 0
        lines = map(json.loads, python(tmp_path / "e/run.py", *images).stdout.splitlines())
        assert matched(list(expected.values()), [line["detections"] for line in lines]) >= 0.95


@needs_real_data
@pytest.mark.parametrize(("name", "ap50"), [("yolox-nano", 0.454), ("nanodet-m", 0.398)])
@pytest.mark.slow
def test_real_files_that_state_nothing_score_as_their_published_code_does(cli, tmp_path, name, ap50):
    yolotiny.freeze(REAL / f"onnx/{name}.onnx", tmp_path / "b", labels=REAL / "darknet/coco.names", onnx_only=True)
    thresholds = ("--score", 0.005, "--nms", 0.45)
    result = cli("eval", tmp_path / "b", "--data", REAL / "coco/instances.json", *thresholds, "--json").json
    assert result["ap50"] == pytest.approx(ap50, abs=0.01)
