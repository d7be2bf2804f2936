"""With no image, a model's input is told from its own first steps, its first filters and its family's marks."""

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import DATA, IMAGES, LABELS, SHAPES
from tests.importing.from_onnx.families import CLASSES, PLAIN, activated, build, c2f, last, pyramid, ultralytics, yolox
from tests.importing.from_onnx.spellings import Builder, Grid, run, save
from yolotiny import YolotinyError
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.spec.preprocessing import NORMALIZATIONS

IMAGENET = NORMALIZATIONS["imagenet"]


def spec_of(tmp_path, model, **choices):
    return load_model(save(model, tmp_path / "m.onnx"), Choices(**choices)).model.spec


def fed(spec):
    return " ".join(spec.spelled()[name] for name in ("normalize", "channels"))


def by_channel(b, values):
    return b.constant(np.reshape(values, (1, -1, 1, 1)))


def swapped(b, x):
    return b.op("Gather", x, b.whole(2, 1, 0), axis=1)


def reversed_by_slice(b, x):
    return b.op("Slice", x, b.whole(-1), b.whole(-(2**62)), b.whole(1), b.whole(-1))


def scaled(b, x):
    return b.op("Mul", x, b.constant(1 / 255))


def standardised(order, unit):
    def step(b, x):
        mean, std = (by_channel(b, np.array(values)[::order] / unit) for values in (IMAGENET.mean, IMAGENET.std))
        return b.op("Div", b.op("Sub", x, mean), std)

    return step


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([swapped, scaled], "none bgr"),
        ([scaled, swapped], "none bgr"),
        ([reversed_by_slice], "unit bgr"),
        ([swapped, scaled, swapped], "none rgb"),
        ([standardised(1, 255)], "unit rgb"),
        ([standardised(-1, 1)], "none bgr"),
        ([swapped, scaled, standardised(1, 255)], "none bgr"),
    ],
)
def test_a_graph_is_fed_what_its_own_first_steps_need(tmp_path, steps, expected):
    class Preparing(Builder):
        def image(self):
            x = "images"
            for step in steps:
                x = step(self, x)
            return Grid(x, 3, 1)

    b = Preparing(PLAIN)
    assert fed(spec_of(tmp_path, b.model(ultralytics(b)))) == expected


def with_first_filters_times(model, factor):
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    constants = {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    kernel = (constants | {one.name: one for one in model.graph.initializer})[first.input[1]]
    kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) * np.float32(factor), kernel.name))
    return model


@pytest.mark.parametrize(
    ("family", "factor", "expected"),
    [
        (ultralytics, 1, "unit rgb"),
        (ultralytics, 1 / 255, "none rgb"),
        (yolox, 1, "none bgr"),
        (yolox, 1000, "imagenet rgb"),
    ],
)
def test_the_first_filters_overrule_the_familys_scale(tmp_path, family, factor, expected):
    source = with_first_filters_times(build(family), factor)
    assert fed(spec_of(tmp_path, source)) == expected
    assert fed(spec_of(tmp_path, source, normalize="symmetric", channels="bgr")) == "symmetric bgr"


def heads_on(blocks, activation, bins):
    def family(b):
        grids = pyramid(b, blocks, activation)
        return [b.concat(last(b, x, 4 * bins), last(b, x, CLASSES)) for x in grids]

    return family


def wide_depthwise(activation):
    return lambda b, x: b.conv(x, x.width, 5, activation=activation, groups=x.width)


@pytest.mark.parametrize(
    ("blocks", "activation", "bins", "name", "settings"),
    [
        ([wide_depthwise("silu"), Builder.squeeze_excite], "silu", 1, "RTMDet", {"resize": "top-left"}),
        ([wide_depthwise("leaky")], "leaky", 8, "NanoDet-Plus", {"formula": "distances-from-corner"}),
        ([], "leaky", 8, "NanoDet", {"resize": "letterbox", "padding": "0", "formula": "distances"}),
        ([], "relu6", 8, "NanoDet", {"mean": "127,127,127"}),
        ([c2f], "silu", 1, None, {}),
        ([activated("relu")], "silu", 16, None, {}),
    ],
)
def test_a_family_and_a_licence_are_claimed_only_by_marks(tmp_path, caplog, blocks, activation, bins, name, settings):
    spec = spec_of(tmp_path, build(heads_on(blocks, activation, bins)), labels=LABELS)
    assert spec.family == name
    assert settings.items() <= spec.spelled(every=True).items()
    assert "GPL" not in caplog.text


def test_a_small_object_pp_yoloe_is_not_called_yolov8(tmp_path):
    spec = spec_of(tmp_path, build(ultralytics, blocks=[Builder.squeeze_excite], bins=22))
    assert (spec.family, spec.guesses) == ("PP-YOLOE", ("normalize",))


def test_a_plain_guess_is_refused_until_a_flag_settles_it(tmp_path):
    path = save(build(heads_on([c2f], "silu", 1)), tmp_path / "m.onnx")
    flags = {"labels": LABELS, "onnx_only": True}
    with pytest.raises(YolotinyError, match=r"m\.onnx does not show how its pixels.*--images.*--data.*--normalize"):
        yolotiny.freeze(path, tmp_path / "b", **flags)
    assert not (tmp_path / "b").exists()
    assert yolotiny.freeze(path, tmp_path / "b", normalize="unit", **flags)["origins"]["normalize"] == "given"


def test_images_settle_the_input_of_a_model_whose_batch_norms_are_folded(tmp_path):
    """Its filters are scaled as for other pixels, so the family's default finds nothing."""
    source = save(with_first_filters_times(onnx.load(DATA / "picodet-xs.onnx"), 1 / 58), tmp_path / "m.onnx")
    with pytest.raises(YolotinyError, match="does not show how its pixels are scaled"):
        yolotiny.freeze(source, tmp_path / "b", labels=LABELS, onnx_only=True)
    frozen = yolotiny.freeze(source, tmp_path / "b", labels=LABELS, images=SHAPES / "images", onnx_only=True)
    assert (frozen["preprocessing"]["normalize"], frozen["origins"]["normalize"]) == ("none", "inferred")


def test_a_yolov7_of_one_class_is_scored_by_its_objectness(tmp_path):
    def yolov7(b):
        raws = (last(b, x, 3 * 6) for x in pyramid(b, [], "leaky"))
        tables = (b.op("Reshape", x, b.whole(-1, 3, 6, *b.cells(x))) for x in raws)
        return [b.op("Transpose", table, perm=[0, 1, 3, 4, 2]) for table in tables]

    source = build(yolov7)
    flags = {"anchors": "4,6,8,5,9,12,14,20,24,15,30,34", "nms": 1, "onnx_only": True}
    frozen = yolotiny.freeze(save(source, tmp_path / "m.onnx"), tmp_path / "b", **flags)
    assert (frozen["family"], frozen["formula"]) == ("YOLOv7", "yolov7")
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    raws = run(source, np.float32(pixels[None, ..., ::-1].transpose(0, 3, 1, 2) / 255))
    best = 1 / (1 + np.exp(-max(raw[..., 4].max() for raw in raws)))
    assert yolotiny.Predictor(tmp_path / "b")(pixels).scores[0] == pytest.approx(best, abs=1e-4)
    assert yolotiny.export_model(tmp_path / "b", "onnx", tmp_path / "e", outputs="boxes", images=IMAGES[0].parent)


def test_labels_are_read_from_the_key_character(tmp_path):
    assert spec_of(tmp_path, build(ultralytics, metadata={"character": "\n".join(LABELS)})).labels == LABELS


def test_a_size_that_the_file_states_is_no_guess(tmp_path):
    assert spec_of(tmp_path, build(yolox)).guesses == ()
