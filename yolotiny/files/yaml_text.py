"""Read YAML as plain data. A tag never constructs an object."""

from typing import Any

import yaml

from yolotiny.errors import YolotinyError, gist
from yolotiny.files.disk import PathLike

_MAX_NODES = 200_000


def _plain(node: yaml.Node, budget: list[int]) -> Any:
    # Aliases can make a few lines stand for millions of nodes.
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError(f"it expands to more than {_MAX_NODES:,} values")
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _plain(value, budget) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget) for item in node.value]
    return node.value


def parse_yaml(text: str, path: PathLike) -> Any:
    """Return nested dicts, lists and strings. Every scalar stays text, so a class named `no` or `007` survives."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return None if root is None else _plain(root, [_MAX_NODES])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise YolotinyError(f"{path} is not usable YAML: {gist(error)}. Correct it.") from error
