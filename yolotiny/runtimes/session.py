"""What every runtime provides: tensors in, named arrays out."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, gist
from yolotiny.runtimes.artifact import Artifact, Axes, Port, StoredAs
from yolotiny.runtimes.machine import usable_cores
from yolotiny.spec.layer import grid_of
from yolotiny.spec.layout import Likely, Named
from yolotiny.spec.preprocessing import GREY
from yolotiny.spec.spec import INPUT_NAME, Spec

# Returns each image's likely rows, for a run that was started. Call it once.
PendingRows = Callable[[], list[Likely]]
# The most images that go to a GPU at once.
GPU_BATCH = 16


@dataclass(frozen=True)
class SessionOptions:
    """How much of the machine a session takes."""

    threads: int = field(default_factory=usable_cores)
    gpu: int | None = None
    # Whether a call with one image keeps to a single core. Streams and batches still take all `threads`.
    single_core: bool = False
    # Whether Paddle finds out if its fast kernels are safe, which takes seconds.
    tries_onednn: bool = True
    # Whether it may reuse what an earlier process has compiled and checked. A check of the model must not.
    uses_cache: bool = False


def only_input(inputs: Sequence[Any]) -> Any:
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs, where one image is expected")
    return inputs[0]


class Session(ABC):
    """An artifact, loaded on one device. Every method may be called from several threads at once.

    A runtime needs only `run`. The other methods build on that, and a fast path overrides them.
    """

    def __init__(self, artifact: Artifact, options: SessionOptions) -> None:
        self.artifact = artifact
        self.options = options
        # Whether many images will come one at a time, so that a slower start that makes each one faster pays.
        self.expects_many = False
        # Which GPU was taken, where the device's name does not say.
        self.adapter_name: str | None = None
        self._lock = threading.Lock()
        with self.loading():
            self._load()

    @abstractmethod
    def _load(self) -> None: ...

    @abstractmethod
    def run(self, tensor: np.ndarray, *, streaming: bool = False) -> Named:
        """Run on a tensor as the file takes it. The caller owns the outputs, which are real numbers.

        `streaming` says that every core has a call of its own, so this one should keep to a single core.
        """

    @cached_property
    def input(self) -> Port:
        return Port(INPUT_NAME, (), "float32")

    @cached_property
    def stored_as(self) -> StoredAs:
        return StoredAs()

    @cached_property
    def cache_key(self) -> str | None:
        """Names all that its outputs depend on, if it uses the cache."""
        return None

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Word a runtime's refusal of the model, also for loading that is put off until first use."""
        try:
            yield
        except YolotinyError:
            raise
        except Exception as error:  # Each runtime has error types of its own.
            raise YolotinyError(
                f"{self.artifact.runtime} could not load {self.artifact.path}: {gist(error)}. "
                "Try another backend or device."
            ) from error

    def _named(self, names: Sequence[str], outputs: Sequence[np.ndarray]) -> Named:
        """A bundle's heads are known by their order, since not every runtime keeps their names."""
        heads = self.artifact.spec.heads
        return dict(zip(heads.names if heads and self.artifact.is_flexible else names, outputs, strict=True))

    @property
    def batch(self) -> int:
        """How many images the file must be given."""
        return max(self.artifact.batch, *self.input.shape[:1], 1)

    @cached_property
    def _takes_pixels(self) -> bool:
        return self.input.takes_pixels and self.batch == 1

    def tensor(self, image: np.ndarray) -> np.ndarray:
        """Turn one normalised image, [1, C, H, W], into the file's input."""
        values = image.repeat(self.batch, 0) if self.batch > 1 else image
        return self.input.encoded(values.transpose(0, 2, 3, 1) if self.input.axes is Axes.NHWC else values)

    def run_each(self, images: np.ndarray, *, streaming: bool = False) -> list[Named]:
        """Run on normalised [N, C, H, W], and return the outputs of each image."""
        if self.artifact.is_flexible:
            return split_batch(self.run(images, streaming=streaming))
        runs = [self.run(self.tensor(image[None]), streaming=streaming) for image in images]
        # A fixed batch held copies of the image, and the last answer is kept.
        is_copied = self.batch > 1
        return [
            {name: one[-1:] if is_copied and len(one) == self.batch else one for name, one in run.items()}
            for run in runs
        ]

    def run_one(self, image: np.ndarray, *, streaming: bool = False) -> Named:
        """Run on normalised [1, C, H, W]."""
        return self.run_each(image, streaming=streaming)[0]

    def from_pixels(self, canvas: np.ndarray, *, streaming: bool = False) -> Named:
        """Return all outputs for BGR uint8 [H, W, 3], by the very route that predictions take."""
        return self.run_one(self.artifact.spec.preprocessing.to_input(canvas[None]), streaming=streaming)

    def likely(self, canvases: np.ndarray, spec: Spec, score: float, *, streaming: bool = False) -> list[Likely]:
        """Run on BGR uint8 [N, H, W, 3], and return for each image the rows that may reach `score`."""
        steps = spec.preprocessing
        if steps.normalize.name == "none" and not self.artifact.is_flexible and self._takes_pixels:
            runs = [self.run(pixels[None], streaming=streaming) for pixels in steps.in_channel_order(canvases)]
        else:
            runs = self.run_each(steps.to_input(canvases), streaming=streaming)
        return [spec.layout.likely(outputs, score) for outputs in runs]

    def start(self, canvases: np.ndarray, spec: Spec, score: float) -> PendingRows:
        """Begin `likely` for a stream. A runtime with no queue of its own does the work when it is asked for."""
        return partial(self.likely, canvases, spec, score, streaming=True)

    def _heads_from_cells(self, canvas: np.ndarray, streaming: bool) -> Named:
        """Put whole heads together from all their cells, for a fast path that never makes them."""
        spec = self.artifact.spec
        assert spec.heads is not None
        (found,) = self.likely(canvas[None], spec, -math.inf, streaming=streaming)
        outputs = []
        for head, cells in zip(spec.heads.heads, found, strict=True):
            grid = grid_of(head.stride, (canvas.shape[1], canvas.shape[0]))
            outputs.append(np.full((1, head.layer.width, *grid), np.nan, np.float32))
            cells.write_into(outputs[-1][0], head.layer)
        return spec.heads.named(outputs)

    def run_blank(self) -> None:
        """Run one grey image. Some libraries load lazily, so only this shows that they work."""
        spec = self.artifact.spec
        width, height = spec.size
        self.likely(np.full((1, height, width, 3), GREY, np.uint8), spec, 0.5)


def split_batch(outputs: Named) -> list[Named]:
    """Return the outputs of each image of a batch."""
    count = len(next(iter(outputs.values())))
    return [{name: output[image : image + 1] for name, output in outputs.items()} for image in range(count)]


def joined_batch(runs: Sequence[Named]) -> Named:
    """Undo `split_batch`."""
    return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
