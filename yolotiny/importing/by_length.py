"""Darknet weights: a short header, then floats that only the network can divide."""

import math
import struct
from collections.abc import Mapping

import numpy as np

from yolotiny.formats.checkpoint import COPY_AGAIN, MisfitError, Reading, Tensor
from yolotiny.formats.damage import text_mode_problem
from yolotiny.importing.fitting import Fit, fit
from yolotiny.model.network import Network

_MOST_CLASSES_TRIED = 256


def header_size(data: bytes) -> int:
    major, minor = struct.unpack_from("<ii", data)
    # A 32-bit build writes version 0.2 with a 4-byte image count. Then a weight stands where the high half would be 0.
    return 20 if major * 10 + minor >= 2 and int.from_bytes(data[16:20], "little") < 1 << 16 else 16


class _Layout:
    """Where each tensor starts, in floats, as a function of the class count."""

    def __init__(self, template: Network) -> None:
        shapes = [template.resized({}, classes).shapes(unread=True) for classes in (1, 2)]
        one, two = (np.cumsum([0, *map(math.prod, each.values())]) for each in shapes)
        self.at_zero = 2 * one - two
        self.per_class = two - one
        self.variances = [
            (place, shape[0]) for place, (name, shape) in enumerate(shapes[0].items()) if name[-3:] == "w_2"
        ]

    def classes_for(self, size: int) -> int | None:
        classes, rest = divmod(size - 4 * int(self.at_zero[-1]), 4 * int(self.per_class[-1]) or 1)
        return classes if not rest and 0 < classes <= 65536 else None

    def evidence(self, floats: np.ndarray, classes: int) -> int:
        """Variances are positive and weights are not, so they show whether the tensors lie where expected."""
        starts = self.at_zero + classes * self.per_class
        samples = (floats[starts[place] : starts[place] + min(width, 64)] for place, width in self.variances)
        return sum(-2 if 8 * np.count_nonzero(part < 0) > len(part) + 8 else int(part.any()) for part in samples)


def _cut(network: Network, floats: np.ndarray, header: int) -> Reading:
    reading = {}
    position = 0
    for name, shape in network.shapes(unread=True).items():
        end = position + math.prod(shape)
        if end > len(floats):
            break
        array = floats[position:end].reshape(shape)
        reading[name] = Tensor(
            name, array, "float32", array.nbytes, header + 4 * position, ends_file=end == len(floats)
        )
        position = end
    return reading


def name_by_length(template: Network, data: bytes, path: str) -> Fit:
    header = header_size(data)
    if len(data) <= header:
        raise MisfitError(f"{path} is truncated: it holds a Darknet header at most, and no weights. {COPY_AGAIN}")
    size = len(data) - header
    floats = np.frombuffer(data, "<f4", size // 4, header)
    layout = _Layout(template)
    exact = layout.classes_for(size)
    # A file that lost exactly one class's worth of bytes has a valid length, so the values have the last word.
    if exact and layout.evidence(floats, exact) >= layout.evidence(floats, template.classes):
        candidates = [exact]
    else:
        candidates = [template.classes, *range(1, _MOST_CLASSES_TRIED)]
    classes = max(candidates, key=lambda count: layout.evidence(floats, count))
    network = template.resized({}, classes)
    evidence = layout.evidence(floats, classes)
    reading = _cut(network, floats, header)
    shapes = network.shapes(unread=True)
    needed, held = (4 * sum(math.prod(shapes[name]) for name in names) for names in (shapes, reading))
    what = f"{network.name} with {classes} classes"
    if size == needed and (evidence > 0 or not layout.variances):
        return fit(network, reading)
    if converted := text_mode_problem(data, path):
        raise MisfitError(converted)
    if evidence < 0 or size == needed:
        message = (
            f"{path} has {len(data):,} bytes and does not hold {what} ({needed + header:,} bytes): no variances lie "
            "where that network has them. Give the cfg it was trained with as --arch."
        )
        raise MisfitError(message, 1000)
    if size > needed:
        message = f"{path} has {size - needed:,} trailing bytes after the last layer of {what}. {COPY_AGAIN}"
    else:
        name = list(shapes)[len(reading)]
        if size == held and list(reading)[-1].startswith("conv") and network.head_blocks[0].kernel not in reading:
            return fit(network, reading)
        message = f"{path} is truncated inside {name}: {needed - size:,} bytes are missing for {what}. {COPY_AGAIN}"
    raise MisfitError(f"{message} If it is another network, give its cfg with --arch.", 100 - evidence, reading)


def write_darknet(network: Network, arrays: Mapping[str, np.ndarray]) -> bytes:
    """Write the layers up to the first one that `arrays` lacks, as Darknet's own partial files do."""
    parts = [struct.pack("<iiiq", 0, 2, 0, 0)]
    for block in network.blocks:
        if block.kernel not in arrays and block not in network.unread_blocks:
            break
        # The format has no way to leave out a layer, so one that nothing reads is filled in.
        parts += [arrays.get(name, np.ones(shape, "<f4")).tobytes() for name, shape in block.shapes.items()]
    return b"".join(parts)
