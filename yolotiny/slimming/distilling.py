"""Win back accuracy for a set time, by distillation from the original and from labels where there are any."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.measuring.image_sets import ImageSet
from yolotiny.model.blocks import Block, Part
from yolotiny.model.network import Network
from yolotiny.model.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.model.preprocessing import Preprocessing
from yolotiny.model.settings import Model, Settings
from yolotiny.model.walk import walk
from yolotiny.slimming.distillation_loss import distillation_loss
from yolotiny.slimming.running import Runner
from yolotiny.slimming.small_batches import SmallBatchOperations
from yolotiny.support.overlap import ordered_map
from yolotiny.support.progress import track
from yolotiny.training import augment
from yolotiny.training.detection import scene_of, yolo_loss

_BATCH = 4
# The rest of a batch is mirrored. That may show another class, such as a left arrow, so its labels are not used.
_UNMIRRORED = 2
# Layers at these strides hold few weights and take a third of a step's time, which is better spent on more steps.
_STEM_STRIDES = (1, 2)

_MOST_BOXES = 100
# The highest learning rate, as a share of each tensor's typical value. Batch norms are fixed, so nothing rescales.
_RELATIVE_RATE = 0.015
# The layers' changes add up, so a network with more convolutions than this gets a lower rate in proportion.
_SHALLOW = 13
_WARM_UP = 0.05
_LABEL_WEIGHT = 0.5
_SMALLEST_TYPICAL_VALUE = 1e-3


@dataclass(frozen=True)
class _Lesson:
    """A picture that was changed at random, its true boxes, and the original's raw heads for it."""

    pixels: np.ndarray
    boxes: np.ndarray
    class_ids: np.ndarray
    heads: list[np.ndarray]


def _lesson(
    pictures: ImageSet, steps: Preprocessing, original: Runner, rng: np.random.Generator, *, mirrored: bool
) -> _Lesson:
    sample = pictures.samples[int(rng.integers(len(pictures.samples)))]
    scene = augment.jitter(scene_of(sample), steps, rng, scale=0.15, aspect=0.08)
    scene = replace(scene, pixels=augment.hsv_jitter(scene.pixels, rng, hue=0.02, gain=1.2))
    if mirrored:
        scene = augment.flip(scene, rng, chance=1)
    boxes, class_ids, _ = augment.pad_boxes(scene, _MOST_BOXES)
    return _Lesson(scene.pixels, boxes, class_ids, original.heads(steps.to_input(scene.pixels[None])))


def _batches(pictures: ImageSet, steps: Preprocessing, original: Runner) -> Iterator[list[_Lesson]]:
    """Yield batches without end. The next is made while the caller trains on this one."""
    rng = np.random.default_rng(0)

    def make(_: int) -> list[_Lesson]:
        return [_lesson(pictures, steps, original, rng, mirrored=place >= _UNMIRRORED) for place in range(_BATCH)]

    return ordered_map(make, itertools.count(), 1, ahead=2)


def _shares_of(seconds: float) -> Iterator[float]:
    """Yield the share of the time that has passed, with a progress bar, until all of it has."""
    start = time.monotonic()
    for percent in track(range(1, 101), "Recovering", 100):
        while (share := (time.monotonic() - start) / seconds) < percent / 100:
            yield share


def _loss(ops: PaddleOperations, settings: Settings, batch: list[_Lesson], labelled: bool) -> PaddleTensor:
    tensor = ops.paddle.to_tensor
    inputs = settings.preprocessing.to_input(np.stack([lesson.pixels for lesson in batch]))
    outputs = walk(settings.network, ops, tensor(inputs))
    terms = [
        distillation_loss(ops, outputs[place], np.concatenate([lesson.heads[place] for lesson in batch]), head)
        for place, head in enumerate(settings.network.trainable_heads("slim"))
    ]
    if labelled:
        unmirrored = [output[:_UNMIRRORED] for output in outputs]
        boxes = tensor(np.stack([lesson.boxes for lesson in batch[:_UNMIRRORED]]))
        class_ids = tensor(np.stack([lesson.class_ids for lesson in batch[:_UNMIRRORED]]))
        terms.append(_LABEL_WEIGHT * yolo_loss(ops, settings, unmirrored, boxes, class_ids))
    return ops.paddle.add_n(terms)


def _is_in_stem(block: Block, network: Network) -> bool:
    stride = network.strides[block.index]
    return stride in _STEM_STRIDES and all(stride < head.stride for head in network.heads)


def distil(model: Model, original: Runner, pictures: ImageSet, seconds: float) -> Model:
    """Train `model` for that long. `original` must have the same input size."""
    ops = SmallBatchOperations({})
    paddle = ops.paddle
    tensors = {}
    groups = []
    for block in model.network.live_blocks:
        for part, name in block.names.items():
            values = model.weights[name]
            if part in (Part.MEAN, Part.VARIANCE) or _is_in_stem(block, model.network):
                tensors[name] = paddle.to_tensor(values)
            else:
                tensors[name] = paddle.create_parameter(values.shape, "float32")
                tensors[name].set_value(values)
                typical = max(float(np.abs(values).mean()), _SMALLEST_TYPICAL_VALUE)
                groups.append({"params": [tensors[name]], "learning_rate": typical})
    ops.tensors = tensors
    peak = _RELATIVE_RATE * min(1, _SHALLOW / len(model.network.live_blocks))
    optimizer = paddle.optimizer.Adam(peak, beta2=0.99, parameters=groups)
    batches = _batches(pictures, model.settings.preprocessing, original)
    for share, batch in zip(_shares_of(seconds), batches, strict=False):
        optimizer.set_lr(peak * min(share / _WARM_UP, (1 + math.cos(math.pi * share)) / 2))
        _loss(ops, model.settings, batch, pictures.labelled).backward()
        optimizer.step()
        optimizer.clear_grad()
    return replace(model, weights={name: tensor.numpy() for name, tensor in tensors.items()})
