"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yolotiny.model.preprocessing import Preprocessing

Heads = list[np.ndarray]


@dataclass(frozen=True)
class BackendOptions:
    # Returns the model file, checked afresh: a backend may load it again long after the Predictor was made.
    model: Callable[[], Path]
    preprocessing: Preprocessing
    threads: int
    precision: str = "fp32"
    gpu: int | None = None
    # Words a framework's refusal of the model, for the loading that a backend puts off until first use.
    loading: Callable[[], AbstractContextManager[None]] = nullcontext


class Backend(ABC):
    """Every method may be called from several threads at once."""

    def __init__(self, options: BackendOptions) -> None:
        self.options = options

    @abstractmethod
    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        """Run on float32 [N, C, H, W]; the caller owns the result.

        `streaming` says that every core has a call of its own, so this one should keep to a single core.
        """

    @contextmanager
    def borrow_heads(self, canvases: np.ndarray, *, streaming: bool = False) -> Iterator[Heads]:
        """Run on BGR uint8 [N, H, W, 3]. The backend owns the result, and may reuse it after the block."""
        yield self.raw(self.options.preprocessing.to_input(canvases), streaming=streaming)
