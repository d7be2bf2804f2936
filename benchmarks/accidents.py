"""Accidents that happen to weights, and harmless changes that look like them. Each returns a changed model."""

from dataclasses import replace

import numpy as np

from yolotiny.extras import require
from yolotiny.network.activations import Leaky, Relu
from yolotiny.network.layers import Conv
from yolotiny.network.walk import walk
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels
from yolotiny.training.augment import letterbox
from yolotiny.training.detection import scene_of
from yolotiny.training.losses.by_kind import label_loss
from yolotiny.training.losses.truth import Truth
from yolotiny.training.training_ops import TrainingOperations
from yolotiny.verifying.audit.findings import with_scale_and_offset_exchanged


def changed(model, tensors):
    return replace(model, weights={**model.weights, **tensors})


def hole(model, block, rng):
    """4 KB of zeros, starting in this kernel and running on through the tensors after it, as in a Darknet file."""
    names = list(model.weights)
    names = names[names.index(block.kernel) :][:12]
    flat = np.concatenate([model.weights[name].ravel() for name in names])
    start = rng.integers(model.weights[block.kernel].size)
    flat[start : start + 1024] = 0
    pieces = np.split(flat, np.cumsum([model.weights[name].size for name in names])[:-1])
    return changed(
        model, {name: piece.reshape(model.weights[name].shape) for name, piece in zip(names, pieces, strict=True)}
    )


def flipped_exponent_bit(model, block, rng):
    name = rng.choice(list(block.shapes))
    array = model.weights[name].copy()
    array.reshape(-1).view(np.uint32)[rng.integers(array.size)] ^= np.uint32(1 << rng.choice([30, 30, 29, 28, 27, 26]))
    return changed(model, {name: array})


def shuffled_filters(model, block, rng):
    kernel = model.weights[block.kernel]
    return changed(model, {block.kernel: kernel[::-1] if rng.random() < 0.3 else rng.permutation(kernel)})


def exchanged_kernels(model, block, rng):
    weights = model.weights
    twins = [
        one.kernel
        for one in model.network.live_blocks
        if one is not block and weights[one.kernel].shape == weights[block.kernel].shape
    ]
    twin = rng.choice(twins) if twins else None
    return twin and changed(model, {twin: weights[block.kernel], block.kernel: weights[twin]})


def exchanged_scale_and_offset(model, block, rng):
    return block.norm and with_scale_and_offset_exchanged(model, block)


def wrong_activation(model):
    def other(layer):
        if not isinstance(layer, Conv) or not isinstance(layer.activation, Relu | Leaky):
            return layer
        return replace(layer, activation=Leaky() if layer.activation == Relu() else Relu())

    network = replace(model.network, layers=tuple(map(other, model.network.layers)))
    return model.with_network(network)


def wrong_inputs(model):
    steps = model.spec.preprocessing
    changes = [{"normalize": other} for other in NORMALIZATIONS.values() if other != steps.normalize]
    return [replace(model, spec=model.spec.with_preprocessing(**one)) for one in (*changes, {"channels": Channels.BGR})]


def half_precision(model):
    return changed(model, {name: array.astype(np.float16).astype(np.float32) for name, array in model.weights.items()})


def bfloat16(model):
    mask = np.uint32(0xFFFF0000)
    return changed(
        model, {name: (array.view(np.uint32) & mask).view(np.float32) for name, array in model.weights.items()}
    )


def pruned_by_magnitude(model, blocks, share):
    kernels = {block.kernel: model.weights[block.kernel] for block in blocks}
    return changed(
        model, {name: array * (abs(array) > np.quantile(abs(array), share)) for name, array in kernels.items()}
    )


def pruned_by_filter(model, blocks, share, *, with_norms):
    tensors = {}
    for block in (block for block in blocks if block.norm):
        sizes = abs(model.weights[block.kernel]).sum((1, 2, 3))
        kept = sizes > np.quantile(sizes, share)
        tensors[block.kernel] = model.weights[block.kernel] * kept[:, None, None, None]
        for part in ("scale", "offset") if with_norms else ():
            tensors[block.names[part]] = model.weights[block.names[part]] * kept
    return changed(model, tensors)


def tuned_with_frozen_norms(model, samples, steps=30):
    """Real fine-tuning, in which the batch norms keep their statistics and everything else learns."""
    paddle = require("paddle")
    tensors = {
        name: paddle.to_tensor(np.array(array), stop_gradient=name.endswith(("w_1", "w_2")))
        for name, array in model.weights.items()
    }
    optimizer = paddle.optimizer.Adam(2e-4, parameters=[one for one in tensors.values() if not one.stop_gradient])
    spec = model.spec.with_preprocessing(width=160, height=160)
    ops = TrainingOperations(tensors)
    for step in range(steps):
        scene = letterbox(scene_of(samples[step % len(samples)]), spec.preprocessing)
        truth = Truth(scene.boxes, scene.class_ids, np.ones(len(scene.boxes)))
        heads = walk(model.network, ops, paddle.to_tensor(spec.preprocessing.to_input(scene.pixels[None])))
        label_loss(ops, replace(model, spec=spec), heads, [truth]).backward()
        optimizer.step()
        optimizer.clear_grad()
    return changed(model, {name: tensor.numpy() for name, tensor in tensors.items()})
