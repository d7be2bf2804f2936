"""What the check of any source does: choose images, and compare raw heads and what follows them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from yolotiny.bundle.reference import Case, with_noise
from yolotiny.errors import CheckFailedError
from yolotiny.files.disk import packaged
from yolotiny.images.drawn import seeded_images
from yolotiny.images.loading import load_image
from yolotiny.importing.normalization import load_canvases
from yolotiny.importing.outputs import Account, InputScale, account_for
from yolotiny.importing.traces import Trace
from yolotiny.network.model import Model
from yolotiny.network.numpy_ops import forward

_MOST_IMAGES = 4
NO_BOXES = "its outputs equal yolotiny's, but hold no boxes"
SAME_BOXES = "every box and score equals yolotiny's"


def source_case(model: Model, paths: Sequence[Path]) -> Case:
    """Run our forward pass on some of the user's images, or else on one of the demo's and a seeded one."""
    steps = model.spec.preprocessing
    if paths:
        canvases = load_canvases(steps, paths, _MOST_IMAGES)
    else:
        demo, _ = steps.fit(load_image(packaged("demo/00.jpg")))
        canvases = np.stack([demo, *seeded_images(1, *model.spec.size)])
    images = steps.to_input(canvases)
    heads = zip(*(forward(model.network, model.weights, image[None]) for image in images), strict=True)
    return with_noise(lambda: model, images, [np.concatenate(outputs) for outputs in heads])


def other_decoding(trace: Trace, fault: str) -> CheckFailedError:
    title = trace.heads[0].layer.title
    return CheckFailedError(
        f"{trace.path} does not decode as its {title} heads do: {fault}. Export it without its post-processing."
    )


def require_accounted(
    trace: Trace,
    outputs: Mapping[str, np.ndarray],
    raws: Sequence[np.ndarray],
    frame: InputScale,
    spare: Collection[str] = (),
) -> Account:
    """Hold the graph's outputs to what our heads make of its raw values."""
    strided = [(head.stride, raw) for head, raw in zip(trace.heads, raws, strict=True)]
    account = account_for(outputs, [head.layer for head in trace.heads], strided, frame, spare=spare)
    if account.fault:
        raise other_decoding(trace, account.fault)
    return account
