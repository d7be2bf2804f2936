"""Find a class whose filters are all zeros in every head, so that its score cannot follow the image."""

import numpy as np

from yolotiny.errors import some
from yolotiny.network.model import Model
from yolotiny.verifying.audit.findings import Finding, Subject

_NO_CLASS = -1


def blind_classes(model: Model) -> list[int]:
    """Return such classes. A model that has no other kind is untrained, and not damaged."""
    network = model.network
    # For each class, whether any filter of its own was seen, and whether any of those has a weight.
    is_seen = np.zeros(network.classes, bool)
    is_alive = np.zeros(network.classes, bool)
    for head in network.heads:
        layer = head.layer
        class_of_channel = np.full((layer.rows_per_cell, layer.row_width), _NO_CLASS)
        class_of_channel[:, slice(*layer.channels["classes"])] = np.arange(network.classes)
        for block, classes in network.by_head_block(head, class_of_channel.ravel()):
            scoring = classes != _NO_CLASS
            is_seen[classes[scoring]] = True
            is_alive[classes[scoring & model.weights[block.kernel].any((1, 2, 3))]] = True
    return np.flatnonzero(is_seen & ~is_alive).tolist() if is_alive.any() else []


def zeroed_classes(subject: Subject) -> list[Finding]:
    model = subject.model
    labels = [model.spec.labels[class_id] for class_id in blind_classes(model)]
    text = (
        f"The filters of the class {some(labels)} are all zeros in every head, so the model cannot see that class. "
        "Go back to the checkpoint that training saved."
    )
    return [Finding(model.network.head_blocks[0], strong=True, text=text)] if labels else []
