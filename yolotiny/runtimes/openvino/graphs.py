"""Find and make nodes of an OpenVINO model, for the rewrites."""

from typing import Any

import numpy as np

from yolotiny.extras import require


def nodes(model: Any, kind: str) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == kind]


def upstream(node: Any, port: int, *kinds: str) -> list[Any]:
    """The nodes that feed a port, nearest first and along their first inputs. Empty unless they are of these kinds."""
    found = []
    for kind in kinds:
        if port >= node.get_input_size():
            return []
        node = node.input_value(port).get_node()
        port = 0
        if node.get_type_name() not in kind.split("|"):
            return []
        found.append(node)
    return found


def ancestors(node: Any, kind: str, count: int) -> list[Any]:
    """Return up to `count` nodes of a kind, nearest first: the node itself, and those along first inputs."""
    found: list[Any] = []
    while len(found) < count and node.get_input_size():
        if node.get_type_name() == kind:
            found.append(node)
        node = node.input_value(0).get_node()
    return found


def has(node: Any, **expected: list[int]) -> bool:
    attributes = node.get_attributes()
    return all(list(attributes[name]) == value for name, value in expected.items())


def is_plain_3x3(conv: Any) -> bool:
    ones = [1, 1]
    plain = has(conv, strides=ones, dilations=ones, pads_begin=ones, pads_end=ones)
    return plain and list(conv.get_input_shape(1))[2:] == [3, 3]


def channels_last(x: Any, *shape: int) -> Any:
    """Read [N, C, H, W] channels-last, in any shape. Convolutions store it so, and therefore this costs nothing.

    Here and below, a side of 0 stays as it is.
    """
    op = require("openvino.opset13")
    return op.reshape(op.transpose(x, np.array([0, 2, 3, 1])), np.array(shape), True)


def channels_first(x: Any, *shape: int) -> Any:
    """Read values as this [N, H, W, C], and return that as [N, C, H, W]."""
    op = require("openvino.opset13")
    return op.transpose(op.reshape(x, np.array(shape), True), np.array([0, 3, 1, 2]))
