"""The pretraining task: the backbone as a classifier, on a folder for each class."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, some
from yolotiny.extras import require
from yolotiny.images.finding import list_images
from yolotiny.images.loading import load_image
from yolotiny.network.paddle_ops import PaddleOperations
from yolotiny.network.walk import walk
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.runtimes.machine import usable_cores
from yolotiny.spec.partial_settings import parse_size
from yolotiny.training import augment
from yolotiny.training.dali_loader import DaliLoader
from yolotiny.training.loading import Example, Sharding
from yolotiny.training.options import Loader, Options
from yolotiny.training.session import Session
from yolotiny.training.start import load_start, origins_after_training
from yolotiny.training.task import TrainingTask, fresh_arrays

_DEFAULT_SIZE = 224
_KERNEL = "fc.w_0"
_BIAS = "fc.b_0"


def _class_folders(folder: Path) -> dict[str, list[Path]]:
    children = sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []
    return {path.name: images for path in children if (images := list_images(path))}


class ClassificationTask(TrainingTask):
    """Trains the backbone, with a linear layer on its mean output, to tell the folders apart."""

    metrics = ("accuracy",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.loader is Loader.DALI:
            require("nvidia.dali", "--loader dali")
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
        start = load_start(options, None)
        spec = start.spec
        loaded = start.weights
        # A classifier depends on no other setting.
        trained = origins_after_training(spec, from_scratch=not loaded)
        inputs = {name: trained[name] for name in ("normalize", "channels")}
        self.spec = replace(spec, origins={**spec.origins, **inputs})
        self.network = network = start.network
        rng = np.random.default_rng(options.seed)
        self.size = parse_size(options.size or _DEFAULT_SIZE)
        spec.check_size(*self.size)
        backbone = network.ancestors([network.backbone_end])
        self.blocks = [block for block in network.live_blocks if block.index in backbone]
        self.arrays = {name: loaded.get(name, array) for name, array in fresh_arrays(self.blocks, rng).items()}
        features = network.widths[network.backbone_end]
        self.arrays[_KERNEL] = rng.normal(0, 0.01, (features, len(training))).astype(np.float32)
        self.arrays[_BIAS] = np.zeros(len(training), np.float32)

    def _labelled(self, folders: dict[str, list[Path]]) -> list[tuple[Path, int]]:
        return [(path, self.names.index(name)) for name, paths in folders.items() for path in paths]

    def _dali(self, paddle: Any, threads: int) -> DaliLoader:
        place = paddle.get_device()
        gpu = int(place.partition(":")[2]) if place.startswith("gpu") else None
        return DaliLoader(self.spec.preprocessing, self.size, gpu, threads)

    def batches(self, sharding: Sharding, epoch: int, session: Session, workers: int) -> Iterator[list[Any] | None]:
        options = self.options
        if options.loader is Loader.BUILTIN:
            yield from super().batches(sharding, epoch, session, workers)
            return
        own = sharding.batches(epoch, session.rank)
        shard = [self.training[index] for batch in own for index in batch]
        loader = self._dali(session.paddle, workers)
        seed = int(self.generator(session.rank, epoch).integers(2**31))
        if shard:
            loaded = (
                loader.training(shard, options.batch, seed, options.flip)
                if options.augment
                else loader.centre_crops(shard, options.batch)
            )
            yield from ([session.paddle.to_tensor(array) for array in batch] for batch in loaded)
        yield from (None for batch in own if not batch)

    def _validation_batches(self, paddle: Any) -> Iterator[list[np.ndarray]]:
        if self.options.loader is Loader.DALI:
            yield from self._dali(paddle, usable_cores()).centre_crops(self.validation, self.options.batch)
            return
        for path, label in self.validation:
            pixels = augment.centre_crop(load_image(path), self.size)
            yield [self.spec.preprocessing.to_input(pixels[None]), np.array([[label]])]

    def example(self, index: int, epoch: int) -> Example:
        (path, label) = self.training[index]
        rng = self.generator(index, epoch)
        if self.options.augment:
            pixels = augment.colour_jitter(augment.random_resized_crop(load_image(path), self.size, rng), rng)
            pixels = pixels[:, ::-1] if rng.uniform() < self.options.flip else pixels
        else:
            pixels = augment.centre_crop(load_image(path), self.size)
        return self.spec.preprocessing.to_input(np.ascontiguousarray(pixels[None]))[0], np.array([label], np.int64)

    def _logits(self, ops: PaddleOperations, images: Any) -> Any:
        network = self.network
        (features,) = walk(network, ops, images, [network.backbone_end])
        return ops.functional.linear(features.mean((2, 3)), ops.tensors[_KERNEL], ops.tensors[_BIAS])

    def loss(self, ops: PaddleOperations, batch: list[Any]) -> Any:
        return ops.functional.cross_entropy(self._logits(ops, batch[0]), batch[1], reduction="sum")

    def validate(self, ops: PaddleOperations) -> dict[str, float]:
        right = 0
        for images, labels in self._validation_batches(ops.paddle):
            right += int((self._logits(ops, ops.paddle.to_tensor(images)).numpy().argmax(1) == labels[:, 0]).sum())
        return {"accuracy": right / len(self.validation)}

    def preview(self, example: Example) -> np.ndarray:
        image, label = example
        return draw_boxes(
            self.spec.preprocessing.to_pixels(image), np.array([[0, 0, *self.size]]), label, [self.names[label[0]]]
        )
