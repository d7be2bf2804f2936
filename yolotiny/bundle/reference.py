"""Seeded inputs, and what the NumPy forward pass makes of them."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yolotiny.arrays import npz_bytes
from yolotiny.bundle.bundle import RESTORE, Bundle
from yolotiny.bundle.names import REFERENCE
from yolotiny.errors import DamagedBundleError, gist
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.images.drawn import seeded_images
from yolotiny.network.blocks import Block, Weights
from yolotiny.network.network import Network
from yolotiny.network.numpy_ops import forward
from yolotiny.spec.spec import Model

_TOLERANCE = 1e-3
# Above this magnitude float32 rounding alone nears the tolerance, which then grows in proportion.
_USUAL_PEAK = 50


@dataclass(frozen=True)
class Case:
    """An input, and the heads that it must give."""

    image: np.ndarray
    heads: list[np.ndarray]

    @property
    def size(self) -> tuple[int, int]:
        """The input's width and height."""
        return self.image.shape[3], self.image.shape[2]

    def __str__(self) -> str:
        width, height = self.size
        return f"{width}x{height} batch {len(self.image)}"

    def tiled(self, count: int) -> "Case":
        return Case(self.image.repeat(count, 0), [head.repeat(count, 0) for head in self.heads])

    def first(self) -> "Case":
        return Case(self.image[:1], [head[:1] for head in self.heads])

    def relative_error(self, heads: Sequence[np.ndarray]) -> float:
        """Return the root mean square error over that of the reference: the measure for lower precisions."""
        error = sum(float(np.square(got - want).sum()) for got, want in zip(heads, self.heads, strict=True))
        return float(np.sqrt(error / max(sum(float(np.square(head).sum()) for head in self.heads), 1e-30)))


@dataclass(frozen=True)
class Reference:
    """What a model must compute."""

    # One image at the bundle's size, and three at another.
    main: Case
    second: Case
    # A sample of each convolution's output for `second`, to find where a wrong model first goes astray.
    layers: dict[str, np.ndarray]


def difference(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return the largest difference, and the most that is allowed."""
    allowed = _TOLERANCE * max(1.0, float(np.abs(expected).max()) / _USUAL_PEAK)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf"), allowed
    return float(np.abs(found - expected).max()), allowed


def sample(output: np.ndarray) -> np.ndarray:
    """Reduce a layer's output to each channel's mean and two corners, which is enough to see it go wrong."""
    return np.stack([output[0].mean((1, 2)), output[0, :, 0, 0], output[0, :, -1, -1]])


def sampled_forward(
    network: Network, weights: Weights, image: np.ndarray
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Run the network, and return its heads and a sample of each block's output."""
    layers = {}

    def observe(block: Block, output: np.ndarray) -> None:
        layers[block.name] = sample(output)

    return forward(network, weights, image, observe=observe), layers


def seeded_case(model: Model, size: tuple[int, int]) -> Case:
    """Run one seeded image of this size through the NumPy forward pass."""
    image = model.spec.preprocessing.to_input(seeded_images(1, *size))
    return Case(image, forward(model.network, model.weights, image))


def make_reference(model: Model) -> Reference:
    """Compute the reference for a model."""
    step = model.network.size_step
    other_size = (5 * step, 3 * step)
    if other_size == model.spec.size:
        other_size = (3 * step, 4 * step)
    second = model.spec.preprocessing.to_input(seeded_images(3, *other_size))
    heads, layers = sampled_forward(model.network, model.weights, second)
    return Reference(seeded_case(model, model.spec.size), Case(second, heads), layers)


def write_reference(reference: Reference, path: Path) -> None:
    arrays = {f"layer_{name}": values for name, values in reference.layers.items()}
    for prefix, case in (("", reference.main), ("second_", reference.second)):
        arrays |= {f"{prefix}image": case.image, **{f"{prefix}head{i}": head for i, head in enumerate(case.heads)}}
    path.write_bytes(npz_bytes(arrays))


def read_reference(path: Path, network: Network) -> Reference:
    try:
        with np.load(path, allow_pickle=False) as stored:
            main, second = (
                Case(stored[f"{prefix}image"], [stored[prefix + name] for name in network.head_names])
                for prefix in ("", "second_")
            )
            return Reference(main, second, {block.name: stored[f"layer_{block.name}"] for block in network.live_blocks})
    except (*MALFORMED, OSError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedBundleError(f"{path} is damaged: {gist(error)}. {RESTORE}") from error


def reference_of(bundle: Bundle) -> Reference:
    """Return a bundle's stored reference. A lone ONNX file has none, so it is computed from the parameters."""
    if bundle.lone:
        return make_reference(bundle.read_model())
    return read_reference(bundle.checked(REFERENCE), bundle.spec.network)
