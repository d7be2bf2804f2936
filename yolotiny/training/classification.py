"""The pretraining task: the backbone as a classifier, on a folder for each class."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, some
from yolotiny.model.paddle_ops import PaddleOperations
from yolotiny.model.settings import Origin
from yolotiny.model.stated import parse_size
from yolotiny.model.walk import walk
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.support.images import list_images, load_image
from yolotiny.training import augment
from yolotiny.training.loading import Example
from yolotiny.training.options import Options
from yolotiny.training.start import load_start
from yolotiny.training.task import Task, fresh_arrays

_DEFAULT_SIZE = 224
_KERNEL = "fc.w_0"
_BIAS = "fc.b_0"


def _class_folders(folder: Path) -> dict[str, list[Path]]:
    children = sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []
    return {path.name: images for path in children if (images := list_images(path))}


class Classification(Task):
    """Trains the backbone, with a linear layer on its mean output, to tell the folders apart."""

    metrics = ("accuracy",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        data = Path(options.data or "")
        divided = (data / "train").is_dir() and (data / "val").is_dir()
        training = _class_folders(data / "train" if divided else data)
        if len(training) < 2:
            raise YolotinyError(
                f"{data} has {len(training)} folders of images. Give a folder with one for each class, two or more."
            )
        other = Path(options.val_data) if options.val_data else data / "val" if divided else None
        validation = other and _class_folders(other)
        if validation is not None and (not validation or validation.keys() - training.keys()):
            raise YolotinyError(f"{other} must hold folders of images named among {some(training)}. Check its folders.")
        self.names = list(training)
        self.training, self.validation = self.divide(
            self._labelled(training), self._labelled(validation) if validation else None
        )
        settings, loaded = load_start(options, None)
        self.settings = replace(
            settings, origins={**settings.origins, "normalize": Origin.GIVEN, "channels": Origin.GIVEN}
        )
        network = settings.network
        rng = np.random.default_rng(options.seed)
        self.size = parse_size(options.size or _DEFAULT_SIZE)
        network.check_size(*self.size)
        backbone = network.ancestors([network.backbone_end])
        self.blocks = [block for block in network.live_blocks if block.index in backbone]
        self.arrays = {name: loaded.get(name, array) for name, array in fresh_arrays(self.blocks, rng).items()}
        features = network.widths[network.backbone_end]
        self.arrays[_KERNEL] = rng.normal(0, 0.01, (features, len(training))).astype(np.float32)
        self.arrays[_BIAS] = np.zeros(len(training), np.float32)

    def _labelled(self, folders: dict[str, list[Path]]) -> list[tuple[Path, int]]:
        return [(path, self.names.index(name)) for name, paths in folders.items() for path in paths]

    def example(self, index: int, epoch: int) -> Example:
        (path, label) = self.training[index]
        rng = self.generator(index, epoch)
        if self.options.augment:
            pixels = augment.colour_jitter(augment.random_resized_crop(load_image(path), self.size, rng), rng)
            pixels = pixels[:, ::-1] if rng.uniform() < self.options.flip else pixels
        else:
            pixels = augment.centre_crop(load_image(path), self.size)
        return self.settings.preprocessing.to_input(np.ascontiguousarray(pixels[None]))[0], np.array([label], np.int64)

    def _logits(self, ops: PaddleOperations, images: Any) -> Any:
        network = self.settings.network
        (features,) = walk(network, ops, images, [network.backbone_end])
        return ops.functional.linear(features.mean((2, 3)), ops.tensors[_KERNEL], ops.tensors[_BIAS])

    def loss(self, ops: PaddleOperations, batch: list[Any]) -> Any:
        return ops.functional.cross_entropy(self._logits(ops, batch[0]), batch[1], reduction="sum")

    def validate(self, ops: PaddleOperations) -> dict[str, float]:
        right = 0
        for path, label in self.validation:
            image = self.settings.preprocessing.to_input(augment.centre_crop(load_image(path), self.size)[None])
            right += int(self._logits(ops, ops.paddle.to_tensor(image)).argmax()) == label
        return {"accuracy": right / len(self.validation)}

    def preview(self, example: Example) -> np.ndarray:
        image, label = example
        return draw_boxes(
            self.settings.preprocessing.to_pixels(image), np.array([[0, 0, *self.size]]), label, [self.names[label[0]]]
        )
