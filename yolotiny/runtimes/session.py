"""What every backend provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from yolotiny.bundle.variants import NumberFormat
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.layer import grid_of
from yolotiny.spec.preprocessing import GREY, Preprocessing
from yolotiny.spec.spec import Spec

Heads = list[np.ndarray]
# Returns, for each image and head, the likely cells of a run that was started. Call it once.
PendingCells = Callable[[], list[list[Cells]]]
# The most images that go to a GPU at once.
GPU_BATCH = 16


@dataclass(frozen=True)
class BackendOptions:
    """What a backend is opened with."""

    # Returns the model file, checked afresh: a backend may load it again long after the Predictor was made.
    model: Callable[[], Path]
    spec: Spec
    threads: int
    number_format: NumberFormat = NumberFormat.FP32
    # Whether a call with one image keeps to a single core. Streams and batches still take all `threads`.
    single_core: bool = False
    gpu: int | None = None
    # Words a framework's refusal of the model, for the loading that a backend puts off until first use.
    loading: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def preprocessing(self) -> Preprocessing:
        return self.spec.preprocessing


class Backend(ABC):
    """Runs a model on one device. Every method may be called from several threads at once."""

    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        # Whether many images will come one at a time, so that a slower start that makes each one faster pays.
        self.expects_many = False
        # Which GPU was taken, where the device's name does not say.
        self.adapter_name: str | None = None

    @abstractmethod
    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        """Run on float32 [N, C, H, W]; the caller owns the result.

        `streaming` says that every core has a call of its own, so this one should keep to a single core.
        """

    @contextmanager
    def borrow_heads(self, canvases: np.ndarray, *, streaming: bool = False) -> Iterator[Heads]:
        """Run on BGR uint8 [N, H, W, 3]. The backend owns the result, and may reuse it after the block."""
        yield self.raw(self.options.preprocessing.to_input(canvases), streaming=streaming)

    def _cells_above(self, outputs: Heads, score: float) -> list[list[Cells]]:
        decoder = self.options.spec.network.decoder
        return [decoder.cells([output[image] for output in outputs], score) for image in range(len(outputs[0]))]

    def likely_cells(self, canvases: np.ndarray, score: float, *, streaming: bool = False) -> list[list[Cells]]:
        """Run on BGR uint8 [N, H, W, 3], and return for each image and head the rows that may reach `score`."""
        with self.borrow_heads(canvases, streaming=streaming) as outputs:
            return self._cells_above(outputs, score)

    def _heads_from_cells(self, canvases: np.ndarray, streaming: bool) -> Heads:
        """Put whole heads together from all their cells, so that checks see the very route that predictions take."""
        found = self.likely_cells(canvases, -math.inf, streaming=streaming)
        size = canvases.shape[2], canvases.shape[1]
        outputs = []
        for number, head in enumerate(self.options.spec.network.heads):
            output = np.full((len(canvases), head.layer.width, *grid_of(head.stride, size)), np.nan, np.float32)
            for image, cells in zip(output, found, strict=True):
                cells[number].write_into(image, head.layer)
            outputs.append(output)
        return outputs

    def start(self, canvases: np.ndarray, score: float) -> PendingCells:
        """Begin `likely_cells` for a stream. A backend with no queue of its own does the work when it is asked for."""
        return partial(self.likely_cells, canvases, score, streaming=True)

    def run_blank(self) -> None:
        """Run one grey image. Some libraries load lazily, so only this shows that they work."""
        width, height = self.options.spec.size
        self.likely_cells(np.full((1, height, width, 3), GREY, np.uint8), 0.5)
