"""Order each space's channels by what the next layers need, and estimate what leaving out the last ones costs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from yolotiny.network.blocks import Block
from yolotiny.network.model import Model
from yolotiny.network.paddle_ops import PaddleTensor
from yolotiny.network.walk import walk
from yolotiny.optimizing.pruning.channels import Spaces
from yolotiny.training.stepping import parts_of
from yolotiny.training.training_ops import TrainingOperations

_MOST_CELLS_IN_A_BATCH = 4096


@dataclass(frozen=True)
class ChannelRanking:
    """A space's channels, the most needed first."""

    order: np.ndarray
    # By the number of channels that stay: the estimated rise in the distillation loss, after refitting.
    losses: np.ndarray


@dataclass(frozen=True)
class Need:
    """What one convolution needs of a space. An error `e` in the channels costs `e @ metric @ e`."""

    covariance: np.ndarray
    metric: np.ndarray


class _Watching(TrainingOperations):
    """Records the moments of each convolution's input, and how sensitive the heads are to its output."""

    def __init__(self, model: Model) -> None:
        super().__init__({})
        self.tensors = {name: self.paddle.to_tensor(values) for name, values in model.weights.items()}
        self.rng = np.random.default_rng(0)
        # Sums of products of the input's channels, with a channel of ones at the end.
        self.products: dict[int, np.ndarray] = {}
        self.sensitivity: dict[int, np.ndarray] = {}

    def conv(self, x: PaddleTensor, block: Block) -> PaddleTensor:
        y = super().conv(x, block)
        if block.conv.groups == 1:
            cells = x.numpy().transpose(1, 0, 2, 3).reshape(block.inputs, -1)
            cells = cells[:, self.rng.permutation(cells.shape[1])[:_MOST_CELLS_IN_A_BATCH]]
            cells = np.vstack([cells, np.ones(cells.shape[1])])
            self.products[block.index] = self.products.get(block.index, 0) + cells @ cells.T
            y.register_hook(lambda gradient: self._note(block.index, gradient.numpy()))
        return y

    def _note(self, index: int, gradient: np.ndarray) -> None:
        self.sensitivity[index] = self.sensitivity.get(index, 0) + np.einsum("nchw,nchw->c", gradient, gradient)

    def covariance(self, index: int) -> np.ndarray:
        moments = self.products[index] / self.products[index][-1, -1]
        return moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])


def _watch(model: Model, pixels: np.ndarray) -> _Watching:
    """Run the images, and send back noise shaped by the loss's curvature: its squares estimate the sensitivity."""
    ops = _Watching(model)
    for part in parts_of(len(pixels), model.spec.size):
        inputs = model.spec.preprocessing.to_input(pixels[part])
        outputs = walk(model.network, ops, ops.paddle.to_tensor(inputs, stop_gradient=False))
        terms = []
        for head, output in zip(model.network.heads, outputs, strict=True):
            noise = np.sqrt(head.layer.curvature(output.numpy())) * ops.rng.standard_normal(output.shape, np.float32)
            terms.append((output * ops.paddle.to_tensor(noise)).sum())
        ops.paddle.add_n(terms).backward()
    return ops


def rank(needs: list[Need]) -> ChannelRanking:
    """Take channels one by one: each time the one that explains most of what those before it leave unexplained."""
    width = len(needs[0].covariance)
    residuals = [need.covariance.copy() for need in needs]
    weighted = [need.metric @ need.covariance for need in needs]
    floors = [1e-9 * np.diag(need.covariance).mean() + 1e-30 for need in needs]
    order: list[int] = []
    gains = []
    for _ in range(width):
        variances = [np.diag(residual).clip(0) + floor for residual, floor in zip(residuals, floors, strict=True)]
        gain = np.zeros(width)
        for residual, product, variance in zip(residuals, weighted, variances, strict=True):
            gain += np.einsum("ij,ij->j", residual, product) / variance
        gain[order] = -np.inf
        best = int(gain.argmax())
        order.append(best)
        gains.append(max(gain[best], 0))
        for residual, product, variance in zip(residuals, weighted, variances, strict=True):
            explained = residual[best] / variance[best]
            product -= np.outer(product[:, best], explained)
            residual -= np.outer(residual[:, best], explained)
    return ChannelRanking(np.array(order), np.append(np.cumsum(gains[::-1])[::-1], 0))


def rank_channels(model: Model, spaces: Spaces, pixels: np.ndarray) -> Mapping[int, ChannelRanking]:
    """Rank every space that may be narrowed, on images that are fitted to the input already."""
    watched = _watch(model, pixels)
    needs = defaultdict(list)
    for block in model.network.live_blocks:
        if block.conv.groups > 1:
            continue
        covariance = watched.covariance(block.index)
        kernel = block.folded(model.weights)[0] * np.sqrt(watched.sensitivity[block.index])[:, None, None, None]
        taps = kernel.transpose(1, 0, 2, 3).reshape(block.inputs, -1)
        for space, channels in spaces.places[block.conv.sources[0]]:
            metric = (taps[channels] @ taps[channels].T).astype(np.float64)
            needs[space].append(Need(covariance[np.ix_(channels, channels)], metric))
    return {space: rank(needs[space]) for space in spaces.free}
