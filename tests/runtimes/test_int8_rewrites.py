import numpy as np
import pytest

from tests.helpers import DATA, EVERYTHING, IMAGES, darknet_bytes, int8_graph, network_of, random_arrays
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.onnx_writer import float_graph, save_onnx
from yolotiny.optimizing.quantization.sensitivity import in_float
from yolotiny.runtimes.machine import cpu_flags
from yolotiny.runtimes.openvino import int8_rewrites, thin_layers
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.openvino.graphs import has, nodes

THIN_STEM = """
[net]|width=64|height=32|channels=3
[convolutional]|batch_normalize=1|filters=16|size=3|pad=1|activation=leaky
[maxpool]|size=2|stride=2
[convolutional]|batch_normalize=1|filters=8|size=3|pad=1|activation=relu
[maxpool]|size=2|stride=2
[convolutional]|batch_normalize=1|filters=32|size=3|pad=1|activation=leaky
[maxpool]|size=2|stride=1
[convolutional]|batch_normalize=1|filters=32|size=3|pad=1|activation=leaky
[convolutional]|batch_normalize=1|filters=32|size=3|pad=1|activation=leaky
[convolutional]|filters=7|size=1|activation=linear
[yolo]|mask=0|anchors=8,8|classes=2|num=1
""".replace("|", "\n")


def count(model, kind, **attributes):
    return sum(has(node, **attributes) for node in nodes(model, kind))


def precisions(compiled, *kinds):
    """The number format in which the compiled model runs its layers of these kinds."""
    layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    return {one["runtimePrecision"].astype(str) for one in layers if one["layerType"].astype(str) in kinds}


def rewrite_and_compare(path, image):
    """Assert that the rewrites change no output. Return the rewritten model, and that model compiled."""
    plain = core().read_model(path)
    plain.reshape(image.shape)
    rewritten = plain.clone()
    int8_rewrites.rewrite(rewritten)
    thin_layers.prefer_vnni(rewritten)
    compiled = [core().compile_model(one, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}) for one in (plain, rewritten)]
    expected, found = (model(image).to_tuple() for model in compiled)
    for one, other in zip(found, expected, strict=True):
        assert other.std() > 0.01
        np.testing.assert_array_equal(one, other)
    return rewritten, compiled[1]


@pytest.fixture
def int8_file(tmp_path, quick_freeze, monkeypatch):
    """A function that quantizes a cfg's network with random weights, and returns the file."""
    monkeypatch.setattr(int8_rewrites, "_lanes", lambda: 16)

    def write(cfg, image_in_float=False):
        (tmp_path / "net.cfg").write_text(cfg)
        (tmp_path / "net.weights").write_bytes(darknet_bytes(random_arrays(network_of(cfg))))
        bundle = open_bundle(quick_freeze(tmp_path / "net.weights", labels=None))
        model = bundle.read_model()
        quantized = int8_graph(model, IMAGES[:4])
        first = next(node for node in quantized.graph.node if node.op_type == "Conv")
        tensors = [first.input[0]] if image_in_float else []
        save_onnx(in_float(quantized, float_graph(model), tensors), tmp_path / "int8.onnx", bundle.spec)
        return tmp_path / "int8.onnx"

    return write


@pytest.mark.parametrize("cfg", [THIN_STEM, EVERYTHING], ids=["thin stem", "every layer"])
def test_the_rewrites_change_no_output(cfg, int8_file):
    image = np.random.default_rng(0).random((1, network_of(cfg).planes, 32, 96), np.float32)
    rewritten, compiled = rewrite_and_compare(int8_file(cfg), image)
    if cfg == THIN_STEM:
        split = [count(rewritten, "Convolution", strides=[1, step]) for step in (2, 4)]
        assert (split, count(rewritten, "Pad")) == ([2, 2], 2)
        assert precisions(compiled, "Convolution", "Pooling") == {"u8"}


@pytest.mark.skipif("amx_int8" not in cpu_flags(), reason="this CPU has no AMX")
def test_only_convolutions_with_long_sums_run_on_amx(int8_file):
    _, compiled = rewrite_and_compare(int8_file(THIN_STEM), np.random.default_rng(0).random((1, 3, 32, 96), np.float32))
    layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    kernels = [one["primitiveType"].astype(str) for one in layers if one["layerType"].astype(str) == "Convolution"]
    # The first two convolutions are each split in halves, and the second's window grows to 3x5.
    products = [3 * 9, 3 * 9, 16 * 15, 16 * 15, 8 * 9, 32 * 9, 32 * 9, 32]
    assert ["amx" in kernel for kernel in kernels] == [count >= 200 for count in products]


def test_a_convolution_that_was_left_in_float_is_not_split(int8_file):
    image = np.random.default_rng(0).random((1, 3, 32, 96), np.float32)
    rewritten, _ = rewrite_and_compare(int8_file(THIN_STEM, image_in_float=True), image)
    # Only the second convolution is, whose 8 filters make two columns in a step.
    assert [count(rewritten, "Convolution", strides=[1, step]) for step in (2, 4)] == [0, 2]


def test_the_rewrites_change_no_output_of_a_model_with_a_signed_input():
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, 64, 64)).astype(np.float32)
    rewrite_and_compare(DATA / "format-1/bundle/model.int8.onnx", image)
