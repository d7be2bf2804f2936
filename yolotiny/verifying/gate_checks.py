"""The checks that a team asks for: the source, accuracy, a baseline, and budgets."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import TensorEntry
from yolotiny.datasets.dataset import Dataset, name_key
from yolotiny.errors import CheckFailedError, UnavailableError, some
from yolotiny.exporting.model_formats import ONNX, formats_of
from yolotiny.importing.architectures import Architecture
from yolotiny.importing.binding import bind
from yolotiny.importing.scanning import scan
from yolotiny.importing.traces import Trace
from yolotiny.measuring.accuracy import Accuracy, warn_of_class_order
from yolotiny.measuring.timing import sample_images, stage_times
from yolotiny.model.partial_settings import spell_anchors
from yolotiny.model.settings import Origin, Settings
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.files import PathLike
from yolotiny.support.labels import spell_labels
from yolotiny.verifying.checks import require_that

_LATENCY_RUNS = 30


def differing_settings(ours: Settings, theirs: Settings) -> list[str]:
    """Name each setting that differs, with both values."""

    def spelled(settings: Settings) -> dict[str, str]:
        labels = spell_labels(settings.labels)
        return {"labels": labels, **settings.spelled(every=True), "max_boxes": str(settings.max_boxes)}

    new = spelled(ours)
    old = spelled(theirs)
    names = [name for name in {**new, **old} if new.get(name) != old.get(name)]
    found = [f"{name} {new.get(name, 'unset')[:80]} against {old.get(name, 'unset')[:80]}" for name in names]
    if ours.network.layers != theirs.network.layers and not {"anchors", "masks"} & set(names):
        found.append("the network")
    return found


def _other_decoding(settings: Settings, trace: Trace) -> list[str]:
    """Name what a graph decodes by and a bundle does not, unless the user chose that."""
    pairs = [(ours.layer, theirs.layer) for ours, theirs in zip(settings.network.heads, trace.heads, strict=True)]
    differs = {
        "formula": any(ours.formula != theirs.formula for ours, theirs in pairs),
        "anchors": any(spell_anchors(ours.priors) != spell_anchors(theirs.priors) for ours, theirs in pairs),
    }
    given = {name for name, origin in settings.origins.items() if origin is Origin.GIVEN}
    if "masks" in given:
        given.add("anchors")
    return [name for name, is_other in differs.items() if is_other and trace.decodes and name not in given]


@dataclass
class Gates:
    """Each method is a test: it returns what it found, or raises."""

    bundle: Bundle
    dataset: Dataset | None
    device: str | int

    @cached_property
    def engine(self) -> Engine:
        """The model as it would be deployed: in the precision that `auto` picks."""
        return Engine(self.bundle, EngineChoices(device=self.device))

    @cached_property
    def measured(self) -> Accuracy:
        assert self.dataset is not None
        accuracy = Accuracy.measure(self.engine, self.dataset.matched(self.bundle.settings.labels).samples)
        warn_of_class_order(accuracy, self.dataset.source)
        return accuracy

    def source(self, weights: PathLike) -> str:
        manifest = self.bundle.manifest
        binding = bind(Architecture.of_record(manifest.settings, Origin.GIVEN), scan(weights))
        arrays = binding.live
        wrong = [entry.name for entry in manifest.tensors if TensorEntry.of(entry.name, arrays[entry.name]) != entry]
        require_that(
            not wrong,
            f"{self.bundle.path} was not frozen from {weights}: {len(wrong)} parameters differ: {some(wrong, 3)}.",
        )
        if binding.trace and (other := _other_decoding(manifest.settings, binding.trace)):
            raise CheckFailedError(
                f"{self.bundle.path} has the weights of {weights}, but not its {' or its '.join(other)}, "
                "so their boxes differ. Freeze it again."
            )
        return f"{len(arrays)} parameters equal {weights} bit for bit"

    def accuracy(self, floor: float) -> str:
        ap50 = self.measured.scores.ap50
        return require_that(ap50 >= floor, f"AP50 {ap50:.4f} in {self.engine.plan.precision}; the floor is {floor:g}")

    def ungated_accuracy(self) -> str:
        raise UnavailableError(f"AP50 is {self.measured.scores.ap50:.4f}, but no --min-ap50 was given to hold it to")

    def recall(self, floor: float) -> str:
        point = self.measured.at_threshold()
        detail = f"recall {point.recall:.4f} at the bundle's score of {point.score:g}; the floor is {floor:g}"
        return require_that(point.recall >= floor, detail)

    def precision(self, floor: float) -> str:
        point = self.measured.at_threshold()
        detail = f"precision {point.precision:.4f} at the bundle's score of {point.score:g}; the floor is {floor:g}"
        return require_that(point.precision >= floor, detail)

    def _class_losses(self, before: Accuracy, most: float) -> list[str]:
        """Describe each class that lost more than `most`, in AP50 or in F1 as shipped. Classes match by name."""
        after = self.measured
        labels = after.shipped_with.labels
        same_count = len(labels) == len(before.shipped_with.labels)
        places = {name_key(label): place for place, label in enumerate(labels)}
        losses = []
        for old, label in enumerate(before.shipped_with.labels):
            if not before.box_counts[old]:
                continue
            new = places.get(name_key(label), old if same_count else None)
            if new is None:
                losses.append(f"{label} is gone")
                continue
            figures = {
                "AP50": (after.scores.of_class(new).ap50, before.scores.of_class(old).ap50),
                "F1": (after.at_threshold(new).f1, before.at_threshold(old).f1),
            }
            lost = [f"{name} {now:.3f} against {was:.3f}" for name, (now, was) in figures.items() if was - now > most]
            if lost:
                losses.append(f"{label} ({', '.join(lost)})")
        return losses

    def baseline(self, other: Bundle, max_drop: float, max_class_drop: float) -> str:
        changes = differing_settings(self.bundle.settings, other.settings)
        differences = f" Settings that differ: {'; '.join(changes)}." if changes else ""
        if self.dataset is None:
            same = self.bundle.manifest.tensors == other.manifest.tensors and not changes
            advice = "Give --data to compare their accuracy."
            require_that(same, f"its weights or settings differ from {other.path}'s.{differences} {advice}")
            return f"the same weights and settings as {other.path}"
        before = Gates(other, self.dataset, self.device).measured
        after = self.measured
        was = before.at_threshold()
        now = after.at_threshold()
        losses = self._class_losses(before, max_class_drop)
        classes = f"These classes lost more than {max_class_drop:g}: {some(losses)}."
        detail = (
            f"AP50 {after.scores.ap50:.4f} against {before.scores.ap50:.4f} for {other.path}, and as shipped F1 "
            f"{now.f1:.4f} against {was.f1:.4f} (recall {now.recall:.3f} against {was.recall:.3f}); each may drop by "
            f"{max_drop:g}. {classes if losses else f'No class lost more than {max_class_drop:g}.'}{differences}"
        )
        drop = max(before.scores.ap50 - after.scores.ap50, was.f1 - now.f1)
        return require_that(drop <= max_drop and not losses, detail)

    def size(self, budget_mb: float) -> str:
        formats = formats_of(self.bundle)
        names = (ONNX if ONNX in formats else formats[0]).files
        size = sum(self.bundle.manifest.files[name].bytes for name in names) / 1e6
        return require_that(size <= budget_mb, f"{' + '.join(names)}: {size:.2f} MB; the budget is {budget_mb:g}")

    def latency(self, budget_ms: float) -> str:
        paths = [sample.path for sample in self.dataset.samples] if self.dataset else sample_images(None)
        median = float(np.median(stage_times(self.engine, paths, _LATENCY_RUNS).sum(1)))
        plan = self.engine.plan
        detail = f"median {median:.1f} ms on {plan.backend} in {plan.precision}; the budget is {budget_ms:g}"
        return require_that(median <= budget_ms, detail)
