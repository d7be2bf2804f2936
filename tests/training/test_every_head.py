"""`train` on imported models, whose batch norms are folded, with each kind of head."""

import json
from dataclasses import replace

import numpy as np
import paddle
import pytest

import yolotiny
from tests.helpers import LABELS, PICODET, PPYOLOE, REAL, SHAPES, needs_real_data
from yolotiny.bundle.bundle import open_bundle
from yolotiny.bundle.manifest import Manifest
from yolotiny.exporting.model_formats import ONNX
from yolotiny.network.blocks import Part
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.tasks.freeze import write_bundle
from yolotiny.training import stepping
from yolotiny.training.options import Options
from yolotiny.training.start import start_detector

# Each kind, with its NMS threshold.
HEADS = {
    "yolov8": (DistanceHead((), 3, 8), 0.7),
    "yolo26": (DistanceHead((), 3, 1), 1.0),
    "picodet": (DistanceHead((), 3, 8, aligned=True, classes_first=True), 0.5),
    "yolox": (CentreSizeHead((), 3), 0.45),
    "yolov5": (AnchorHead((), 3, ((16.0, 16.0), (40.0, 40.0)), (0,), 2.0, squared_sizes=True), 0.45),
}


@pytest.fixture
def eight_images(tmp_path):
    """Under other names than the models', so that no class is known at the start."""
    whole = json.loads((SHAPES / "instances.json").read_text())
    images = [{**one, "file_name": str(SHAPES / "images" / one["file_name"])} for one in whole["images"][:8]]
    boxes = [box for box in whole["annotations"] if box["image_id"] in [one["id"] for one in images]]
    categories = [{**one, "name": f"a {one['name']}"} for one in whole["categories"]]
    (tmp_path / "eight.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return tmp_path / "eight.json"


def with_blank_heads(bundle, name, folder):
    """Write the demo with folded batch norms, and with heads of this kind that know nothing."""
    model = open_bundle(bundle).read_model().folded()
    head, nms = HEADS[name]
    layers = list(model.network.layers)
    for placed, mask in zip(model.network.heads, [(1,), (0,)], strict=True):
        head = replace(head, mask=mask) if name == "yolov5" else head
        (source,) = placed.layer.sources
        layers[source] = replace(layers[source], filters=head.width)
        layers[placed.index] = replace(head, sources=(source,))
    network = replace(model.network, layers=tuple(layers), built_in=False)
    weights = dict(model.weights)
    for block in network.head_blocks:
        weights[block.kernel] = np.random.default_rng(0).normal(0, 0.01, block.shapes[block.kernel]).astype("f")
        weights[block.names[Part.BIAS]] = head.starting_bias()
    model = replace(model, weights=weights, spec=replace(model.spec, nms=nms)).with_network(network)
    write_bundle(model, Manifest.of(model), [ONNX], folder / "start")
    return folder / "start"


def overfitted(weights, data, folder, epochs, **options):
    """Return the run's AP50 on its own images after one epoch, and that of its frozen end."""
    plain = {"augment": False, "workers": 0, "weights_only": True, "size": 128}
    run = yolotiny.train(data, folder / "run", weights=weights, epochs=epochs, **plain | options)
    yolotiny.freeze(run.path, folder / "b", onnx_only=True)
    return run.history[0]["ap50"], yolotiny.evaluate(folder / "b", data).ap50


@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head_overfits_eight_images(name, bundle, eight_images, tmp_path):
    first, last = overfitted(with_blank_heads(bundle, name, tmp_path), eight_images, tmp_path, 45, lr=0.0015, batch=1)
    assert first < 0.3
    assert last > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    [
        PICODET / "export",
        PPYOLOE / "export",
        *(
            pytest.param(REAL / f"onnx/{name}.onnx", marks=needs_real_data)
            for name in ("yolo11n", "yolo26n-int8", "nanodet-m", "yolox-nano")
        ),
    ],
    ids=lambda path: path.parent.name if path.name == "export" else path.stem,
)
def test_each_family_learns_new_classes(weights, eight_images, tmp_path):
    options = {"batch": 4, "size": 192, "lr": 0.002} if weights.is_dir() else {"batch": 2}
    first, last = overfitted(weights, eight_images, tmp_path, 40, **options)
    assert last > max(first, 0.9)


@pytest.mark.parametrize("weights", ["demo", PICODET / "export"], ids=["anchors", "distances"])
def test_the_boxes_and_the_classes_that_stay_keep_their_weights(weights, tmp_path):
    yolotiny.freeze(weights, tmp_path / "old", onnx_only=True)
    old = open_bundle(tmp_path / "old").read_model()
    new, _ = start_detector(Options(weights=str(tmp_path / "old")), ("star", "Triangle", "circle", "ring"), 4)
    pixels = SHAPES / "images/00.jpg"
    engines = (unsaved_engine(model) for model in (old, new))
    before, after = (next(iter(engine.stream([pixels], engine.spec))) for engine in engines)
    before = before[before.class_ids != LABELS.index("square")]
    after = after[np.isin(after.class_ids, [1, 2])]
    assert [label.lower() for label in after.labels] == list(before.labels) != []
    np.testing.assert_allclose(after.boxes, before.boxes, atol=1e-3)
    np.testing.assert_allclose(after.scores, before.scores, atol=1e-5)


def test_a_folded_run_resumes_to_the_same_bits_on_any_number_of_cores(bundle, eight_images, tmp_path, monkeypatch):
    options = {"weights": with_blank_heads(bundle, "yolov8", tmp_path), "size": 64, "epochs": 2, "workers": 0}
    yolotiny.train(eight_images, tmp_path / "whole", **options)
    monkeypatch.setattr(stepping, "usable_cores", lambda: 1)
    with monkeypatch.context() as patch:
        patch.setattr("yolotiny.training.loop.log.info", lambda text, *_: text.startswith("epoch") and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            yolotiny.train(eight_images, tmp_path / "cut", **options)
    yolotiny.train(out=tmp_path / "cut", resume=True, workers=0)
    whole, resumed = (yolotiny.read_checkpoint(tmp_path / name / "last.safetensors") for name in ("whole", "cut"))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


def test_parts_add_up_and_steps_follow_the_scales():
    start = np.ones((2, 1), np.float32)
    with paddle.utils.unique_name.guard():
        stepper = stepping.Stepper({"w": start}, (), {"w": np.float32([[1], [1 / 64]])}, 0)
        loss = stepper.step(lambda tensors, part: (part * tensors["w"]).sum(), [1.0, -3.0], 0.5)
    # Adam's first step is as long as its rate, against the sign of the summed gradient.
    assert loss == -4
    np.testing.assert_allclose(stepper.weights()["w"].ravel(), [1.5, 1 + 0.5 / 64], rtol=1e-5)
