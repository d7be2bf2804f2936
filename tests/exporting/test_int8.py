from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.helpers import IMAGES
from yolotiny.bundle.bundle import open_bundle
from yolotiny.network.blocks import Part
from yolotiny.network.numpy_ops import forward
from yolotiny.optimizing.quantization.calibration import quantize
from yolotiny.optimizing.quantization.rounding import round_with_feedback, rounded
from yolotiny.optimizing.quantization.sensitivity import in_float, most_sensitive


@pytest.fixture(scope="module")
def model(bundle):
    return open_bundle(bundle).read_model().at_size((128, 128)).folded()


def inputs(model, paths):
    return [calibration_input(path, model.spec.preprocessing) for path in paths]


def error(quantized, model):
    """The heads' error on images that calibration has not seen, against the NumPy forward pass."""
    onnx.checker.check_model(quantized)
    image = np.concatenate(inputs(model, IMAGES[-4:]))
    found = calibration_session(quantized).run(None, {"image": image})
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
    quantized = quantize(model, IMAGES[:8], full_range=False)
    activations = [node.output[0] for node in quantized.graph.node if node.op_type == "QuantizeLinear"]
    activations = [node.output[0] for node in quantized.graph.node if node.input[0] in activations]
    before = error(in_float(quantized, model, activations), model)
    round_with_feedback(quantized, model, inputs(model, IMAGES[:8]))
    assert error(in_float(quantized, model, activations), model) < 0.6 * before
    kernels = [onnx.numpy_helper.to_array(one) for one in quantized.graph.initializer if len(one.dims) == 4]
    assert max(np.abs(kernel).max() for kernel in kernels) in (63, 64)


def test_a_layer_with_one_huge_channel_is_found_and_left_in_float(model):
    """Leaky ReLU lets a gain pass, so the function stays, but the other channels get almost no levels."""
    first, second = model.network.blocks[1:3]
    weights = {name: values.copy() for name, values in model.weights.items()}
    for name in (first.kernel, first.names[Part.BIAS]):
        weights[name][0] *= 300
    weights[second.kernel][:, 0] /= 300
    uneven = replace(model, weights=weights)
    quantized = quantize(uneven, IMAGES[:8], full_range=False)
    ranked = most_sensitive(quantized, uneven, inputs(model, IMAGES[:2]))
    assert error(in_float(quantized, uneven, ranked[:2]), model) < 0.3 * error(quantized, model)
    assert error(in_float(quantized, uneven, ranked[2:]), model) > 0.7 * error(quantized, model)
    assert error(in_float(quantized, uneven, ranked), model) < 1e-3


@pytest.mark.parametrize("tensor", [0, 1], ids=["input", "kernel"])
def test_the_share_in_float_counts_the_convolutions_that_read_a_float_tensor(model, tensor):
    quantized = quantize(model, IMAGES[:2], full_range=False)
    first = next(node for node in quantized.graph.node if node.op_type == "Conv")
    first_flops = 2 * model.weights[model.network.blocks[0].kernel].size * 128 * 128
    assert float_share(quantized, model) == 0
    share = float_share(in_float(quantized, model, [first.input[tensor]]), model)
    assert share == pytest.approx(first_flops / model.network.flops(128, 128))
