"""Seeded inputs, and what the NumPy forward pass makes of them. Without a network, ONNX Runtime stands in for that."""

import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from yolotiny.arrays import npz_bytes
from yolotiny.bundle.bundle import RESTORE, Bundle
from yolotiny.bundle.names import REFERENCE
from yolotiny.errors import DamagedBundleError, gist
from yolotiny.files.disk import packaged
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.images.drawn import seeded_images
from yolotiny.images.loading import load_image
from yolotiny.network.blocks import Block, Weights
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.network.network import Network
from yolotiny.network.numpy_ops import forward
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.spec.agreement import allowed_with_noise, difference, is_too_many, unlike_best
from yolotiny.spec.layout import Named
from yolotiny.spec.spec import INPUT_NAME, Spec
from yolotiny.spec.tables import TableLayout

_DECODED = ("boxes", "scores")


@dataclass(frozen=True)
class Case:
    """An input, and the heads that it must give. For a model without a network, those are its boxes and scores."""

    image: np.ndarray
    heads: list[np.ndarray]
    # Measures how far float32's rounding alone moves the heads. It is asked only once a head is off.
    noise: Callable[[], float] = float

    @property
    def size(self) -> tuple[int, int]:
        """The input's width and height."""
        return self.image.shape[3], self.image.shape[2]

    def __str__(self) -> str:
        width, height = self.size
        return f"{width}x{height} batch {len(self.image)}"

    def tiled(self, count: int) -> "Case":
        return Case(self.image.repeat(count, 0), [head.repeat(count, 0) for head in self.heads], self.noise)

    def first(self) -> "Case":
        return Case(self.image[:1], [head[:1] for head in self.heads], self.noise)

    def named(self, spec: Spec) -> Named:
        """Return its outputs by name."""
        return spec.heads.named(self.heads) if spec.heads else dict(zip(_DECODED, self.heads, strict=True))

    def fault(self, outputs: Named, spec: Spec) -> str | None:
        """Say how some outputs for this input differ from those that it must give, beyond rounding."""
        if spec.heads is None:
            wrong, count = unlike_best(spec.layout, self.named(spec), outputs, self.size)
            return (
                f"{wrong} of its best boxes and the reference's {count} differ" if is_too_many(wrong, count) else None
            )
        for number, pair in enumerate(zip(spec.heads.raw(outputs), self.heads, strict=True)):
            gap, allowed = difference(*pair)
            if gap > allowed:
                allowed = allowed_with_noise(allowed, self.noise())
            # A gap that is NaN fails too.
            if not gap <= allowed:
                return f"head{number} is {gap:.3g} off the NumPy reference at {self}; {allowed:.3g} is allowed"
        return None

    def relative_error(self, heads: Sequence[np.ndarray]) -> float:
        """Return the root mean square error over that of the reference: the measure for lower precisions."""
        error = sum(float(np.square(got - want).sum()) for got, want in zip(heads, self.heads, strict=True))
        return float(np.sqrt(error / max(sum(float(np.square(head).sum()) for head in self.heads), 1e-30)))


@dataclass(frozen=True)
class Reference:
    """What a model must compute."""

    # One image at the bundle's size, and three at another. Without a network, the second is the first again, with
    # the graph's own threshold lowered.
    main: Case
    second: Case
    # A sample of each convolution's output for `second`, to find where a wrong model first goes astray.
    layers: dict[str, np.ndarray]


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


def case_of(model: AnyModel, image: np.ndarray) -> Case:
    """Run normalised input through the NumPy forward pass, or through the graph of a model without a network."""
    if isinstance(model, Model):
        return with_noise(lambda: model, image, forward(model.network, model.weights, image))
    return Case(image, open_onnx(model.graph, usable_cores(), as_written=True).run(_DECODED, {INPUT_NAME: image}))


def with_noise(model: Callable[[], AnyModel], image: np.ndarray, heads: list[np.ndarray]) -> Case:
    """Return a case that can measure its model's noise. That is how far float32 is from float64."""

    def noise() -> float:
        loaded = model()
        runs = (case_of(loaded, one).heads for one in (image, image.astype(np.float64)))
        return max(difference(*pair)[0] for pair in zip(*runs, strict=True))

    return Case(image, heads, cache(noise))


def seeded_case(model: AnyModel) -> Case:
    """Run one seeded image of the model's size."""
    return case_of(model, model.spec.preprocessing.to_input(seeded_images(1, *model.spec.size)))


def with_lowered_threshold(model: GraphModel) -> GraphModel:
    """Return a model whose graph shows its best boxes, however low they score."""
    from yolotiny.formats.onnx.thresholds import revealing_graph

    spec = replace(model.spec, layout=replace(cast(TableLayout, model.spec.layout), built_in_score=0))
    return replace(model, spec=spec, graph=revealing_graph(model.graph))


def make_reference(model: AnyModel) -> Reference:
    """Compute the reference for a model."""
    if isinstance(model, GraphModel):
        # On a plain pattern its rows would nearly tie, and rounding would decide which a top-k keeps.
        steps = model.spec.preprocessing
        image = steps.to_input(steps.fit(load_image(packaged("demo/00.jpg")))[0][None])
        return Reference(case_of(model, image), case_of(with_lowered_threshold(model), image), {})
    step = model.network.size_step
    other_size = (5 * step, 3 * step)
    if other_size == model.spec.size:
        other_size = (3 * step, 4 * step)
    second = model.spec.preprocessing.to_input(seeded_images(3, *other_size))
    heads, layers = sampled_forward(model.network, model.weights, second)
    return Reference(seeded_case(model), with_noise(lambda: model, second, heads), layers)


def write_reference(reference: Reference, path: Path) -> None:
    arrays = {f"layer_{name}": values for name, values in reference.layers.items()}
    for prefix, case in (("", reference.main), ("second_", reference.second)):
        arrays |= {f"{prefix}image": case.image, **{f"{prefix}head{i}": head for i, head in enumerate(case.heads)}}
    path.write_bytes(npz_bytes(arrays))


def read_reference(path: Path, network: Network | None, model: Callable[[], AnyModel]) -> Reference:
    count = len(network.heads) if network else len(_DECODED)
    blocks = network.live_blocks if network else ()
    try:
        with np.load(path, allow_pickle=False) as stored:
            main, second = (
                with_noise(model, stored[f"{prefix}image"], [stored[f"{prefix}head{one}"] for one in range(count)])
                for prefix in ("", "second_")
            )
            return Reference(main, second, {block.name: stored[f"layer_{block.name}"] for block in blocks})
    except (*MALFORMED, OSError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedBundleError(f"{path} is damaged: {gist(error)}. {RESTORE}") from error


def reference_of(bundle: Bundle) -> Reference:
    """Return a bundle's stored reference. A lone ONNX file has none, so it is computed from the parameters."""
    if bundle.lone:
        return make_reference(bundle.read_any_model())
    return read_reference(bundle.checked(REFERENCE), bundle.manifest.network, bundle.read_any_model)
