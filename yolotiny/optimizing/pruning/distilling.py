"""Train a student for a set number of steps: on the objects in its lessons, and on the original's raw heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.arrays import sigmoid
from yolotiny.concurrency.progress import track
from yolotiny.extras import require
from yolotiny.network.model import Model
from yolotiny.network.paddle_ops import PaddleOperations, PaddleTensor
from yolotiny.network.walk import walk
from yolotiny.optimizing.pruning.lessons import Lessons
from yolotiny.predicting.opening import unsaved_session
from yolotiny.spec.heads.head import Head
from yolotiny.training.losses.by_kind import label_loss
from yolotiny.training.losses.truth import Truth
from yolotiny.training.schedule import Schedule
from yolotiny.training.stepping import Stepper, Tensors, filter_scales, parts_of
from yolotiny.training.training_ops import TrainingOperations

_BATCH = 8
# A step moves a layer's output by about the root of its inputs' count, and without batch norms the layers add up.
# This is the rate times that sum. YOLOv3-tiny and YOLOv8n, wide or narrow, learn well at this and can die at 1.7.
_PACE = 0.5
_HIGHEST_RATE = 3e-3
# Adam's first steps all pull one way, which would wreck the model. So a short run never reaches the full rate.
_WARM_UP_STEPS = 100
# The seconds of a step on two cores, as measured with AVX2 on YOLOv3-tiny and YOLOv8n at several widths and sizes.
_SECONDS_A_LAYER = 8e-4
_SECONDS_A_WINDOW_VALUE = 2.8e-8
_SECONDS_A_TRAINED_FLOP = 1.1e-10
_SECONDS_A_TUTORED_FLOP = 7.5e-11


@dataclass(frozen=True)
class Course:
    """What a student learns from. The `tutor` runs at the student's size, and its raw heads count by `trust`."""

    lessons: Lessons
    tutor: Model
    trust: float = 1.0

    def steps_in(self, seconds: float, student: Model) -> int:
        """Return how many steps two usual cores take in that time. No clock is read, so that a run can be repeated."""
        network = student.network
        size = student.spec.size
        windows = sum(
            network.cells(block.index, *size) * block.window_values * block.conv.groups for block in network.live_blocks
        )
        a_step = (
            _SECONDS_A_LAYER * len(network.live_blocks)
            + _SECONDS_A_WINDOW_VALUE * windows
            + _SECONDS_A_TRAINED_FLOP * network.flops(*size)
            + _SECONDS_A_TUTORED_FLOP * self.tutor.network.flops(*size) * (self.trust > 0)
        )
        return math.ceil(seconds / a_step)


def distillation_loss(ops: PaddleOperations, output: PaddleTensor, target: np.ndarray, head: Head) -> PaddleTensor:
    """Return the loss of a raw head against the original's, weighted by what matters to detections, and summed."""
    tensor = ops.paddle.to_tensor
    entropy, squares = head.distillation_weights(target)
    crossed = ops.functional.binary_cross_entropy_with_logits(output, tensor(sigmoid(target)), reduction="none")
    return (tensor(entropy) * crossed + tensor(squares / 2) * (output - tensor(target)).square()).sum()


def distil(student: Model, course: Course, steps: range, pace: float = _PACE) -> Model:
    """Train a model that has no batch norms. The numbers of the `steps` choose their lessons."""
    paddle = require("paddle")
    preprocessing = student.spec.preprocessing
    network = student.network
    tutor = unsaved_session(course.tutor.at_size(student.spec.size), threads=1) if course.trust else None

    def loss_of(tensors: Tensors, numbers: Sequence[int]) -> PaddleTensor:
        scenes, spoiled = zip(*(course.lessons.make(preprocessing, number) for number in numbers), strict=True)
        ops = TrainingOperations(tensors)
        outputs = walk(network, ops, paddle.to_tensor(preprocessing.to_input(np.stack(spoiled))))
        loss = label_loss(ops, student, outputs, [Truth(one.boxes, one.class_ids, one.certainties) for one in scenes])
        if tutor:
            targets = tutor.run(preprocessing.to_input(np.stack([scene.pixels for scene in scenes])))
            for head, ours, its in zip(network.heads, outputs, targets.values(), strict=True):
                loss = loss + course.trust * distillation_loss(ops, ours, its, head.layer)
        return loss

    reach = sum(math.sqrt(block.window_values) for block in network.live_blocks)
    warm_up = min(_WARM_UP_STEPS, len(steps) / 2)
    peak = min(pace / reach, _HIGHEST_RATE) * warm_up / _WARM_UP_STEPS
    schedule = Schedule(len(steps), peak, warm_up / len(steps))
    parts = parts_of(_BATCH, student.spec.size)
    with paddle.utils.unique_name.guard():
        stepper = Stepper(student.weights, (), filter_scales(network.live_blocks, student.weights), 0, is_brisk=True)
        for step in track(steps, "Distilling", len(steps)):
            batch = range(step * _BATCH, (step + 1) * _BATCH)
            if not math.isfinite(stepper.step(loss_of, [batch[part] for part in parts], schedule(step - steps.start))):
                return distil(student, course, steps, pace / 4) if pace == _PACE else student
    return replace(student, weights=stepper.weights())
