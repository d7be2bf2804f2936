"""Work out how a model file is to be fed, and which of its outputs is which head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from yolotiny.backends.backend import Heads
from yolotiny.backends.model_files import ModelFile, Named
from yolotiny.bundle.reference import Case
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError, some
from yolotiny.exporting.targets.description import Port
from yolotiny.exporting.targets.target import Layout
from yolotiny.measuring import scoring
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.model.heads.head import PlacedHead
from yolotiny.model.preprocessing import NORMALIZATIONS, Channels, Preprocessing
from yolotiny.model.settings import Model, Settings
from yolotiny.predicting.pipeline import detect_with
from yolotiny.support.arrays import Shape

# From an output without its batch axis, to [C, H, W].
_Arrange = Callable[[np.ndarray], np.ndarray]


def _input_geometry(port: Port, settings: Settings) -> tuple[Layout, int, tuple[int, int]]:
    """Return a file's layout, batch and size. Whatever it leaves free is taken from the bundle."""
    planes = settings.network.planes
    if not port.shape:
        return Layout.NCHW, 1, settings.size
    if len(port.shape) != 4 or (planes not in port.shape[1::2] and port.shape[1] != -1):
        raise CheckFailedError(f"its input has the shape {list(port.shape)}, which is no picture of {planes} channels.")
    layout = Layout.NHWC if port.shape[3] == planes else Layout.NCHW
    height, width = port.shape[1:3] if layout is Layout.NHWC else port.shape[2:]
    size = (width if width > 0 else settings.size[0], height if height > 0 else settings.size[1])
    return layout, max(port.shape[0], 1), size


def _arrangements(shape: Shape, per_cell: int) -> Iterator[tuple[Shape, _Arrange]]:
    """Yield each shape in which converters put out a head [C, H, W], with the way back."""
    channels, rows, columns = shape
    yield shape, lambda x: x
    yield (rows, columns, channels), lambda x: x.transpose(2, 0, 1)
    yield (per_cell, rows, columns, channels // per_cell), lambda x: x.transpose(0, 3, 1, 2).reshape(shape)
    yield (rows, columns, per_cell, channels // per_cell), lambda x: x.transpose(2, 3, 0, 1).reshape(shape)


def _no_such_head(outputs: Named, head: PlacedHead, shape: Shape) -> CheckFailedError:
    for output in outputs.values():
        if output.ndim == 4 and shape[1:] in (output.shape[2:], output.shape[1:3]):
            channels = output.shape[1] if output.shape[2:] == shape[1:] else output.shape[3]
            classes = head.layer.classes + (channels - head.layer.width) / head.layer.rows_per_cell
            if classes < 1:
                continue
            return CheckFailedError(
                f"it has another class count: its head of stride {head.stride} has {channels} channels, which means "
                f"{classes:g} classes, where the bundle has {head.layer.classes}."
            )
    listed = some(f"{name} {list(output.shape)}" for name, output in outputs.items())
    return CheckFailedError(
        f"none of its outputs ({listed}) is a raw head of shape {list(shape)}. It is another network, or it decodes "
        "in the graph: convert it again with the raw heads as its outputs."
    )


@dataclass
class FedModel:
    """A model file, fed as `steps` say."""

    file: ModelFile
    # At the file's own size.
    model: Model
    layout: Layout
    batch: int
    steps: Preprocessing
    # For each head, the output that holds it. They are found at the first run.
    picks: Sequence[tuple[str, _Arrange]] = ()

    @classmethod
    def of(cls, file: ModelFile, model: Model, batch: int | None = None) -> "FedModel":
        layout, own_batch, size = _input_geometry(file.input, model.settings)
        sized = model.at_size(size)
        return cls(file, sized, layout, batch or own_batch, sized.settings.preprocessing)

    def tensor(self, canvas: np.ndarray) -> np.ndarray:
        """Turn one BGR canvas into the file's input."""
        return self._encoded(self.steps.to_input(canvas[None]))

    def _encoded(self, image: np.ndarray) -> np.ndarray:
        values = image.repeat(self.batch, 0)
        return self.file.input.encoded(values.transpose(0, 2, 3, 1) if self.layout is Layout.NHWC else values)

    def _pick(self, outputs: Named, head: PlacedHead, expected: np.ndarray) -> tuple[str, _Arrange]:
        """Of the outputs that have a fitting shape, take the nearest."""
        options = [
            (name, arrange)
            for name, output in outputs.items()
            for shape, arrange in _arrangements(expected.shape, head.layer.rows_per_cell)
            if output.shape[1:] == shape
        ]
        if not options:
            raise _no_such_head(outputs, head, expected.shape)
        return min(options, key=lambda option: np.abs(option[1](outputs[option[0]][-1]) - expected).mean())

    def heads(self, canvas: np.ndarray, expected: Case | None = None) -> Heads:
        """Return the raw heads for one canvas. With the `expected` ones, first find out which output is which."""
        outputs = self.file.run(self.tensor(canvas))
        if expected:
            pairs = zip(self.model.network.heads, expected.heads, strict=True)
            self.picks = [self._pick(outputs, head, wanted[0]) for head, wanted in pairs]
        return self._picked(outputs)

    def _picked(self, outputs: Named) -> Heads:
        return [arrange(outputs[name][-1])[None].astype(np.float32) for name, arrange in self.picks]

    def _run(self, image: np.ndarray) -> Heads:
        return self._picked(self.file.run(self._encoded(image)))

    def ap50(self, samples: Sequence[Sample]) -> float:
        """Measure AP50 through the file."""
        settings = for_scoring(self.model.settings)
        fed = replace(settings, preprocessing=self.steps)
        found = [detect_with(self._run, sample.path, fed) for sample in samples]
        return scoring.score(samples, found, len(settings.labels)).ap50

    def __str__(self) -> str:
        port = self.file.input
        scale = (
            "pixel values" if self.steps.normalize.name == "none" else f"the {self.steps.normalize.name} normalisation"
        )
        outputs = ", ".join(name for name, _ in self.picks)
        size = f"{self.steps.width}x{self.steps.height}"
        takes = f"{port.dtype} {self.layout} at {size}, in {self.steps.channels} with {scale}"
        return f"it takes {takes}; its heads are {outputs}"


def other_feedings(fed: FedModel) -> Iterator[FedModel]:
    """Yield the file as it would be fed under each other normalisation and channel order."""
    own = fed.model.settings.preprocessing
    for normalize, order in product(dict.fromkeys([own.normalize, *NORMALIZATIONS.values()]), Channels):
        if (steps := replace(own, normalize=normalize, channels=order)) != own:
            yield replace(fed, steps=steps)
