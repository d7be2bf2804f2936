"""Cut a Darknet file's floats into tensors, which only the network can do."""

import math

import numpy as np

from yolotiny.formats.checkpoint import COPY_AGAIN, MismatchError, Tensor, TensorMapping
from yolotiny.formats.damage import text_mode_problem
from yolotiny.formats.darknet import darknet_file, header_size
from yolotiny.importing.checkpoints.sizing import Fit, fit
from yolotiny.network.blocks import Part, Weights
from yolotiny.network.network import Network

_MOST_CLASSES_TRIED = 256


class _Layout:
    """Where each tensor starts, in floats, as a function of the class count."""

    def __init__(self, template: Network) -> None:
        with_one = self._starts(template.resized({}, 1))
        self.per_class = self._starts(template.resized({}, 2)) - with_one
        self.with_none = with_one - self.per_class
        parts = [(block, part) for block in template.blocks for part in block.names]
        # The place of each variance among the tensors, and its length.
        self.variances = [
            (place, block.conv.filters) for place, (block, part) in enumerate(parts) if part is Part.VARIANCE
        ]

    @staticmethod
    def _starts(network: Network) -> np.ndarray:
        return np.cumsum([0, *map(math.prod, network.shapes(unread=True).values())])

    def classes_for(self, size: int) -> int | None:
        """Return the class count at which the weights take exactly `size` bytes, if there is one."""
        classes, rest = divmod(size - 4 * int(self.with_none[-1]), 4 * int(self.per_class[-1]) or 1)
        return classes if not rest and 0 < classes <= 65536 else None

    def evidence(self, floats: np.ndarray, classes: int) -> int:
        """Score whether the tensors lie where this class count puts them: variances are positive, and weights not."""
        starts = self.with_none + classes * self.per_class
        score = 0
        for place, width in self.variances:
            sample = floats[starts[place] : starts[place] + min(width, 64)]
            often_negative = 8 * np.count_nonzero(sample < -1e-12) > len(sample) + 8
            score += -2 if often_negative else int(sample.any())
        return score


def _cut(network: Network, floats: np.ndarray, header: int) -> TensorMapping:
    mapping = {}
    position = 0
    for name, shape in network.shapes(unread=True).items():
        end = position + math.prod(shape)
        if end > len(floats):
            break
        array = floats[position:end].reshape(shape)
        mapping[name] = Tensor(
            name, array, "float32", array.nbytes, header + 4 * position, ends_file=end == len(floats)
        )
        position = end
    return mapping


def name_by_length(template: Network, data: bytes, path: str) -> Fit:
    """Find the class count that a file's length and values point to, and cut it into tensors."""
    header = header_size(data)
    if len(data) <= header:
        raise MismatchError(f"{path} is truncated: it holds a Darknet header at most, and no weights. {COPY_AGAIN}")
    size = len(data) - header
    floats = np.frombuffer(data, "<f4", size // 4, header)
    layout = _Layout(template)
    exact = layout.classes_for(size)
    # A file that lost exactly one class's worth of bytes has a valid length, so the values have the last word.
    if exact and layout.evidence(floats, exact) >= layout.evidence(floats, template.classes):
        counts = [exact]
    else:
        counts = [template.classes, *range(1, _MOST_CLASSES_TRIED)]
    classes = max(counts, key=lambda count: layout.evidence(floats, count))
    network = template.resized({}, classes)
    evidence = layout.evidence(floats, classes)
    mapping = _cut(network, floats, header)
    shapes = network.shapes(unread=True)
    needed = 4 * sum(map(math.prod, shapes.values()))
    held = sum(tensor.stored_bytes for tensor in mapping.values())
    what = f"{network.name} with {classes} classes"
    if size == needed and (evidence > 0 or not layout.variances):
        return fit(network, mapping)
    if converted := text_mode_problem(data, path):
        raise MismatchError(converted)
    if evidence < 0 or size == needed:
        message = (
            f"{path} has {len(data):,} bytes and does not hold {what} ({needed + header:,} bytes): no variances lie "
            "where that network has them. Give the cfg it was trained with as --arch."
        )
        raise MismatchError(message, 1000)
    if size > needed:
        message = f"{path} has {size - needed:,} trailing bytes after the last layer of {what}. {COPY_AGAIN}"
    else:
        name = list(shapes)[len(mapping)]
        # Darknet's own backbone files end after a whole layer, before the first head.
        ends_with_layer = size == held and list(mapping)[-1] in {block.kernel for block in network.blocks}
        if ends_with_layer and network.head_blocks[0].kernel not in mapping:
            return fit(network, mapping)
        message = f"{path} is truncated inside {name}: {needed - size:,} bytes are missing for {what}. {COPY_AGAIN}"
    raise MismatchError(f"{message} If it is another network, give its cfg with --arch.", 100 - evidence, mapping)


def write_darknet(network: Network, weights: Weights, seen: int = 0) -> bytes:
    """Write the layers up to the first one that `weights` lack, as Darknet's own partial files do."""
    arrays = []
    for block in network.blocks:
        if block.kernel not in weights and block not in network.unread_blocks:
            break
        # The format has no way to leave out a layer, so one that nothing reads is filled in.
        arrays += [weights.get(name, np.ones(shape, "<f4")) for name, shape in block.shapes.items()]
    return darknet_file(arrays, seen)
