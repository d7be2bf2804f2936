"""Give a model other classes. Those that stay keep their weights, and so does all that places boxes."""

from collections.abc import Sequence

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.network.model import Model
from yolotiny.spec.heads.head import CLASSES, Head
from yolotiny.spec.spec import NEW


def _old_channels(head: Head, classes: Sequence[int]) -> np.ndarray:
    """Return which channel of a head's raw output each one is, once it has only these of its classes."""
    start, stop = head.channels[CLASSES]
    of_classes = [NEW if class_id == NEW else start + class_id for class_id in classes]
    row = np.array([*range(start), *of_classes, *range(stop, head.row_width)])
    return np.concatenate([np.where(row == NEW, NEW, row + first) for first in range(0, head.width, head.row_width)])


def with_classes(model: Model, classes: Sequence[int], labels: Sequence[str]) -> tuple[Model, dict[str, np.ndarray]]:
    """Return the model with these of its classes, in this order, and the filters that are `NEW` in each tensor.

    Those are left at zero. The model's heads must have their weights.
    """
    old = model.network
    new = old.resized({}, len(classes))
    weights = dict(model.weights)
    fresh = {}
    for before, after in zip(old.heads, new.heads, strict=True):
        starts = {block.index: share[0] for block, share in old.by_head_block(before, np.arange(before.layer.width))}
        for block, channels in new.by_head_block(after, _old_channels(before.layer, classes)):
            for name in block.names.values():
                weights[name] = weights[name][np.where(channels == NEW, 0, channels - starts[block.index])]
                weights[name][channels == NEW] = 0
                fresh[name] = channels == NEW
    if any(weights[name].shape != shape for name, shape in new.shapes().items() if name in weights):
        raise YolotinyError(
            f"The classes of {old.name} cannot be changed, since other layers read the convolution that scores them. "
            "Keep its classes, and choose among them with `predict --classes`."
        )
    return Model(model.spec.with_classes(classes, labels), new, weights).with_network(new), fresh
