"""Cut a model down to a given amount of work, by its widths and by its input's size."""

from collections.abc import Iterator, Sequence

import numpy as np

from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.channels import find_spaces
from yolotiny.optimizing.pruning.lessons import Lessons
from yolotiny.optimizing.pruning.ranking import rank_channels
from yolotiny.optimizing.pruning.refitting import Refitter
from yolotiny.optimizing.pruning.widths import ladder, work_of
from yolotiny.optimizing.recipes import Size
from yolotiny.spec.spec import Spec

_MOST_FITTED = 96
_LESSONS_OF_AN_IMAGE = 3
# Refitting holds one layer's output for all its images at once.
_MOST_LAYER_BYTES = 300_000_000
# Each candidate runs on all of them.
_MOST_FITTED_FLOPS = 150_000_000_000
# With fewer cells, the coarsest grid is all edge.
_FEWEST_CELLS = 2


def input_sizes(spec: Spec, image_sizes: Sequence[Size]) -> Iterator[Size]:
    """Yield the smallest input that holds the images as the model does now, and then ever smaller ones like it."""
    step = spec.size_step
    needed = np.max([spec.preprocessing.scaled_size(*size) for size in image_sizes], 0)
    filled = needed + -needed % step
    yield int(filled[0]), int(filled[1])
    for cells in range(filled.min() // step - 1, _FEWEST_CELLS - 1, -1):
        width, height = np.minimum(np.rint(needed / needed.min() * cells) * step, filled).astype(int).tolist()
        yield width, height


def fitted_pixels(model: Model, lessons: Lessons) -> np.ndarray:
    """Make as many lessons at the model's input size as refitting has memory and time for."""
    network = model.network
    largest = max(4 * width * network.cells(index, *model.spec.size) for index, width in network.widths.items())
    count = min(_MOST_LAYER_BYTES // largest, _MOST_FITTED_FLOPS // network.flops(*model.spec.size))
    numbers = range(int(np.clip(count, 1, min(_MOST_FITTED, _LESSONS_OF_AN_IMAGE * len(lessons.samples)))))
    return np.stack([lessons.make(model.spec.preprocessing, number).pixels for number in numbers])


class Shrinker:
    """A model's ladder of ever narrower widths. The first rung keeps everything."""

    def __init__(self, model: Model, lessons: Lessons) -> None:
        self._spaces = spaces = find_spaces(model.network)
        pixels = fitted_pixels(model, lessons)
        self._plans = ladder(spaces, rank_channels(model, spaces, pixels), model.spec.size)
        self._refitter = Refitter(model, spaces, pixels)
        self._model = model
        self.rungs = len(self._plans)

    def at_rung(self, rung: int) -> Model:
        """Return the model with a rung's widths, refitted."""
        return self._refitter.narrowed(self._plans[rung]) if rung else self._model

    def nearest(self, work: float, size: Size) -> Model:
        """Return the model at this size, with the widths that come nearest to so much work."""
        works = np.array([work_of(self._spaces.narrowed(plan), size) for plan in self._plans])
        return self.at_rung(int(np.abs(np.log(works / work)).argmin())).at_size(size)
