"""A recipe is one way to make a faster model. These are the input shapes and the shortcuts that are worth a trial."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.exporting.targets.target import Int8Rules, Quantized
from yolotiny.images.loading import load_with_size
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.runtimes.choices import FP32, NumberFormat, Precision, Trim
from yolotiny.spec.preprocessing import Resize
from yolotiny.spec.spec import MAX_SIDE, Spec

Size = tuple[int, int]
# A shortcut must leave no more than this share of the work.
WORTHWHILE = 0.95
# OpenVINO compiles the model for each canvas. So there are few, and each must save this share of all pixels.
_MOST_CANVASES = 4
_LEAST_SAVING = 0.01
_MOST_DECODED = 48
# At the last of these, an image of 16 by 9 covers about as many pixels in a letterbox as it did stretched.
_GAINS = (1.125, 1.25, 1.375)


@dataclass(frozen=True)
class Recipe:
    """An input size, a number format with its shortcuts, and for int8 what the quantizer made."""

    size: Size
    precision: Precision = FP32
    quantized: Quantized | None = None
    # Whether an export that may end at its heads keeps Ultralytics' layout, in which the model came.
    keeps_layout: bool = False

    def in_format(self, number_format: NumberFormat, quantized: Quantized | None = None) -> "Recipe":
        return Recipe(self.size, Precision(number_format, self.precision.trim, self.precision.reduced), quantized)

    def reduced(self) -> "Recipe":
        return replace(self, precision=Precision(self.precision.number_format, self.precision.trim, reduced=True))


@dataclass(frozen=True)
class Space:
    """The recipes that a search may choose from."""

    number_formats: tuple[NumberFormat, ...]
    trims: tuple[Trim, ...] = (Trim.NONE,)
    # Whether JPEGs are decoded in full, reduced, or either.
    reductions: tuple[bool, ...] = (False,)
    # Whether the input may take the images' own aspect, and whether it may be smaller.
    reshapes: bool = False
    shrinks: bool = False
    # Whether it may be larger. A model that was trained on stretched images sees smaller objects in a letterbox.
    grows: bool = False
    int8_rules: Int8Rules = Int8Rules()  # noqa: RUF009 - it is frozen
    # Whether int8 may leave sensitive tensors in float.
    mixes_formats: bool = True
    # Whether AP counts one class for each box, where that is all that the file's reader reports.
    scores_as_used: bool = False

    def holds(self, recipe: Recipe) -> bool:
        precision = recipe.precision
        has_shortcuts = precision.trim in self.trims and precision.reduced in self.reductions
        return has_shortcuts and precision.number_format in self.number_formats


def _trimmed(spec: Spec, sizes: Sequence[Size], trim: Trim) -> list[Size]:
    return [spec.preprocessing.canvas_size(*size, trim.unit(spec.size_step)) for size in sizes]


def _pixels(sizes: Sequence[Size]) -> float:
    return float(np.prod(sizes, 1).mean())


def useful_trims(spec: Spec, sizes: Sequence[Size]) -> tuple[Trim, ...]:
    """Return the ways to trim padding, each of which saves enough on images of these sizes against the one before."""
    pixels = {trim: _pixels(_trimmed(spec, sizes, trim)) for trim in Trim}
    is_grid_other = spec.preprocessing.resize is Resize.LETTERBOX and pixels[Trim.GRID] > pixels[Trim.TIGHT]
    trims = [Trim.NONE]
    for trim in (Trim.GRID, Trim.TIGHT) if is_grid_other else (Trim.TIGHT,):
        if pixels[trim] <= WORTHWHILE * pixels[trims[-1]]:
            trims.append(trim)
    return tuple(trims[1:])


def canvases_for(spec: Spec, sizes: Sequence[Size], trim: Trim) -> tuple[Size, ...]:
    """Return the few input sizes on which images of these sizes have the least padding, smallest first."""
    wanted = Counter(_trimmed(spec, sizes, trim))

    def used(canvases: Sequence[Size]) -> list[Size]:
        steps = replace(spec.preprocessing, canvases=tuple(sorted(canvases, key=lambda one: (np.prod(one), one))))
        return [steps.canvas_size(*size) for size in sizes]

    chosen: list[Size] = []
    while len(chosen) < _MOST_CANVASES:
        best = min(wanted, key=lambda canvas: _pixels(used([*chosen, canvas])))
        if _pixels(used([*chosen, best])) > (1 - _LEAST_SAVING) * _pixels(used(chosen)):
            break
        chosen.append(best)
    return tuple(sorted(set(used(chosen)), key=lambda one: (np.prod(one), one))) if chosen else ()


def own_aspect(spec: Spec, sizes: Sequence[Size]) -> Size | None:
    """Return the input that the most usual of these images fills, if it is much smaller than the model's."""
    whole = spec.with_preprocessing(resize=Resize.LETTERBOX)
    ((size, _),) = Counter(_trimmed(whole, sizes, Trim.TIGHT)).most_common(1)
    return size if _pixels([size]) <= WORTHWHILE * _pixels([spec.size]) else None


def smaller_sizes(size: Size, step: int) -> Iterator[Size]:
    """Yield ever smaller inputs of about the same aspect, down to half of each side."""
    longest = max(size)
    for side in range(longest - step, (longest - 1) // 2, -step):
        width, height = (max(1, round(one * side / longest / step)) * step for one in size)
        yield width, height


def larger_sizes(size: Size, step: int) -> list[Size]:
    """Return a few larger inputs of about the same aspect, the smallest first."""
    grown = ((step * math.ceil(size[0] * gain / step), step * math.ceil(size[1] * gain / step)) for gain in _GAINS)
    return [one for one in dict.fromkeys(grown) if max(one) <= MAX_SIDE]


def can_reduce(spec: Spec, images: ImageSet) -> bool:
    """Say whether most of the images are JPEGs that can be reduced. Others would show nothing about its cost."""
    needed = spec.preprocessing.scaled_size
    loaded = (load_with_size(path, needed) for path in evenly_spaced(images.paths, _MOST_DECODED))
    return bool(np.mean([one.pixels.shape[1] < one.width for one in loaded]) > 0.5)
