"""Win back accuracy in a set number of steps, by distillation from the original and from labels where there are any."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.concurrency.overlap import ordered_map
from yolotiny.concurrency.progress import track
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.blocks import Block, Part
from yolotiny.network.model import Model
from yolotiny.network.network import Network
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.network.walk import walk
from yolotiny.optimizing.pruning.distillation_loss import distillation_loss
from yolotiny.optimizing.pruning.small_batches import SmallBatchOperations, batch_size
from yolotiny.runtimes.session import Session
from yolotiny.spec.heads.head import TrainableHead
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.training import augment
from yolotiny.training.detection import scene_of, yolo_loss

# Layers at these strides hold few weights and take a third of a step's time, which is better spent on more steps.
_STEM_STRIDES = (1, 2, 4)

_MOST_BOXES = 100
# The highest learning rate, as a share of each tensor's typical value. Batch norms are fixed, so nothing rescales.
_RELATIVE_RATE = 0.02
# The layers' changes add up, so a network with more convolutions than this gets a lower rate.
_SHALLOW = 13
_WARM_UP = 0.05
_LABEL_WEIGHT = 0.25
_SMALLEST_TYPICAL_VALUE = 1e-3
# The time of a step, as measured with AVX2 on YOLOv3-tiny and YOLOv8n at three widths each.
# One core trains, at so many of the model's FLOPs a second, and the other runs the original.
_SECONDS_A_LAYER = 0.002
_SECONDS_A_PIXEL = 2.8e-7
_TRAINED_FLOPS = 30e9
_TAUGHT_FLOPS = 80e9


@dataclass(frozen=True)
class _Lesson:
    """An image that was changed at random, its true boxes, and the original's raw heads for it."""

    pixels: np.ndarray
    boxes: np.ndarray
    class_ids: np.ndarray
    heads: list[np.ndarray]
    mirrored: bool


def _lesson(
    images: ImageSet, steps: Preprocessing, original: Session, rng: np.random.Generator, *, mirrored: bool
) -> _Lesson:
    sample = images.samples[int(rng.integers(len(images.samples)))]
    scene = augment.jitter(scene_of(sample), steps, rng, scale=0.15, aspect=0.08)
    scene = replace(scene, pixels=augment.hsv_jitter(scene.pixels, rng, hue=0.02, gain=1.2))
    if mirrored:
        scene = augment.flip(scene, rng, chance=1)
    boxes, class_ids, _ = augment.pad_boxes(scene, _MOST_BOXES)
    heads = list(original.run(steps.to_input(scene.pixels[None])).values())
    return _Lesson(scene.pixels, boxes, class_ids, heads, mirrored)


def _batches(images: ImageSet, steps: Preprocessing, original: Session, size: int) -> Iterator[list[_Lesson]]:
    """Yield batches without end. The next is made while the caller trains on this one."""
    rng = np.random.default_rng(images.seed)

    def make(first: int) -> list[_Lesson]:
        return [_lesson(images, steps, original, rng, mirrored=bool(n % 2)) for n in range(first, first + size)]

    return ordered_map(make, itertools.count(0, size), 1, ahead=2)


def _loss(ops: PaddleOperations, model: Model, batch: list[_Lesson], labelled: bool) -> PaddleTensor:
    tensor = ops.paddle.to_tensor
    inputs = model.spec.preprocessing.to_input(np.stack([lesson.pixels for lesson in batch]))
    outputs = walk(model.network, ops, tensor(inputs))
    terms = [
        distillation_loss(ops, outputs[place], np.concatenate([lesson.heads[place] for lesson in batch]), head.layer)
        for place, head in enumerate(model.network.heads)
    ]
    # A mirrored image may show another class, such as a left arrow, so its labels are not used.
    plain = [place for place, lesson in enumerate(batch) if not lesson.mirrored]
    if labelled and plain and isinstance(model.network.first_head, TrainableHead):
        unmirrored = [output[plain] for output in outputs]
        boxes = tensor(np.stack([batch[place].boxes for place in plain]))
        class_ids = tensor(np.stack([batch[place].class_ids for place in plain]))
        terms.append(_LABEL_WEIGHT * yolo_loss(ops, model, unmirrored, boxes, class_ids))
    return ops.paddle.add_n(terms)


def _is_in_stem(block: Block, network: Network) -> bool:
    stride = network.strides[block.index]
    return stride in _STEM_STRIDES and all(stride < head.stride for head in network.heads)


def _filled_size(model: Model, images: ImageSet) -> tuple[int, int]:
    """Return the smallest input that holds the images, so that no time is spent on padding that all of them have."""
    steps = model.spec.preprocessing
    sides = np.max([steps.scaled_size(*size) for size in images.sizes], 0)
    width, height = (sides + -sides % model.network.size_step).tolist()
    return width, height


def steps_in(seconds: float, model: Model, original: Model, images: ImageSet) -> int:
    """Return how many steps two usual cores take in that time. No clock is read, so that a run can be repeated."""
    filled = model.at_size(_filled_size(model, images))
    size = filled.spec.size
    count = batch_size(filled)
    an_image = _SECONDS_A_PIXEL * math.prod(size) + model.network.flops(*size) / _TRAINED_FLOPS
    training = _SECONDS_A_LAYER * len(model.network.live_blocks) + count * an_image
    teaching = count * original.network.flops(*size) / _TAUGHT_FLOPS
    return math.ceil(seconds / max(training, teaching))


def distil(model: Model, original: Session, images: ImageSet, steps: int) -> Model:
    """Train `model` for so many steps. `original` must have the same input size."""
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
    peak = _RELATIVE_RATE * min(1, math.sqrt(_SHALLOW / len(model.network.live_blocks)))
    optimizer = paddle.optimizer.Adam(peak, beta2=0.99, parameters=groups)
    filled = model.at_size(_filled_size(model, images))
    batches = _batches(images, filled.spec.preprocessing, original, batch_size(filled))
    for step, batch in zip(track(range(steps), "Distilling", steps), batches, strict=False):
        share = (step + 0.5) / steps
        optimizer.set_lr(peak * min(share / _WARM_UP, (1 + math.cos(math.pi * share)) / 2))
        _loss(ops, filled, batch, images.labelled).backward()
        optimizer.step()
        optimizer.clear_grad()
    return replace(model, weights={name: tensor.numpy() for name, tensor in tensors.items()})
