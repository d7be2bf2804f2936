"""Infer the normalisation from images: the first batch norm remembers what the training input looked like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.errors import YolotinyError, log
from yolotiny.images.loading import load_image
from yolotiny.network.blocks import Part
from yolotiny.network.layers import IMAGE, NORM_EPSILON
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.network.numpy_ops import convolve
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Normalization, Preprocessing, Resize
from yolotiny.spec.spec import Spec

MOST_IMAGES = 32
# How many times better than its nearest rival a candidate must score.
_CLEAR_RATIO = 3
# Images unlike the training set favour some candidate too, but fit none as well as this.
_WORST_FIT = 0.5


@dataclass(frozen=True)
class Note:
    """One finding in words, and whether it settles anything."""

    text: str
    clear: bool


@dataclass(frozen=True)
class Inference:
    """What the images say about the input. None stands for a setting that they do not make clear."""

    normalize: Normalization | None
    channels: Channels | None
    notes: list[Note]

    def applied_to(self, spec: Spec) -> Spec:
        """Return `settings` with whatever is clear."""
        steps = spec.preprocessing
        return spec.with_preprocessing(
            normalize=self.normalize or steps.normalize, channels=self.channels or steps.channels
        )


def load_canvases(steps: Preprocessing, paths: Sequence[Path], most: int) -> np.ndarray:
    """Load an even sample of images at the input size. Stretching keeps letterbox grey out of their statistics."""
    stretch = replace(steps, resize=Resize.STRETCH)
    canvases = []
    for path in evenly_spaced(paths, most):
        try:
            canvases.append(stretch.fit(load_image(path))[0])
        except YolotinyError as error:
            log.warning("%s", error)
    if not canvases:
        raise YolotinyError(f"None of the images in {paths[0].parent} can be read. Give others.")
    return np.stack(canvases)


def _mismatch(model: Model, steps: Preprocessing, canvases: np.ndarray) -> float:
    """Score how far the first convolution's output lies from what its batch norm remembers."""
    block = model.network.live_blocks[0]
    parts = block.parts(model.weights)
    mean = parts[Part.MEAN].astype(float) - parts.get(Part.BIAS, 0)
    variance = parts[Part.VARIANCE].astype(float) + NORM_EPSILON
    outputs = (convolve(steps.to_input(canvas[None]), parts[Part.KERNEL], block.conv) for canvas in canvases)
    moments = [[y.mean((0, 2, 3), float), (y * y).mean((0, 2, 3), float)] for y in outputs]
    seen_mean, seen_square = np.mean(moments, 0)
    seen_variance = np.maximum(seen_square - seen_mean**2, 0) + NORM_EPSILON
    return float(np.mean((seen_mean - mean) ** 2 / variance + np.log(seen_variance / variance) ** 2)) + 1e-9


def infer_normalization(model: AnyModel, paths: Sequence[Path]) -> Inference:
    """Try each normalisation and channel order on the images, and keep what fits clearly best."""
    if isinstance(model, GraphModel):
        return Inference(None, None, [Note("Its layers are not known, so its input cannot be inferred.", clear=False)])
    block = model.network.live_blocks[0]
    if block.norm is None or block.conv.sources != (IMAGE,):
        note = Note("The network does not start with a batch norm, so its input cannot be inferred.", clear=False)
        return Inference(None, None, [note])
    steps = model.spec.preprocessing
    canvases = load_canvases(steps, paths, MOST_IMAGES)
    normalizations = dict.fromkeys([*NORMALIZATIONS.values(), steps.normalize])
    orders = list(Channels) if steps.planes == 3 else [steps.channels]
    scores = {
        (normalize, order): _mismatch(model, replace(steps, normalize=normalize, channels=order), canvases)
        for normalize, order in product(normalizations, orders)
    }
    (normalize, order), best = min(scores.items(), key=lambda entry: entry[1])
    lead = min(score for (other, _), score in scores.items() if other != normalize) / best
    order_lead = min((scores[normalize, other] for other in orders if other != order), default=0) / best
    clear = lead >= _CLEAR_RATIO and best < _WORST_FIT
    order_clear = clear and order_lead >= _CLEAR_RATIO
    text = f"On {len(canvases)} images, normalize={normalize.name} fits {lead:.1f} times better than the next"
    if best >= _WORST_FIT:
        text += ", and none fits well"
    notes = [Note(text + ("." if clear else ": not clear. Give images more like the training set."), clear)]
    if steps.planes == 3:
        text = f"channels={order} fits {order_lead:.1f} times better than the other order"
        postprocessing = (
            "." if order_clear else ": RGB against BGR is not clear from these images; labelled ones can settle it."
        )
        notes.append(Note(text + postprocessing, order_clear))
    return Inference(normalize if clear else None, order if order_clear else None, notes)
