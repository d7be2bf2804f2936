"""OpenVINO's shortcuts change no answer: box branches that run only at likely cells, and respelt hard sigmoids."""

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import IMAGES, PICODET, int8_graph, python
from tests.importing.from_onnx import families
from yolotiny.bundle.bundle import open_bundle
from yolotiny.bundle.names import INT8_MODEL
from yolotiny.bundle.writing import finish_bundle
from yolotiny.exporting.onnx_writer import build_onnx, save_onnx
from yolotiny.images.loading import load_image
from yolotiny.network.box_branches import box_branches
from yolotiny.network.numpy_ops import forward
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.openvino import hard_sigmoids
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.openvino.graphs import nodes
from yolotiny.runtimes.table import open_session


def with_branches(b):
    """YOLOv8's raw heads, each box branch with a 3x3 and a 5x5 convolution of its own."""
    heads = []
    for x in families.pyramid(b, [families.c2f]):
        boxes = families.last(b, b.conv(b.conv(x, 24, 3), 16, 5), 64)
        heads.append(b.concat(boxes, families.last(b, b.conv(x, 8, 3), families.CLASSES, mean_bias=-1.0)))
    return heads


@pytest.fixture(scope="module")
def branched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branched")
    onnx.save(families.build(with_branches, metadata=families.ULTRALYTICS), folder / "model.onnx")
    yolotiny.freeze(folder / "model.onnx", folder / "b", onnx_only=True)
    bundle = open_bundle(folder / "b")
    save_onnx(int8_graph(bundle.read_model(), IMAGES[:4]), bundle.locate(INT8_MODEL), bundle.spec)
    return finish_bundle(bundle.path, bundle.manifest)


@pytest.fixture
def any_saving_pays(monkeypatch):
    monkeypatch.setattr("yolotiny.network.box_branches._FEWEST_FLOPS", 0)


def test_branches_are_put_off_only_where_that_pays(branched, bundle):
    network = branched.manifest.network
    assert not box_branches(network, (96, 64))
    assert [[block.conv.size for block in one.blocks] for one in box_branches(network, (1280, 1280))] == [[3, 5, 1]] * 2
    assert not box_branches(open_bundle(bundle).manifest.network, (4096, 4096))


@pytest.mark.usefixtures("any_saving_pays")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.25)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_few_cells_get_the_values_of_the_whole_network(branched, precision, tolerance, batch):
    (backend,) = open_engine(branched, EngineChoices("openvino", precision=precision)).sessions
    assert backend._graph.sparse_heads
    model = branched.read_model()
    steps = model.spec.preprocessing
    canvases = np.stack([steps.fit(load_image(path))[0] for path in IMAGES[:batch]])
    expected = forward(model.network, model.weights, steps.to_input(canvases))
    best = np.concatenate([head[-1, 64:].max(0).ravel() for head in expected])
    for share in (0.03, 0.3, 1):
        score = 1 / (1 + np.exp(-np.quantile(best, 1 - share))) if share < 1 else 0
        found = backend.start(canvases, model.spec, score)()[-1]
        assert sum(len(cells.row) for cells in found) / len(best) == pytest.approx(share, abs=0.1)
        for cells, head in zip(found, expected, strict=True):
            wanted = head[-1][:, cells.row, cells.column].T
            np.testing.assert_allclose(cells.values, wanted, atol=tolerance * max(head.std(), 1))
    assert [cells.values.shape for cells in backend.likely(canvases, model.spec, 1.5)[0]] == [(0, 67)] * 2


def test_no_hard_sigmoid_is_left_and_the_heads_stay(quick_freeze):
    model = open_bundle(quick_freeze(PICODET / "export", labels=None)).read_model()
    graph = core().read_model(build_onnx(model).SerializeToString())
    before = len(nodes(graph, "HardSigmoid"))
    hard_sigmoids.rewrite(graph)
    counts = [len(nodes(graph, kind)) for kind in ("HardSigmoid", "HSwish", "Clamp")]
    assert (counts[0], counts[1] + counts[2], min(counts[1:]) > 0) == (0, before, True)
    image = np.random.default_rng(0).normal(size=(1, 3, 64, 64)).astype(np.float32)
    found = core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image).to_tuple()
    for one, other in zip(found, forward(model.network, model.weights, image), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3)


def test_a_signal_is_handled_after_models_were_released_in_the_order_they_were_opened(bundle):
    code = """
import signal, sys, yolotiny
first, second = (yolotiny.Predictor(sys.argv[1], "openvino") for _ in range(2))
first(sys.argv[2]), second(sys.argv[2])
del first, second
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""
    child = python("-c", code, bundle / "model.onnx", IMAGES[0])
    assert (child.returncode, child.stdout) == (0, "handled\n"), child.stderr


def test_int8_attention_is_as_right_in_a_batch_as_alone(tmp_path):
    """A batch, like a rare shape, runs on a model that was compiled for any shape."""

    def attending(b, x):
        return b.attention(b.conv(x, 64), key_width=16)

    built = families.build(
        families.ultralytics, metadata=families.ULTRALYTICS, blocks=[attending], postprocessing="raw"
    )
    onnx.save(built, tmp_path / "model.onnx")
    yolotiny.freeze(tmp_path / "model.onnx", tmp_path / "b", onnx_only=True)
    model = open_bundle(tmp_path / "b").read_model()
    onnx.save(int8_graph(model, IMAGES[:4]), tmp_path / "int8.onnx")
    backend = open_session(
        Artifact(tmp_path / "int8.onnx", Runtime.OPENVINO, model.spec, NumberFormat.INT8, is_flexible=True)
    )
    steps = model.spec.preprocessing
    canvas = steps.fit(load_image(IMAGES[0]))[0][None]
    exact = forward(model.network, model.weights, steps.to_input(canvas))
    errors = []
    for count in (1, 2):
        cells = backend.likely(canvas.repeat(count, 0), model.spec, -np.inf)[0][0]
        errors.append(np.linalg.norm(cells.values - exact[0][0][:, cells.row, cells.column].T))
    assert errors[1] < 1.2 * errors[0]
