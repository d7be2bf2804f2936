"""Find the image among an ONNX graph's inputs, and say what to feed the others."""

from dataclasses import dataclass

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import MismatchError
from yolotiny.formats.onnx.graphs import DeclaredPort, OnnxGraph
from yolotiny.importing.traces import SIZE_INPUTS
from yolotiny.spec.spec import MAX_SIDE

MAX_BATCH = 64
_PLANES = (1, 3)
_IMAGE_DTYPES = ("float32", "float16", "uint8")
# PaddleDetection's exports, and others after them, are told the image's size or how it was scaled.
_SCALE_INPUT = "scale_factor"
# Hugging Face's DETRs are told which pixels are not padding.
_MASK_INPUT = "pixel_mask"


def _fixed(side: int | str) -> int | None:
    return side if isinstance(side, int) else None


def _dtype(port: DeclaredPort) -> str:
    """Return the type that an input takes once float16 has been widened."""
    return "float32" if port.dtype == "float16" else port.dtype


@dataclass(frozen=True)
class Inputs:
    """A graph's image input, and any others: a pair of numbers about the image, or a mask of its real pixels."""

    image: DeclaredPort
    others: tuple[DeclaredPort, ...]
    # How many copies of an image are fed.
    batch: int
    # Whether a pair that may be a width and a height, in either order, is fed ones. Boxes then come out as shares.
    hides_size: bool = False

    @property
    def channels_last(self) -> bool:
        return self.image.shape[1] not in _PLANES and self.image.shape[3] in _PLANES

    @property
    def _sides(self) -> tuple[int | str, ...]:
        """The image's channels, height and width."""
        _, *sides = self.image.shape
        return (sides[2], *sides[:2]) if self.channels_last else tuple(sides)

    @property
    def planes(self) -> int:
        return _fixed(self._sides[0]) or 3

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The width and the height, if the graph declares both."""
        _, height, width = map(_fixed, self._sides)
        return (width, height) if width and height else None

    def size_near(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return `size`, with each side that the graph fixes in its place."""
        _, height, width = map(_fixed, self._sides)
        return width or size[0], height or size[1]

    def other_values(self, size: tuple[int, int]) -> dict[str, np.ndarray]:
        """Say of an image of this width and height that it is a source of its own size, with no padding."""
        values = {}
        for port in self.others:
            if port.name == _MASK_INPUT:
                value = np.ones([_fixed(side) or own for side, own in zip(port.shape[1:], size[::-1], strict=True)])
            else:
                is_one = port.name == _SCALE_INPUT or (self.hides_size and port.name not in SIZE_INPUTS)
                value = np.array((1, 1) if is_one else size[::-1])
            values[port.name] = np.stack([value] * self.batch).astype(_dtype(port))
        return values

    def feeds(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Feed one image of shape [C, H, W]."""
        laid_out = image.transpose(1, 2, 0) if self.channels_last else image
        copies = np.stack([laid_out] * self.batch).astype(_dtype(self.image))
        return {self.image.name: copies, **self.other_values((image.shape[2], image.shape[1]))}


def _could_be_image(port: DeclaredPort) -> bool:
    if len(port.shape) != 4 or port.dtype not in _IMAGE_DTYPES:
        return False
    return port.shape[1] in _PLANES or port.shape[3] in _PLANES or isinstance(port.shape[1], str)


def _padded_batch(graph: OnnxGraph) -> int:
    """Return the batch to feed where any is taken. Ultralytics' NMS pads a smaller one up to that of the export."""
    stated = graph.summary.metadata.get("batch", "")
    pads = "NonMaxSuppression" in graph.summary.operators and stated in map(str, range(1, MAX_BATCH + 1))
    return int(stated) if pads else 1


def find_inputs(graph: OnnxGraph) -> Inputs:
    """Sort a graph's inputs, or raise MismatchError."""
    ports = graph.summary.inputs
    images = list(filter(_could_be_image, ports))
    if len(images) != 1:
        raise MismatchError(
            f"{graph.path} takes {some(ports) or 'no input'}, and not one image of shape [N, 3 or 1, H, W]. "
            "Give a detector that takes one.",
            500,
        )
    others = [port for port in ports if port.shape[1:] == (2,) or (port.name, len(port.shape)) == (_MASK_INPUT, 3)]
    if unknown := [port for port in ports if port not in (*images, *others)]:
        raise MismatchError(f"{graph.path} takes {some(unknown)}, whose meaning is not known. Export it without.", 400)
    inputs = Inputs(images[0], tuple(others), _fixed(images[0].shape[0]) or _padded_batch(graph))
    if inputs.batch > MAX_BATCH or max(inputs.size_near((1, 1))) > MAX_SIDE:
        raise MismatchError(
            f"{graph.path} takes {inputs.image}; the limits are a batch of {MAX_BATCH} and {MAX_SIDE:,} pixels a side. "
            "Export it for a smaller input.",
            400,
        )
    return inputs
