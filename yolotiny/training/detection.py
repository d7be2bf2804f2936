"""The detection task."""

from dataclasses import replace
from typing import Any

import numpy as np

from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.datasets.formats import has_split, read_dataset
from yolotiny.errors import log
from yolotiny.files.labels import read_labels
from yolotiny.images.loading import load_image
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.measuring.scoring import score
from yolotiny.network.model import Blueprint
from yolotiny.network.paddle_ops import PaddleOperations
from yolotiny.network.walk import walk
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.predicting.pipeline import RawResult
from yolotiny.spec.layout import Named
from yolotiny.training import augment
from yolotiny.training.loading import Example
from yolotiny.training.losses.by_kind import label_loss
from yolotiny.training.losses.truth import Truth
from yolotiny.training.options import Options
from yolotiny.training.start import start_detector
from yolotiny.training.stepping import side_by_side
from yolotiny.training.task import TrainingTask

# The last part of a run sees whole images only, as prediction will.
_MOSAIC_SHARE = 0.85
_FINE_TUNING_LR = 5e-4


def _read(options: Options) -> tuple[Dataset, Dataset | None]:
    data = options.data or ""
    split = options.split
    val_split = options.val_split
    # Without a choice, a data set's own division is kept, so that its test images stay unseen.
    if split is None and has_split(data, "train", options.images):
        split = "train"
        if val_split is None and options.val_data is None and has_split(data, "val", options.images):
            val_split = "val"
    training = read_dataset(data, options.images, split)
    if options.labels:
        training = training.matched(read_labels(options.labels))
    if options.val_data is None and val_split is None:
        return training, None
    return training, read_dataset(options.val_data or data, None if options.val_data else options.images, val_split)


def scene_of(sample: Sample) -> augment.BoxedImage:
    """Load a sample's image with the boxes that count."""
    counted = sample.only(~sample.ignored)
    return augment.BoxedImage(load_image(sample.path), counted.boxes, counted.class_ids, np.ones(len(counted.boxes)))


class DetectionTask(TrainingTask):
    """Trains all of a detector by the loss of its kind of head."""

    metrics = ("ap", "ap50")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        training, validation = _read(options)
        start, complete = start_detector(options, training.names, training.class_count)
        self.spec = spec = start.spec
        self.arrays = dict(start.weights)
        # The tensors get our own names, and neutral ones are trained too, so a graph's names no longer hold.
        self.network = replace(start.network, aliases={})
        self.blocks = self.network.live_blocks
        self.default_lr = _FINE_TUNING_LR if complete else TrainingTask.default_lr
        self.training, self.validation = self.divide(
            training.matched(spec.labels).samples,
            validation.matched(spec.labels).samples if validation else None,
        )
        # A mosaic holds four images, and a box that finds no room would be taught as background.
        most_in_an_image = max((len(sample.boxes) for sample in self.training), default=1)
        self._room_for_boxes = options.max_boxes or max(4 * most_in_an_image, 1)
        self._warned = False

    def example(self, index: int, epoch: int) -> Example:
        options = self.options
        steps = self.spec.preprocessing
        rng = self.generator(index, epoch)
        scene = scene_of(self.training[index])
        if not options.augment:
            scene = augment.letterbox(scene, steps)
        else:
            if rng.uniform() < options.mosaic and epoch < _MOSAIC_SHARE * options.epochs:
                others = [scene_of(self.training[other]) for other in rng.integers(self.count, size=3)]
                scene = augment.mosaic([scene, *others], steps, rng)
            else:
                scene = augment.jitter(scene, steps, rng)
            scene = augment.flip(
                replace(scene, pixels=augment.hsv_jitter(scene.pixels, rng, options.hue)), rng, options.flip
            )
            scene = augment.flip(scene, rng, options.flip_vertical, vertical=True)
        boxes, class_ids, lost = augment.pad_boxes(scene, self._room_for_boxes)
        return steps.to_input(scene.pixels[None])[0], boxes, class_ids, np.array([lost], np.int32)

    def loss(self, ops: PaddleOperations, batch: list[Any]) -> Any:
        images, corners, class_ids, lost = batch
        if int(lost.sum()) and not self._warned:
            self._warned = True
            log.warning(
                "Some images have more than %d boxes, and the smallest are lost. Raise --max-boxes.", corners.shape[1]
            )
        truths = []
        for boxes, classes in zip(corners.numpy(), class_ids.numpy(), strict=True):
            real = boxes[:, 2] > boxes[:, 0]
            truths.append(Truth(boxes[real], classes[real], np.ones(real.sum())))
        return label_loss(ops, Blueprint(self.spec, self.network), walk(self.network, ops, images), truths)

    def validate(self, ops: PaddleOperations) -> dict[str, float]:
        spec = for_scoring(self.spec)

        def run(image: np.ndarray) -> Named:
            return self.network.layout.named(
                [head.numpy() for head in walk(self.network, ops, ops.paddle.to_tensor(image))]
            )

        def detect(sample: Sample) -> Detections:
            # Each thread has a switch of its own.
            with ops.paddle.no_grad():
                return RawResult.of(sample.path, spec.preprocessing, run).detections(spec)

        found = list(side_by_side(detect, self.validation))
        scores = score(self.validation, found, spec.labels)
        return {"ap": scores.ap, "ap50": scores.ap50}

    def preview(self, example: Example) -> np.ndarray:
        image, boxes, class_ids, _ = example
        real = boxes[:, 2] > boxes[:, 0]
        captions = [self.spec.labels[class_id] for class_id in class_ids[real]]
        return draw_boxes(self.spec.preprocessing.to_pixels(image), boxes[real], class_ids[real], captions)
