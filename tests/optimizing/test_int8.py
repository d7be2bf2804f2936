from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.helpers import IMAGES
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.onnx_writer import float_graph
from yolotiny.exporting.targets.target import Int8Rules
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.images.loading import load_image
from yolotiny.network.blocks import Part
from yolotiny.network.numpy_ops import forward
from yolotiny.optimizing.quantization.calibration import quantize
from yolotiny.optimizing.quantization.convolutions import convolutions_of
from yolotiny.optimizing.quantization.recipe import int8_attempts
from yolotiny.optimizing.quantization.rounding import round_with_feedback, rounded
from yolotiny.optimizing.quantization.sensitivity import in_float, most_sensitive
from yolotiny.runtimes.onnxruntime_session import open_onnx


@pytest.fixture(scope="module")
def model(bundle):
    return open_bundle(bundle).read_model().at_size((128, 128)).folded()


def inputs(model, paths):
    steps = model.spec.preprocessing
    return [steps.to_input(steps.fit(load_image(path))[0][None]) for path in paths]


def error(quantized, model):
    """The heads' error on images that calibration has not seen, against the NumPy forward pass."""
    onnx.checker.check_model(quantized)
    image = np.concatenate(inputs(model, IMAGES[-4:]))
    found = open_onnx(quantized.SerializeToString(), 1).run(None, {"image": image})
    return sum(
        np.std(one - other) for one, other in zip(found, forward(model.network, model.weights, image), strict=True)
    )


@pytest.mark.parametrize("width", [1, 20, 150])
def test_with_unrelated_inputs_each_weight_goes_to_the_nearest_level(width):
    random = np.random.default_rng(width)
    levels = random.uniform(-70, 70, (5, width)).astype(np.float32)
    np.testing.assert_array_equal(
        rounded(levels, np.diag(random.uniform(1, 9, width)), 63), np.rint(levels).clip(-63, 63)
    )


def test_with_equal_inputs_the_errors_cancel():
    """A hundred weights of 0.4 on copies of one input sum to 40, and would each round to 0."""
    assert rounded(np.full((1, 100), 0.4), np.ones((100, 100)), 63).sum() == pytest.approx(40, abs=1)


def test_rounding_with_feedback_brings_the_heads_nearer_and_keeps_seven_bits(model):
    quantized = quantize(float_graph(model), inputs(model, IMAGES[:8]), Int8Rules())
    activations = [node.output[0] for node in quantized.graph.node if node.op_type == "QuantizeLinear"]
    activations = [node.output[0] for node in quantized.graph.node if node.input[0] in activations]
    before = error(in_float(quantized, float_graph(model), activations), model)
    round_with_feedback(quantized, float_graph(model), inputs(model, IMAGES[:8]), 63)
    assert error(in_float(quantized, float_graph(model), activations), model) < 0.6 * before
    kernels = [onnx.numpy_helper.to_array(one) for one in quantized.graph.initializer if len(one.dims) == 4]
    assert max(np.abs(kernel).max() for kernel in kernels) in (63, 64)


def test_a_layer_with_one_huge_channel_is_found_and_left_in_float(model):
    """Leaky ReLU lets a gain pass, so the function stays, but the other channels get almost no levels."""
    first, second = model.network.blocks[1:3]
    weights = {name: values.copy() for name, values in model.weights.items()}
    for name in (first.kernel, first.names[Part.BIAS]):
        weights[name][0] *= 300
    weights[second.kernel][:, 0] /= 300
    graph = float_graph(replace(model, weights=weights))
    quantized = quantize(graph, inputs(model, IMAGES[:8]), Int8Rules())
    ranked = most_sensitive(quantized, graph, model.spec.layout, inputs(model, IMAGES[:2]))
    assert error(in_float(quantized, graph, ranked[:2]), model) < 0.3 * error(quantized, model)
    assert error(in_float(quantized, graph, ranked[2:]), model) > 0.7 * error(quantized, model)
    assert error(in_float(quantized, graph, ranked), model) < 1e-3


@pytest.mark.parametrize("tensor", [0, 1], ids=["input", "kernel"])
def test_the_share_in_float_counts_the_convolutions_that_read_a_float_tensor(model, tensor, monkeypatch):
    def first_convolution(quantized, *_):
        return [next(node for node in quantized.graph.node if node.op_type == "Conv").input[tensor]] * 4

    monkeypatch.setattr("yolotiny.optimizing.quantization.recipe.most_sensitive", first_convolution)
    whole, _, partly = int8_attempts(float_graph(model), model.spec, IMAGES[:2], Int8Rules())
    first_flops = 2 * model.weights[model.network.blocks[0].kernel].size * 128 * 128
    assert (whole.float_share, whole.in_float, partly.in_float) == (0, (), ("conv2d_0",))
    assert partly.float_share == pytest.approx(first_flops / model.network.flops(128, 128))


@pytest.mark.parametrize("attributes", [{"pads": [1, 0, 2, 1], "strides": [2, 1]}, {"dilations": [2, 3]}])
def test_the_windows_of_any_convolution_give_its_outputs(attributes):
    random = np.random.default_rng(0)
    x, kernel = random.random((1, 2, 9, 11), np.float32), random.random((1, 2, 3, 2), np.float32)
    nodes = OnnxNodes()
    result = nodes.node("Conv", "x", nodes.constant(kernel), **attributes)
    graph = nodes.model([declare("x", None)], [declare(result, None)])
    (expected,) = open_onnx(graph.SerializeToString(), 1).run(None, {"x": x})
    (convolution,) = convolutions_of(graph)
    found = convolution.windows(x, 1000, random) @ kernel.ravel()
    np.testing.assert_allclose(np.sort(found), np.sort(expected.ravel()), rtol=1e-5)
