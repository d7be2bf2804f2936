"""The checks that a team asks for: a bundle's source, and its budgets."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import Manifest, TensorEntry
from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import CheckFailedError, some
from yolotiny.exporting.model_formats import ONNX, formats_of
from yolotiny.files.disk import PathLike
from yolotiny.files.labels import spell_labels
from yolotiny.importing.architectures import Architecture
from yolotiny.importing.binding import bind
from yolotiny.importing.scanning import scan
from yolotiny.importing.traces import Trace
from yolotiny.measuring.timing import sample_images, stage_times
from yolotiny.network.model import Blueprint
from yolotiny.network.network import Network
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.spec.partial_settings import spell_anchors
from yolotiny.spec.spec import Origin, Spec
from yolotiny.verifying.checks import Measurement, require_that

_LATENCY_RUNS = 30


def differing_settings(ours: Manifest, theirs: Manifest) -> list[str]:
    """Name each setting that differs, with both values."""

    def spelled(spec: Spec) -> dict[str, str]:
        labels = spell_labels(spec.labels)
        return {"labels": labels, **spec.spelled(every=True), "max_boxes": str(spec.max_boxes)}

    new = spelled(ours.spec)
    old = spelled(theirs.spec)
    names = [name for name in {**new, **old} if new.get(name) != old.get(name)]
    found = [f"{name} {new.get(name, 'unset')[:80]} against {old.get(name, 'unset')[:80]}" for name in names]
    layers = [one.network and one.network.layers for one in (ours, theirs)]
    if layers[0] != layers[1] and not {"anchors", "masks"} & set(names):
        found.append("the network")
    return found


def _other_decoding(spec: Spec, network: Network, trace: Trace) -> list[str]:
    """Name what a graph decodes by and a bundle does not, unless the user chose that."""
    pairs = [(ours.layer, theirs.layer) for ours, theirs in zip(network.heads, trace.heads, strict=True)]
    differs = {
        "formula": any(ours.formula != theirs.formula for ours, theirs in pairs),
        "anchors": any(spell_anchors(ours.priors) != spell_anchors(theirs.priors) for ours, theirs in pairs),
    }
    given = {name for name, origin in spec.origins.items() if origin is Origin.GIVEN}
    if "masks" in given:
        given.add("anchors")
    return [name for name, is_other in differs.items() if is_other and trace.decodes and name not in given]


def _graph_tensors(weights: PathLike) -> dict[str, np.ndarray]:
    checkpoint = scan(weights)
    checkpoint.require_sound()
    return dict(checkpoint.onnx.constants) if checkpoint.onnx else checkpoint.arrays()


def _is_from_source(entry: TensorEntry) -> bool:
    """Leave out what freezing added to a graph: our own decoding, and the few numbers that a newer opset spells so."""
    return not entry.name.startswith(("yolotiny.", "_v_"))


@dataclass
class Gates:
    """Each method is a test: it returns what it found, or raises."""

    bundle: Bundle
    dataset: Dataset | None
    device: str | int

    @cached_property
    def engine(self) -> Engine:
        """The model as it would be deployed: in the precision that `auto` picks."""
        return open_engine(self.bundle, EngineChoices(device=self.device))

    def source(self, weights: PathLike) -> str:
        manifest = self.bundle.manifest
        network = manifest.network
        binding = network and bind(
            Architecture.of_record(Blueprint(manifest.spec, network), Origin.GIVEN), scan(weights)
        )
        arrays = binding.live if binding else _graph_tensors(weights)
        own = [entry for entry in manifest.tensors if binding or _is_from_source(entry)]
        wrong = [
            entry.name
            for entry in own
            if entry.name not in arrays or TensorEntry.of(entry.name, arrays[entry.name]) != entry
        ]
        require_that(
            not wrong,
            f"{self.bundle.path} was not frozen from {weights}: {len(wrong)} parameters differ: {some(wrong, 3)}.",
        )
        if network and binding and binding.trace and (other := _other_decoding(manifest.spec, network, binding.trace)):
            raise CheckFailedError(
                f"{self.bundle.path} has the weights of {weights}, but not its {' or its '.join(other)}, "
                "so their boxes differ. Freeze it again."
            )
        return f"{len(own)} parameters equal {weights} bit for bit"

    def size(self, budget_mb: float) -> Measurement:
        formats = formats_of(self.bundle)
        names = (ONNX if ONNX in formats else formats[0]).files
        size = sum(self.bundle.manifest.files[name].bytes for name in names) / 1e6
        detail = f"{' + '.join(names)}: {size:.2f} MB; the budget is {budget_mb:g}"
        return Measurement(detail, {"size_mb": size, "max_size_mb": budget_mb}, holds=size <= budget_mb)

    def latency(self, budget_ms: float) -> Measurement:
        paths = [sample.path for sample in self.dataset.samples] if self.dataset else sample_images(None)
        median = float(np.median(stage_times(self.engine, paths, _LATENCY_RUNS).sum(1)))
        plan = self.engine.plan
        detail = f"median {median:.1f} ms on {plan.backend} in {plan.precision}; the budget is {budget_ms:g}"
        return Measurement(detail, {"latency_ms": median, "max_latency_ms": budget_ms}, holds=median <= budget_ms)
