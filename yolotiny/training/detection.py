"""The detection task."""

from dataclasses import replace
from typing import Any

import numpy as np

from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.datasets.reading import has_split, read_dataset
from yolotiny.errors import log
from yolotiny.measuring.scoring import score
from yolotiny.model.layers import Head
from yolotiny.model.paddle_ops import ANCHOR_UNITS, PaddleOperations
from yolotiny.model.walk import walk
from yolotiny.predicting.decoding import detect
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.support.extras import require
from yolotiny.support.images import load_image
from yolotiny.support.text import read_labels
from yolotiny.tasks.evaluate import for_scoring
from yolotiny.training import augment
from yolotiny.training.loading import Example
from yolotiny.training.options import Options
from yolotiny.training.start import start_detector
from yolotiny.training.task import Task

_IGNORE_IOU = 0.7
# The last part of a run sees whole pictures only, as prediction will.
_MOSAIC_SHARE = 0.85
_FINE_TUNING_LR = 5e-4
_NOTHING_HERE = -30.0


def _read(options: Options) -> tuple[Dataset, Dataset | None]:
    data = options.data or ""
    split = options.split
    val_split = options.val_split
    # Without a choice, a data set's own division is kept, so that its test pictures stay unseen.
    if split is None and has_split(data, "train"):
        split = "train"
        val_split = val_split or next((name for name in ("val", "valid") if has_split(data, name)), None)
    training = read_dataset(data, options.images, split)
    if options.labels:
        training = training.matched(read_labels(options.labels))
    if options.val_data is None and val_split is None:
        return training, None
    return training, read_dataset(options.val_data or data, None if options.val_data else options.images, val_split)


def _scene(sample: Sample) -> augment.Scene:
    return augment.Scene(load_image(sample.path), sample.boxes[~sample.ignored], sample.class_ids[~sample.ignored])


class Detection(Task):
    metrics = ("ap", "ap50")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        require("faster_coco_eval", "Training")
        training, validation = _read(options)
        settings, self.arrays, complete = start_detector(options, training.names, training.class_count)
        # Whatever was assumed before, these are now the settings that the weights were trained with.
        self.settings = replace(settings, origins=dict.fromkeys(settings.origins, "given"))
        self.blocks = settings.network.live_blocks
        self.default_lr = _FINE_TUNING_LR if complete else Task.default_lr
        self.training, self.validation = self.divide(
            training.matched(settings.labels).samples,
            validation.matched(settings.labels).samples if validation else None,
        )
        self._warned = False

    def example(self, index: int, epoch: int) -> Example:
        options = self.options
        steps = self.settings.preprocessing
        rng = self.generator(index, epoch)
        scene = _scene(self.training[index])
        if not options.augment:
            scene = augment.letterbox(scene, steps)
        else:
            if rng.uniform() < options.mosaic and epoch < _MOSAIC_SHARE * options.epochs:
                others = [_scene(self.training[other]) for other in rng.integers(self.count, size=3)]
                scene = augment.mosaic([scene, *others], steps, rng)
            else:
                scene = augment.jitter(scene, steps, rng)
            scene = augment.flip(
                replace(scene, pixels=augment.hsv_jitter(scene.pixels, rng, options.hue)), rng, options.flip
            )
            scene = augment.flip(scene, rng, options.flip_vertical, vertical=True)
        boxes, class_ids, lost = augment.pad_boxes(scene, options.max_boxes)
        return steps.to_input(scene.pixels[None])[0], boxes, class_ids, np.array([lost], np.int32)

    def _head_loss(self, paddle: Any, output: Any, head: Head, boxes: Any, class_ids: Any) -> Any:
        rows, columns = output.shape[2:]
        if rows != columns:
            # yolo_loss takes the grid to be square. The added cells are sure they hold nothing, and so cost nothing.
            pads = [0, max(rows - columns, 0), 0, max(columns - rows, 0)]
            output = paddle.nn.functional.pad(output, pads, value=_NOTHING_HERE)
        # An anchor that no head has would claim boxes that are then never learnt.
        used = sorted({anchor for other in self.settings.network.heads for anchor in other.anchors})
        anchors = [round(side * ANCHOR_UNITS) for anchor in used for side in anchor]
        mask = [used.index(anchor) for anchor in head.anchors]
        stride = head.stride * ANCHOR_UNITS
        fixed = {"use_label_smooth": False, "scale_x_y": head.yolo.scale_xy}
        return paddle.vision.ops.yolo_loss(
            output, boxes, class_ids, anchors, mask, head.yolo.classes, _IGNORE_IOU, stride, **fixed
        )

    def loss(self, ops: PaddleOperations, batch: list[Any]) -> Any:
        images, corners, class_ids, lost = batch
        if int(lost.sum()) and not self._warned:
            self._warned = True
            log.warning(
                "Some pictures have more than %d boxes, and the smallest are lost. Raise --max-boxes.", corners.shape[1]
            )
        low = corners[..., :2]
        high = corners[..., 2:]
        network = self.settings.network
        boxes = ops.paddle.concat([(low + high) / 2, high - low], 2) / max(self.settings.size)
        pairs = zip(walk(network, ops, images), network.heads, strict=True)
        return sum(self._head_loss(ops.paddle, output, head, boxes, class_ids).sum() for output, head in pairs)

    def validate(self, ops: PaddleOperations) -> dict[str, float]:
        settings = for_scoring(self.settings)
        steps = self.settings.preprocessing
        found = []
        for sample in self.validation:
            pixels = load_image(sample.path)
            canvas, placement = steps.fit(pixels)
            heads = walk(settings.network, ops, ops.paddle.to_tensor(steps.to_input(canvas[None])))
            found.append(
                detect([head.numpy()[0] for head in heads], settings, placement, pixels.shape[1], pixels.shape[0])
            )
        scores = score(self.validation, found, len(settings.labels))
        return {"ap": scores.ap, "ap50": scores.ap50}

    def preview(self, example: Example) -> np.ndarray:
        image, boxes, class_ids, _ = example
        real = boxes[:, 2] > boxes[:, 0]
        captions = [self.settings.labels[class_id] for class_id in class_ids[real]]
        return draw_boxes(self.settings.preprocessing.to_pixels(image), boxes[real], class_ids[real], captions)
