"""Layers that graphs spell in reshapes and products. The expected values are those of Paddle's executor."""

import numpy as np
import pytest

import yolotiny
from tests.exporting.test_export import ALL, heads_of_export
from tests.importing.random_graphs import save_random_detector
from yolotiny.bundle.bundle import open_bundle
from yolotiny.extras import installed
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.numpy_ops import forward

pytestmark = pytest.mark.skipif(not installed("paddle"), reason="paddle is not installed")


def shuffle(builder, x, groups=4):
    paddle, (_, width, rows, columns) = builder.paddle, x.shape
    grouped = paddle.reshape(x, [-1, groups, width // groups, rows, columns])
    return paddle.reshape(paddle.transpose(grouped, [0, 2, 1, 3, 4]), [-1, width, rows, columns])


def focus(builder, x, corners=((0, 0), (1, 0), (0, 1), (1, 1))):
    parts = [builder.paddle.strided_slice(x, [2, 3], list(corner), [10**6] * 2, [2, 2]) for corner in corners]
    return builder.paddle.concat(parts, 1)


def attention(builder, x):
    """As YOLO11 has it: two groups, keys half as wide as values, and the values used once more."""
    paddle, (_, _, rows, columns) = builder.paddle, x.shape
    table = paddle.reshape(builder.head(x, 16), [-1, 2, 8, rows * columns])
    queries, keys, values = paddle.split(table, [2, 2, 4], 2)
    likeness = paddle.scale(builder.matmul(paddle.transpose(queries, [0, 1, 3, 2]), keys), 2**-0.5)
    mixed = builder.matmul(values, builder.functional.softmax(likeness), transpose_y=True)
    return paddle.add(*(paddle.reshape(one, [-1, 8, rows, columns]) for one in (mixed, values)))


def bilinear(builder, x, corners=False):
    return builder.functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=corners)


STEPS = {
    "shuffle": (shuffle, "channel_shuffle"),
    "shuffle operator": (lambda builder, x: builder.functional.channel_shuffle(x, 2), "channel_shuffle"),
    "focus": (focus, "space_to_depth"),
    "by rows": (lambda builder, x: focus(builder, x, ((0, 0), (0, 1), (1, 0), (1, 1))), "space_to_depth"),
    "unshuffle": (lambda builder, x: builder.functional.pixel_unshuffle(x, 2), "space_to_depth"),
    "attention": (attention, "attention"),
    "bilinear": (bilinear, "bilinear"),
    "bilinear by corners": (lambda builder, x: bilinear(builder, x, corners=True), "bilinear"),
}


def around(*steps):
    def detector(builder, image):
        x = builder.functional.max_pool2d(builder.head(image, 8), 2, 2)
        for step in steps:
            x = builder.head(step(builder, x), 8)
        return [builder.head(x)]

    return detector


@pytest.mark.parametrize("pir", [False, True], ids=["program", "pir"])
@pytest.mark.parametrize("name", STEPS)
def test_each_spelling_becomes_its_layer(tmp_path, name, pir):
    step, kind = STEPS[name]
    image, (expected,) = save_random_detector(tmp_path / "model", 0, pir, around(step))
    model = load_model(tmp_path, Choices()).model
    assert kind in [layer.kind() for layer in model.network.layers]
    np.testing.assert_allclose(forward(model.network, model.weights, image)[0], expected, atol=1e-4)


def test_a_rearrangement_that_is_no_layer_is_refused_by_its_place(tmp_path):
    save_random_detector(tmp_path / "model", 0, True, around(lambda builder, x: x.transpose([0, 1, 3, 2])))
    with pytest.raises(yolotiny.YolotinyError, match=r"operator \d+ \(transpose.*rearranged in a way"):
        load_model(tmp_path, Choices())


@pytest.fixture(scope="module")
def all_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composites")
    detector = around(*(step for step, _ in STEPS.values()))
    return folder / "in", *save_random_detector(folder / "in/model", 0, True, detector)


@pytest.mark.parametrize("options", [{"end_to_end": True}, {"paddle_format": "pir", "onnx": True}])
def test_they_freeze_and_agree_on_every_backend(cli, all_steps, tmp_path, options):
    folder, image, (expected,) = all_steps
    assert yolotiny.freeze(folder, tmp_path / "b", **options)["network"] is None
    verdict = yolotiny.verify(tmp_path / "b", weights=folder, require=["paddle", "onnxruntime", "openvino", "opencv"])
    assert verdict.passed, verdict
    np.testing.assert_allclose(yolotiny.Predictor(tmp_path / "b").raw(image)[0], expected, atol=1e-3)
    assert open_bundle(tmp_path / "b").manifest.network == load_model(folder, Choices()).model.network
    cli("convert", tmp_path / "b", "--out", tmp_path / "a.weights").refused("channel shuffle", "Darknet does not")


@pytest.mark.parametrize("target", ALL)
def test_every_export_target_computes_them(all_steps, tmp_path, target):
    folder, image, (expected,) = all_steps
    file = heads_of_export(load_model(folder, Choices()).model, target, tmp_path / "e")
    axes = (0, 2, 3, 1) if target == "litert" else (0, 1, 2, 3)
    found = file.run(np.ascontiguousarray(image[:1].transpose(axes)))["head0"]
    np.testing.assert_allclose(found, expected[:1].transpose(axes), atol=1e-3)
