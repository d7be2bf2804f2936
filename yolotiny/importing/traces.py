"""What reading any framework's graph comes to, and the last steps there, which every reader shares."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from yolotiny.errors import gist, some
from yolotiny.formats.checkpoint import COPY_AGAIN, Checkpoint, MismatchError, NotLiftedError, Tensor
from yolotiny.importing.nodes import Node, ancestors
from yolotiny.importing.operands import NOT_UNDERSTOOD
from yolotiny.importing.postprocessing import (
    Hints,
    Recognised,
    TracedHead,
    UnknownPostprocessingError,
    assume_heads,
    by_stride,
)
from yolotiny.network.layers import Conv, Route
from yolotiny.spec.layer import WHOLE
from yolotiny.spec.partial_settings import PartialSettings

# Only PaddleDetection's and PaddleX's exports take one of these beside the image.
SIZE_INPUTS = ("im_shape", "im_size", "scale_factor")


@dataclass(frozen=True)
class Trace:
    """A graph, as far as it is a network with heads."""

    path: str
    # Coarsest first.
    heads: tuple[TracedHead, ...]
    # Whether the graph says how boxes are made. If not, the formula and any anchors are only assumed.
    decodes: bool
    # The settings that the graph fixes, such as the input size and the thresholds.
    stated: PartialSettings
    # A size at which the graph is known to run, if it may not run at all others.
    size: tuple[int, int] | None

    @property
    def nodes(self) -> list[Node]:
        """The raw output of each head."""
        return [head.node for head in self.heads]

    def tensors_in(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        """Return the weights of the checkpoint that holds this graph, by the names that the nodes use."""
        return {str(tensor.name): tensor for tensor in checkpoint.tensors}

    def warnings(self) -> Iterator[str]:
        """Yield what else a user of this graph should know."""
        yield from ()


@contextmanager
def worded(path: str) -> Iterator[None]:
    """Turn what goes wrong while a graph is read into a refusal of the file."""
    try:
        yield
    except UnknownPostprocessingError as error:
        cause = f"it ends in a decoding that no kind of head reproduces: {error}"
        advice = "The manual's page on formats lists the kinds. If it has one, export it without its post-processing."
        raise NotLiftedError(path, cause, advice) from error
    except NOT_UNDERSTOOD as error:
        raise MismatchError(
            f"{path} has an operator that cannot be understood ({gist(error)}). {COPY_AGAIN}"
        ) from error


def no_heads(path: str) -> MismatchError:
    return MismatchError(
        f"{path} has no detection heads, so it is a backbone only, or a classifier. Give a detector.", 500
    )


def unread_convolutions(nodes: Iterable[Node]) -> list[Node]:
    """Return those of the nodes that are convolutions on a grid, and that no other convolution among them reads."""
    convolutions = [node for node in nodes if isinstance(node.layer, Conv)]
    read = set(ancestors(source for node in convolutions for source in node.inputs))
    return [node for node in convolutions if node not in read and node.stride != WHOLE]


def _parts(node: Node) -> Sequence[Node]:
    """Return the convolutions that a raw output joins, or else that output itself."""
    joins = isinstance(node.layer, Route) and all(isinstance(part.layer, Conv) for part in node.inputs)
    return node.inputs if joins else [node]


def assume_raw_heads(path: str, outputs: Sequence[Node], name_of: Callable[[Node], str], hints: Hints) -> Recognised:
    """Choose heads for raw outputs: one for all that share a stride, or else one for each."""
    together = by_stride([part for node in outputs for part in _parts(node)])
    apart = [[node] for level in by_stride(outputs) for node in level]
    if found := assume_heads(together, hints) or assume_heads(apart, hints):
        return found
    listed = some(f"{name_of(node)} has {node.width}" for (node,) in apart)
    raise MismatchError(
        f"{path}: the channels of its outputs fit no usual head ({listed}). If they are YOLO heads, "
        "say with --masks how many anchors each has. Otherwise export it with its decoding, so that it ends in boxes.",
        500,
    )
