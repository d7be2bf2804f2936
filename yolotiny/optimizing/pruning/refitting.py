"""Fit a narrowed network to the original's outputs, layer by layer."""

from dataclasses import replace

import numpy as np

from yolotiny.network.blocks import Block, Part, sample_windows
from yolotiny.network.model import Model
from yolotiny.network.paddle_ops import PaddleTensor
from yolotiny.network.walk import walk
from yolotiny.optimizing.pruning.channels import Kept, Spaces
from yolotiny.spec.layer import grid_of
from yolotiny.training.training_ops import TrainingOperations

_BATCH = 4
_MOST_CELLS = 12_000
# How strongly a kernel is held to its old values, as a share of its inputs' variance. It matters where cells are few.
_RIDGE = 0.01


def _cells(index: int, images: int, rows: int, columns: int) -> tuple[np.ndarray, ...]:
    """Return the image, row and column of the cells on which a layer is fitted. They are the same on each call."""
    rng = np.random.default_rng(index)
    count = images * rows * columns
    chosen = np.sort(rng.choice(count, min(count, _MOST_CELLS), replace=False))
    return np.unravel_index(chosen, (images, rows, columns))


class _Running(TrainingOperations):
    """Runs a model whose weights may be changed on the way."""

    def __init__(self, model: Model) -> None:
        super().__init__({})
        self.model = model
        self.weights = dict(model.weights)

    def plain(self, x: PaddleTensor, block: Block) -> PaddleTensor:
        """Apply a block with its batch norm folded in, which needs less memory."""
        kernel, bias = map(self.paddle.to_tensor, block.folded(self.weights))
        return self.convolve(x, kernel, None, block).add_(bias.reshape([1, -1, 1, 1]))

    def run(self, pixels: np.ndarray) -> None:
        with self.paddle.no_grad():
            walk(self.model.network, self, self.paddle.to_tensor(self.model.spec.preprocessing.to_input(pixels)))


class _Recording(_Running):
    """Keeps each convolution's outputs at the chosen cells."""

    def __init__(self, model: Model, images: int) -> None:
        super().__init__(model)
        self.images = images
        self.first = 0
        self.outputs: dict[int, list[np.ndarray]] = {}

    def conv(self, x: PaddleTensor, block: Block) -> PaddleTensor:
        y = self.plain(x, block)
        if block.conv.groups == 1:
            image, row, column = _cells(block.index, self.images, *y.shape[2:])
            here = (self.first <= image) & (image < self.first + y.shape[0])
            values = y.numpy()[image[here] - self.first, :, row[here], column[here]]
            self.outputs.setdefault(block.index, []).append(values)
        return y


class _Fitting(_Running):
    """Solves for each kernel on the inputs that the layers fitted before it give, so that errors do not add up."""

    def __init__(self, model: Model, targets: dict[int, np.ndarray]) -> None:
        super().__init__(model)
        self.targets = targets

    def conv(self, x: PaddleTensor, block: Block) -> PaddleTensor:
        if block.index in self.targets:
            images, _, height, width = x.shape
            cells = _cells(block.index, images, *grid_of(block.conv.stride, (width, height)))
            self._fit(sample_windows(x.numpy(), block, *cells), block)
        return self.plain(x, block)

    def _fit(self, patches: np.ndarray, block: Block) -> None:
        kernel, bias = block.folded(self.weights)
        errors = self.targets[block.index] - patches @ kernel.reshape(len(kernel), -1).T - bias
        shift = block.names.get(Part.OFFSET) or block.names.get(Part.BIAS)
        centre = patches.mean(0) if shift else np.zeros(patches.shape[1], np.float32)
        patches -= centre
        gram = (patches.T @ patches).astype(np.float64)
        gram[np.diag_indices_from(gram)] += _RIDGE * np.diag(gram).mean() + 1e-12
        change = np.linalg.solve(gram, patches.T @ errors).T.astype(np.float32)
        gain = block.gain(self.weights)
        # A filter whose batch norm has switched it off stays as it is.
        change[np.abs(gain) < 1e-12] = 0
        unfolded = change / np.where(gain == 0, 1, gain)[:, None]
        self.weights[block.kernel] = self.weights[block.kernel] + unfolded.reshape(kernel.shape)
        if shift:
            self.weights[shift] = self.weights[shift] + errors.mean(0) - change @ centre


class Refitter:
    """Holds the original's outputs on some images, and fits any narrowing of it to them."""

    def __init__(self, model: Model, spaces: Spaces, pixels: np.ndarray) -> None:
        self._model = model
        self._spaces = spaces
        self._pixels = pixels
        recording = _Recording(model, len(pixels))
        for start in range(0, len(pixels), _BATCH):
            recording.first = start
            recording.run(pixels[start : start + _BATCH])
        self._outputs = {index: np.concatenate(parts) for index, parts in recording.outputs.items()}

    def _pruned(self, kept: Kept) -> Model:
        weights: dict[str, np.ndarray] = {}
        for block in self._model.network.live_blocks:
            filters = self._spaces.staying(block.index, kept)
            weights |= {name: self._model.weights[name][filters] for name in block.names.values()}
            if block.conv.groups == 1:
                inputs = self._spaces.staying(block.conv.sources[0], kept)
                weights[block.kernel] = np.ascontiguousarray(weights[block.kernel][:, inputs])
        return replace(self._model, weights=weights).with_network(self._spaces.narrowed(kept))

    def narrowed(self, kept: Kept) -> Model:
        """Return the model with only these channels, refitted by least squares."""
        pruned = self._pruned(kept)
        targets = {index: values[:, self._spaces.staying(index, kept)] for index, values in self._outputs.items()}
        fitting = _Fitting(pruned, targets)
        fitting.run(self._pixels)
        return replace(pruned, weights=fitting.weights)
