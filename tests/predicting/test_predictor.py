import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from tests.helpers import BACKENDS, IMAGES, SHAPES, assert_detections, flip_bit, python, reseal
from yolotiny import Predictor, YolotinyError
from yolotiny.bundle.bundle import open_bundle
from yolotiny.concurrency.overlap import ordered_map
from yolotiny.extras import require
from yolotiny.images.loading import load_with_size
from yolotiny.predicting.decoding import final_boxes
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.runtimes.openvino import winograd
from yolotiny.runtimes.openvino.core import core


def assert_same(first, second):
    assert first.labels.tolist() == second.labels.tolist()
    np.testing.assert_allclose(first.boxes, second.boxes, atol=0.01)


@pytest.fixture(scope="module")
def predictor(bundle):
    return Predictor(bundle)


@pytest.mark.parametrize("backend", BACKENDS)
def test_detections_equal_paddle_1_8(bundle, backend):
    assert_detections(Predictor(bundle, backend), SHAPES / "expected-detections.json", SHAPES / "images")


def test_decoding_by_arithmetic(everything, quick_freeze):
    spec = open_bundle(quick_freeze(everything, labels=None)).manifest.spec
    heads = [np.full(shape, -20, np.float32) for shape in ((14, 4, 8), (7, 8, 16), (7, 16, 32))]
    heads[0][7:, 2, 5] = [np.log(3), 0, np.log(2), 0, 0, 20, np.log(3)]
    boxes, scores, class_ids = final_boxes(spec.heads.named([head[None] for head in heads]), spec)
    x, y = (5 + 0.75 * 1.2 - 0.1) * 8, 2.5 * 8
    np.testing.assert_allclose(boxes, [[x - 30, y - 10, x + 30, y + 10]] * 2, atol=1e-4)
    assert (scores.tolist(), class_ids.tolist()) == (pytest.approx([0.5, 0.375]), [0, 1])


def test_letterboxed_boxes_return_to_source_pixels(letterboxed):
    predictor, square = Predictor(letterboxed), cv2.resize(cv2.imread(str(IMAGES[0])), (256, 256))
    square[:32] = square[224:] = 128
    expected, found = predictor(square), predictor(square[32:224].repeat(2, 0).repeat(2, 1))
    assert len(found)
    np.testing.assert_allclose(found.boxes, ((expected.boxes - [0, 32, 0, 32]) * 2).clip(0, [512, 384] * 2), atol=0.01)


def test_every_kind_of_image_argument(predictor):
    path = IMAGES[1]
    for image in (str(path), path.read_bytes(), Image.open(path), cv2.imread(str(path))):
        assert_same(predictor(image), predictor(path))


@pytest.mark.parametrize("shape", [(1, 1, 3), (10, 10000, 3), (10000, 10)])
def test_extreme_sizes(letterboxed, shape):
    found = Predictor(letterboxed, precision="fp32+trim")(np.zeros(shape, np.uint8), score=0)
    assert len(found)
    assert ((found.boxes >= 0) & (found.boxes <= [shape[1], shape[0]] * 2)).all()


def test_detections_are_sorted_and_sliceable(predictor):
    found = predictor(IMAGES[1], score=0.25)
    assert found.scores.tolist() == sorted(found.scores, reverse=True)
    assert (len(found[1:]), len(found[0]), len(list(found)), set(found[found.labels == "circle"].class_ids)) == (
        3,
        1,
        4,
        {0},
    )
    assert (len(predictor(IMAGES[1], max_boxes=2)), len(predictor(IMAGES[1], score=1))) == (2, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_batches_streams_and_threads_agree(bundle, backend):
    predictor = Predictor(bundle, backend)
    expected = [predictor(path) for path in IMAGES]
    with ThreadPoolExecutor(6) as pool:
        threaded = list(pool.map(predictor, IMAGES))
    stacked = predictor._engine.detect_together([load_with_size(path) for path in IMAGES], predictor._engine.spec)
    for results in (predictor.batch(IMAGES), list(predictor.stream(iter(IMAGES))), threaded, stacked):
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)


def test_a_larger_input_elsewhere_does_not_change_an_answer(bundle):
    (backend,) = open_engine(open_bundle(bundle), EngineChoices("openvino")).sessions
    rng = np.random.default_rng(0)
    first, second, large = (rng.integers(0, 256, (2, side, side, 3), np.uint8) for side in (64, 64, 256))
    spec = backend.artifact.spec
    runs = [backend.likely(canvases, spec, -np.inf) for canvases in (second, first, large, second)]
    for before, after in zip(runs[0][1], runs[-1][1], strict=True):
        np.testing.assert_array_equal(before.values, after.values)


def test_started_runs_keep_their_own_answers_in_any_order(bundle):
    (backend,) = open_engine(open_bundle(bundle), EngineChoices("openvino")).sessions
    rng = np.random.default_rng(0)
    # Single images get a fixed shape and are queued; pairs go to the model with a free shape.
    shapes = [(1, 64, 64, 3)] * 4 + [(2, 64, 64, 3), (2, 128, 128, 3)]
    canvases = [rng.integers(0, 256, shape, np.uint8) for shape in shapes]
    started = [(canvas, backend.start(canvas, backend.artifact.spec, -np.inf)) for canvas in canvases]
    for canvas, finish in reversed(started):
        expected = backend.likely(canvas, backend.artifact.spec, -np.inf, streaming=True)
        np.testing.assert_array_equal(finish()[-1][0].values, expected[-1][0].values)


def test_a_stream_is_lazy_bounded_and_leaves_no_thread():
    taken = itertools.count()
    results = ordered_map(lambda n: n * n, taken, 2)
    assert list(itertools.islice(results, 50)) == [n * n for n in range(50)]
    results.close()
    assert next(taken) <= 58
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("yolotiny")]


def test_a_bad_image_raises_in_its_turn(predictor):
    results = predictor.stream([*IMAGES[:5], b"junk", *IMAGES])
    assert len(list(itertools.islice(results, 5))) == 5
    with pytest.raises(YolotinyError, match="not an image"):
        next(results)


@pytest.mark.parametrize("bad", [0, 3, 8, 69])
def test_a_long_list_keeps_its_order_up_to_a_bad_image(predictor, bad):
    images = (IMAGES * 3)[:70]
    results = predictor.stream([*images[:bad], b"junk", *images[bad:]])
    for image in images[:bad]:
        assert_same(next(results), predictor(image))
    with pytest.raises(YolotinyError, match="not an image"):
        next(results)


def test_a_source_may_refill_its_buffer(predictor):
    images, buffer = [cv2.imread(str(path)) for path in IMAGES[::3]], np.empty((320, 320, 3), np.uint8)
    for image, found in zip(images, predictor.stream(np.positive(one, out=buffer) for one in images), strict=True):
        assert_same(found, predictor(image))


def test_reduced_decoding_finds_the_same_objects(bundle, predictor):
    large = cv2.imencode(".jpg", cv2.resize(cv2.imread(str(IMAGES[0])), (2400, 2100)))[1].tobytes()
    np.testing.assert_allclose(Predictor(bundle, reduced_decode=True)(large).boxes, predictor(large).boxes, atol=10)


@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "opencv"])
def test_model_onnx_alone_is_enough_and_paddle_stays_out(bundle, tmp_path, backend):
    code = "import sys, yolotiny; print(*yolotiny.Predictor(*sys.argv[1:3])(sys.argv[3]).labels, "
    code += "{'paddle', 'onnx', 'yolotiny.training'} & sys.modules.keys())"
    assert (
        python("-c", code, shutil.copy(bundle / "model.onnx", tmp_path / "m.onnx"), backend, IMAGES[0]).stdout
        == "triangle circle set()\n"
    )


@pytest.mark.parametrize("name", ["model.onnx", "model.pdiparams", "model.pdmodel"])
def test_hashes_are_checked_on_load(own_bundle, name):
    flip_bit(own_bundle / name)
    for path in (own_bundle, own_bundle / name):
        with pytest.raises(YolotinyError, match=f"{name} has changed"):
            Predictor(path)


def test_a_model_too_new_for_the_runtime_is_one_clear_error(cli, own_bundle):
    model = onnx.load(own_bundle / "model.onnx")
    model.ir_version = 99
    onnx.save(model, own_bundle / "model.onnx")
    reseal(own_bundle)
    for images in (IMAGES[:1], IMAGES[:3]):
        cli("predict", own_bundle, *images, "--backend", "onnxruntime").refused("could not load", "model.onnx")


def test_an_edited_manifest_is_refused_but_a_reformatted_one_is_not(own_bundle):
    text = (own_bundle / "manifest.json").read_text()
    (own_bundle / "manifest.json").write_bytes(
        json.dumps(json.loads(text), indent=4).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert Predictor(own_bundle).labels[0] == "circle"
    (own_bundle / "manifest.json").write_text(text.replace("symmetric", "unit"))
    with pytest.raises(YolotinyError, match="edited"):
        Predictor(own_bundle)


def test_a_newer_format_gets_a_clear_message(own_bundle):
    reseal(own_bundle, lambda content: content.update(format_version=99))
    with pytest.raises(YolotinyError, match=r"version 99.*Upgrade"):
        Predictor(own_bundle)


@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "paddle", "tensorrt", "openvino", "opencv"])
def test_an_unusable_gpu_is_an_error(bundle, backend):
    with pytest.raises(YolotinyError, match="cuda:99"):
        Predictor(bundle, backend, "cuda:99")


def test_minus_one_is_the_cpu_and_nonsense_is_refused(bundle, predictor):
    assert Predictor(bundle, device=-1).device == "cpu"
    for call in (
        lambda: Predictor(bundle, device="tpu"),
        lambda: Predictor(bundle, threads=0),
        lambda: Predictor(bundle, precision="int8"),
        lambda: predictor.raw(np.zeros((1, 3, 33, 32), "f")),
        lambda: predictor.raw(np.zeros((3, 32, 32), "f")),
        lambda: predictor.batch("a.jpg"),
    ):
        with pytest.raises(YolotinyError):
            call()


def test_a_crash_in_onednn_falls_back_aloud(bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    assert len(Predictor(bundle, "paddle")(IMAGES[0])) == 2
    assert "oneDNN is not safe" in caplog.text


@pytest.mark.parametrize(("height", "width"), [(26, 26), (21, 40), (17, 19), (13, 13)])
def test_winograd_equals_the_plain_convolution(height, width):
    openvino, op, rng = require("openvino"), require("openvino.opset13"), np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, 128, height, width)).astype("f"), rng.normal(0, 0.03, (256, 128, 3, 3)).astype("f")
    image = op.parameter(x.shape, np.float32)
    model = openvino.Model([op.convolution(image, op.constant(kernel), *[[1, 1]] * 4)], [image])
    winograd.rewrite(model)
    assert "Convolution" not in {node.get_type_name() for node in model.get_ordered_ops()}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    found = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0][0]
    np.testing.assert_allclose(found, np.einsum("chwij,kcij->khw", windows, kernel, optimize=True), atol=1e-4)
