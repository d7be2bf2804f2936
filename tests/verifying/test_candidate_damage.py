"""`verify --candidate` without labels, on files whose boxes are really wrong, and on right ones that look unusual."""

import shutil
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest

import yolotiny
from benchmarks import damages
from tests.helpers import IMAGES, PICODET, REAL, REPORTED, SHAPES, int8_graph, needs_real_data, write_for
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.targets.target import Outputs
from yolotiny.extras import require
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.verifying import export_checks
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.candidates.candidate_checks import check_candidate

DAMAGES = {
    "is this model": lambda model: model,
    "exchanged: circle and triangle": lambda model: damages.classes_exchanged(model, 0, 2),
    "same scores: circle and square": lambda model: damages.classes_moved(model, [0], [1]),
    ": square": lambda model: damages.class_shifted(model, 1, -5),
    "dead at stride 32 and 16: box x, box y": lambda model: damages.box_zeroed(model, range(4)),
    "dead at stride 32: box y": lambda model: damages.box_zeroed(model, [1], head=0),
    "exchanged: box width and box height": lambda model: damages.box_exchanged(model, 2, 3),
    "as with other anchors": lambda model: damages.anchors_scaled(model, 0.9),
    "another normalisation inside it, which makes x / 255": lambda model: damages.renormalised(model, "unit"),
    "exchanged channels (bgr, not rgb)": damages.colours_exchanged,
}


@pytest.fixture(autouse=True)
def _without_children(monkeypatch):
    """These files are whole, so no runtime aborts on them, and each child would take a second."""
    monkeypatch.setattr(export_checks, "in_child", lambda function, *arguments: function(*arguments))


def checked(bundle, path, images=None):
    unlabelled = images and ImageSet.read((), None, images, None, "")
    checks = check_candidate(open_bundle(bundle), path, unlabelled, Limits(0.01))
    return all(check.status == "pass" for check in checks), " ".join(check.detail for check in checks)


def written(model, folder, target="onnx", outputs=Outputs.HEADS, number_format=NumberFormat.FP32, images=IMAGES[:6]):
    return write_for(target, model, folder, outputs, number_format, images)


@pytest.mark.parametrize("words", DAMAGES)
@pytest.mark.parametrize(
    "form",
    [{}, {"target": "litert", "number_format": NumberFormat.INT8}, {"outputs": Outputs.DECODED}],
    ids=["fp32", "int8", "decoded"],
)
def test_damage_is_named(bundle, tmp_path, words, form):
    path = written(DAMAGES[words](open_bundle(bundle).read_model().folded()), tmp_path, **form)
    passed, detail = checked(bundle, path)
    assert (passed, words in detail) == (words == "is this model", True), detail


def test_onnx_runtimes_own_quantization_passes_at_the_heads_and_is_named_after_the_decoding(bundle, tmp_path):
    """Its coarse steps move every box of an anchor that is hardly used, which is no damage."""
    model = open_bundle(bundle).read_model().folded()
    steps = model.spec.preprocessing
    for outputs, words in ((Outputs.HEADS, "is this model"), (Outputs.DECODED, "scores are lost")):
        source = onnx.load(written(model, tmp_path, outputs=outputs))
        if outputs is Outputs.DECODED:
            source.graph.node.append(onnx.helper.make_node("Concat", ["boxes", "scores"], ["rows"], axis=2))
            del source.graph.output[:]
            source.graph.output.append(onnx.helper.make_tensor_value_info("rows", 1, [1, None, 7]))
        inputs = ({"image": steps.to_input(steps.fit(cv2.imread(str(path)))[0][None])} for path in IMAGES[:8])
        reader = SimpleNamespace(get_next=partial(next, inputs, None))
        require("onnxruntime.quantization").quantize_static(source, tmp_path / "int8.onnx", reader)
        assert words in checked(bundle, tmp_path / "int8.onnx")[1]


def test_an_anchor_free_model_in_int8(tmp_path):
    yolotiny.freeze(PICODET / "export", tmp_path / "b", onnx_only=True)
    model = open_bundle(tmp_path / "b").read_model().folded()
    int8 = {"target": "litert", "number_format": NumberFormat.INT8}
    assert checked(tmp_path / "b", written(model, tmp_path, **int8))[0]
    for wrong in (damages.classes_exchanged(model, 0, 1), damages.box_exchanged(model, 0, 2)):
        assert not checked(tmp_path / "b", written(wrong, tmp_path, **int8))[0]


@needs_real_data
@pytest.mark.slow
def test_yolov3_tiny_in_int8_with_person_and_car_exchanged_or_its_box_channels_zeroed(tmp_path):
    yolotiny.freeze(REAL / "darknet/yolov3-tiny.weights", tmp_path / "b", arch="yolov3-tiny", size=256, onnx_only=True)
    model = open_bundle(tmp_path / "b").read_model()
    quantized = int8_graph(model, sorted((REAL / "coco/images").iterdir())[:8])
    exchanged = np.arange(255).reshape(3, 85)
    exchanged[:, [5, 7]] = exchanged[:, [7, 5]]
    endings = {
        "is this model": ("Mul", np.float32(1)),
        "exchanged: person and car": ("Gather", exchanged.ravel()),
        "dead at stride 32 and 16: box x": ("Mul", np.float32(np.arange(255) % 85 >= 4)[:, None, None]),
    }
    for words, (operator, constant) in endings.items():
        (copy := onnx.ModelProto()).CopyFrom(quantized)
        copy.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constant), "damage"))
        for output in copy.graph.output:
            options = {"axis": 1} if operator == "Gather" else {}
            copy.graph.node.append(
                onnx.helper.make_node(operator, [output.name, "damage"], [f"{output.name}!"], **options)
            )
            output.name += "!"
        onnx.save(copy, tmp_path / "m.onnx")
        passed, detail = checked(tmp_path / "b", tmp_path / "m.onnx")
        assert (passed, words in detail) == (words == "is this model", True), detail


@pytest.mark.parametrize(
    ("name", "is_right", "words"),
    [
        ("baked-scale/scale255.xml", False, "a built-in normalisation of x / 255"),
        (
            "calibration/calibrated-0-255.onnx",
            False,
            "first quantizer covers 0 to 255, and the model's input is -1 to 1",
        ),
        ("endings/right.param", True, "is this model"),
        ("endings/wrong-masks.param", False, "wrong masks"),
        ("sigmoid/region.xml", True, "sigmoid already applied to centre, objectness, classes"),
    ],
)
def test_reported_files_get_their_true_cause(bundle, name, is_right, words):
    passed, detail = checked(bundle, REPORTED / f"candidate-{name}")
    assert (passed, words in detail, "other weights" in detail) == (is_right, True, False), detail


def test_final_boxes_that_show_too_little_cannot_be_verified_until_images_show_more(quick_freeze, tmp_path):
    """Under these thresholds the drawn scenes show hardly a square, and the two files differ in nothing else."""
    bundle = quick_freeze(class_score={"square": 0.99})
    model = open_bundle(bundle).read_model().folded()
    path = written(damages.class_shifted(model, 1, -20), tmp_path, outputs=Outputs.BOXES)
    assert not checked(bundle, path)[0]
    assert not checked(bundle, path, SHAPES / "images")[0]
    assert checked(bundle, written(model, tmp_path, outputs=Outputs.BOXES), SHAPES / "images")[0]
    silent = quick_freeze(name="silent", score=1)
    passed, detail = checked(
        silent, written(open_bundle(silent).read_model().folded(), tmp_path, outputs=Outputs.BOXES)
    )
    assert (passed, "cannot be verified without images" in detail) == (False, True)


def test_outputs_that_cannot_be_read_are_not_called_another_model(bundle, tmp_path):
    model = onnx.load(bundle / "model.onnx")
    model.graph.node.append(onnx.helper.make_node("ReduceMax", ["head0"], ["peak"]))
    del model.graph.output[:]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("peak"))
    onnx.save(model, tmp_path / "m.onnx")
    passed, detail = checked(bundle, tmp_path / "m.onnx")
    assert (passed, "cannot be verified" in detail, "is not this model" in detail) == (False, True, False)


def test_images_catch_a_loss_that_is_spread_over_all_weights(bundle, tmp_path):
    blurred = damages.noisy(open_bundle(bundle).read_model().folded(), 0.25, np.random.default_rng(0))
    path = written(blurred, tmp_path, "litert", number_format=NumberFormat.INT8)
    checks = check_candidate(
        open_bundle(bundle), path, ImageSet.read((), None, SHAPES / "images", None, ""), Limits(0.01)
    )
    assert (checks[-1].name, checks[-1].status) == ("candidate accuracy", "fail")


def test_an_export_that_has_lost_its_record_is_no_bare_model(cli, letterboxed, tmp_path):
    yolotiny.export_model(letterboxed, "onnx", tmp_path / "whole")
    for number, (record, words) in enumerate((("", "is empty"), ("{}", "is damaged"), (None, "is missing"))):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        (folder / "export.json").unlink()
        if record is not None:
            (folder / "export.json").write_text(record)
        passed, detail = checked(letterboxed, folder)
        assert (passed, f"export.json {words}" in detail) == (False, True)
        cli("predict", folder, IMAGES[0]).refused(words)
