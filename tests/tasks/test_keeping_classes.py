"""`freeze --classes`: the classes that stay are found as before, and the others are gone from the file."""

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import IMAGES, PICODET, PPYOLOE, REAL, SHAPES, needs_real_data
from tests.importing.from_onnx import families
from tests.importing.from_onnx.spellings import Spelling
from tests.importing.from_onnx.tables import demo_graph
from yolotiny.bundle.bundle import open_bundle
from yolotiny.network.class_choice import with_classes

DEMO_INPUT = {"normalize": "symmetric", "resize": "stretch", "labels": "circle,square,triangle"}


def assert_finds_the_same(whole, cut, names, images=IMAGES[:4], score=0.05):
    assert open_bundle(cut).spec.labels == names
    predictors = [yolotiny.Predictor(bundle, "onnxruntime") for bundle in (whole, cut)]
    count = 0
    for image in images:
        before, after = (predictor(image, score) for predictor in predictors)
        before = before[np.isin(before.labels, names)]
        assert [names[class_id] for class_id in after.class_ids] == list(before.labels)
        np.testing.assert_allclose(after.scores, before.scores, atol=1e-5)
        np.testing.assert_allclose(after.boxes, before.boxes, atol=1e-2)
        count += len(after)
    assert count


def both(weights, folder, classes, **options):
    yolotiny.freeze(weights, folder / "whole", onnx_only=True, **options)
    yolotiny.freeze(weights, folder / "cut", onnx_only=True, classes=classes, **options)
    return folder / "whole", folder / "cut"


@pytest.mark.parametrize(
    "weights", ["demo", PICODET / "export", PPYOLOE / "export"], ids=["demo", "picodet", "ppyoloe"]
)
def test_the_classes_that_stay_are_found_as_before(weights, tmp_path):
    whole, cut = both(weights, tmp_path, "Triangle, 0,triangle")
    assert_finds_the_same(whole, cut, ("triangle", "circle"), score=0.3)
    widths = [open_bundle(one).manifest.network.first_head.row_width for one in (whole, cut)]
    assert widths[1] == widths[0] - 1


@needs_real_data
@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo11n", "yolov5n-fp16", "yolox-nano", "nanodet-m", "picodet-s", "deimv2-atto"])
def test_real_models_keep_their_people_and_cars(name, tmp_path):
    images = sorted((REAL / "coco/images").iterdir())[:12]
    options = {"labels": "coco", "multilabel": True, "images": REAL / "darknet/photos" if "deim" in name else None}
    whole, cut = both(REAL / f"onnx/{name}.onnx", tmp_path, ["car", "person"], **options)
    assert_finds_the_same(whole, cut, ("car", "person"), images, 0.3)


@pytest.mark.parametrize("family", [families.ultralytics, families.yolox, families.nanodet])
def test_each_family_passes_the_check_and_freezes_again(cli, family, tmp_path):
    onnx.save(families.build(family, Spelling(opset=13), metadata=families.ULTRALYTICS), tmp_path / "m.onnx")
    outcome = cli(
        "freeze", "--weights", tmp_path / "m.onnx", "--classes", "square", "--onnx-only", "--out", tmp_path / "b"
    )
    assert "kept square, of 3 classes" in outcome.out
    assert yolotiny.freeze(tmp_path / "b", tmp_path / "again", onnx_only=True)["labels"] == ["square"]


def test_the_last_class_of_several_keeps_its_own_logit_under_yolov7s_formula(tmp_path):
    assert_finds_the_same(*both("demo", tmp_path, "square", formula="yolov7"), ("square",))


def test_a_model_without_a_network_is_filtered_and_can_be_filtered_again(tmp_path):
    onnx.save(demo_graph(), tmp_path / "m.onnx")
    whole, cut = both(tmp_path / "m.onnx", tmp_path, "triangle,square", **DEMO_INPUT)
    assert open_bundle(cut).manifest.network is None
    assert_finds_the_same(whole, cut, ("triangle", "square"))
    yolotiny.freeze(cut, tmp_path / "again", classes="square")
    assert_finds_the_same(whole, tmp_path / "again", ("square",))
    assert yolotiny.export_model(tmp_path / "again", "onnx", tmp_path / "export").checks


def test_thresholds_and_the_background_follow_their_classes(tmp_path):
    options = {"class_score": "triangle=0.9", "background": "square", "onnx_only": True}
    yolotiny.freeze("demo", tmp_path / "a", classes="square,triangle", **options)
    yolotiny.freeze("demo", tmp_path / "b", classes="circle", **options)
    first, second = (open_bundle(tmp_path / name).spec for name in "ab")
    assert (first.class_scores, first.rule.background) == ((first.score, 0.9), 0)
    assert (second.class_scores, second.rule.background) == ((), None)


def test_the_figures_on_data_are_those_of_the_classes_that_stay(tmp_path):
    data = SHAPES / "instances.json"
    settled = yolotiny.freeze("demo", tmp_path / "b", onnx_only=True, classes="triangle", data=data)["settled"]
    assert settled["ap"] == pytest.approx(yolotiny.evaluate(tmp_path / "b", data).ap, abs=1e-3)


def test_a_cut_that_changes_a_score_is_refused(cli, tmp_path, monkeypatch):
    def wrong(model, class_ids, labels):
        return with_classes(model, [one + 1 for one in class_ids], labels)

    monkeypatch.setattr("yolotiny.tasks.keeping_classes.with_classes", wrong)
    outcome = cli("freeze", "--weights", "demo", "--classes", "circle", "--onnx-only", "--out", tmp_path / "b")
    assert (outcome.status, "scores differ" in outcome.err, (tmp_path / "b").exists()) == (1, True, False)


def test_refusals(cli, tmp_path):
    freeze = ("freeze", "--weights", "demo", "--onnx-only", "--out", tmp_path / "b", "--classes")
    cli(*freeze, "cirlce").refused("cirlce", "The nearest is 'circle'")
    cli(*freeze, ",").refused("names no class")
    cli(*freeze, "square", "--background", "square").refused("names no class")
    assert not (tmp_path / "b").exists()
