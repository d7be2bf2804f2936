"""Find nodes in an OpenVINO model, for the rewrites."""

from typing import Any


def nodes(model: Any, kind: str) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == kind]


def upstream(node: Any, port: int, *kinds: str) -> list[Any]:
    """The nodes that feed a port, nearest first and along their first inputs. Empty unless they are of these kinds."""
    found = []
    for kind in kinds:
        node = node.input_value(port).get_node()
        port = 0
        if node.get_type_name() not in kind.split("|"):
            return []
        found.append(node)
    return found


def has(node: Any, **expected: list[int]) -> bool:
    attributes = node.get_attributes()
    return all(list(attributes[name]) == value for name, value in expected.items())


def is_plain_3x3(conv: Any) -> bool:
    ones = [1, 1]
    plain = has(conv, strides=ones, dilations=ones, pads_begin=ones, pads_end=ones)
    return plain and list(conv.get_input_shape(1))[2:] == [3, 3]
