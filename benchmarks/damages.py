"""What a conversion can do to a model's boxes. Each function takes a model with its batch norms folded."""

from dataclasses import replace

import numpy as np

from yolotiny.network.blocks import Part
from yolotiny.spec.preprocessing import NORMALIZATIONS


def _channels(layer, part, places):
    """The raw channels at some places within a part, as [rows per cell, places]."""
    return np.arange(layer.width).reshape(layer.rows_per_cell, -1)[:, slice(*layer.channels[part])][:, places]


def _with_heads(model, change, only=None):
    """Let `change(layer, kernels, biases)` edit each head's last convolutions, with an entry for each channel."""
    weights = dict(model.weights)
    for number, head in enumerate(model.network.heads):
        if only not in (None, number):
            continue
        blocks = [block for block, _ in model.network.by_head_block(head, np.arange(head.layer.width))]
        kernels = [row.copy() for block in blocks for row in weights[block.kernel]]
        biases = np.concatenate([weights[block.names[Part.BIAS]] for block in blocks])
        change(head.layer, kernels, biases)
        for block, own in model.network.by_head_block(head, np.arange(head.layer.width)):
            weights[block.kernel] = np.stack([kernels[channel] for channel in own])
            weights[block.names[Part.BIAS]] = biases[own]
    return replace(model, weights=weights)


def _box_channels(layer, numbers):
    """The channels of some of a box's four numbers: x, y, width and height, or the distances to its four sides."""
    channels = np.concatenate([_channels(layer, part, slice(None)) for part in layer.box_parts], 1)
    return channels.reshape(len(channels), 4, -1)[:, numbers].ravel()


def _move(kernels, biases, targets, sources):
    moved = [kernels[source] for source in sources]
    for target, kernel in zip(targets, moved, strict=True):
        kernels[target] = kernel
    biases[targets] = biases[sources]


def classes_moved(model, targets, sources):
    """Give some classes the scores of others: an exchange, a rotation or a copy."""

    def change(layer, kernels, biases):
        _move(kernels, biases, *(_channels(layer, "classes", list(places)).ravel() for places in (targets, sources)))

    return _with_heads(model, change)


def classes_exchanged(model, first, second):
    return classes_moved(model, [first, second], [second, first])


def class_shifted(model, class_id, logits):
    def change(layer, _, biases):
        biases[_channels(layer, "classes", class_id)] += logits

    return _with_heads(model, change)


def box_zeroed(model, numbers, head=None):
    def change(layer, kernels, biases):
        for channel in _box_channels(layer, list(numbers)):
            kernels[channel] *= 0
            biases[channel] = 0

    return _with_heads(model, change, head)


def box_exchanged(model, first, second):
    def change(layer, kernels, biases):
        _move(kernels, biases, _box_channels(layer, [first, second]), _box_channels(layer, [second, first]))

    return _with_heads(model, change)


def anchors_scaled(model, factor, head=None):
    """For heads whose sizes are exponents, this is what other anchors do."""

    def change(layer, _, biases):
        biases[_channels(layer, "size", slice(None))] += np.log(factor)

    return _with_heads(model, change, head)


def _with_first_layer(model, kernel, shift=0):
    block = model.network.live_blocks[0]
    bias = block.names[Part.BIAS]
    changed = {block.kernel: np.ascontiguousarray(kernel, np.float32), bias: np.float32(model.weights[bias] + shift)}
    return replace(model, weights={**model.weights, **changed})


def _first_kernel(model):
    return model.weights[model.network.live_blocks[0].kernel]


def renormalised(model, name):
    """Make the network see images as another normalisation would give them."""
    own = model.spec.preprocessing
    mean, divisor = own.mean_and_divisor
    other_mean, other_divisor = replace(own, normalize=NORMALIZATIONS[name]).mean_and_divisor
    kernel = _first_kernel(model)
    scale = (divisor / other_divisor)[:, None, None]
    return _with_first_layer(model, kernel * scale, kernel.sum((2, 3)) @ ((mean - other_mean) / other_divisor))


def colours_exchanged(model):
    return _with_first_layer(model, _first_kernel(model)[:, ::-1].copy())


def noisy(model, share, random):
    """Blur every weight, as a quantization that is too coarse does."""
    weights = {
        name: values * np.float32(1 + share * random.standard_normal(values.shape)) if values.ndim == 4 else values
        for name, values in model.weights.items()
    }
    return replace(model, weights=weights)
