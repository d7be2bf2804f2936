"""The checks of any detector: that its files are sound, and that it is accurate enough on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.names import EXPORT_RECORD
from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import CheckFailedError, UnavailableError, YolotinyError, fraction, some
from yolotiny.exporting.targets.export_folder import ExportFolder
from yolotiny.measuring.changes import LIST_ALL
from yolotiny.measuring.comparison import listed_by_both, measure_both
from yolotiny.measuring.data_fit import NEAR_NOTHING, mismatch, other_class_order, silent_classes
from yolotiny.measuring.detectors import Detector, Measured, ModelDetector, Scoring
from yolotiny.runtimes.choices import CPU, Device, Runtime
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.audit.auditing import audit_check
from yolotiny.verifying.audit.blind_classes import blind_classes
from yolotiny.verifying.bundle_checks import check_stored_bundle
from yolotiny.verifying.checks import Check, Measurement, Status, Test, require_that, run_check
from yolotiny.verifying.gate_checks import differing_settings


def export_files(export: ExportFolder) -> str:
    """Test that no file of an export has changed."""
    export.require_unchanged(list(export.files))
    require_that(not export.is_edited, f"{export.path / EXPORT_RECORD} was edited since the export. Export again.")
    if export.is_sealed:
        return f"{len(export.paths)} files are as they were exported"
    return f"{len(export.files)} files are as they were exported; {EXPORT_RECORD} has no hash of its own to tell by"


def check_detector(detector: Detector, device: Device = CPU, required: Sequence[Runtime] = ()) -> list[Check]:
    """Run the checks that need nothing but the detector's own files."""
    if not isinstance(detector, ModelDetector):
        return [Check("model", Status.SKIP, "stored detections hold no model to check")]
    model = detector.model
    if not isinstance(model, Bundle):
        return [run_check("files", lambda: export_files(model))]
    audit = [audit_check(model.manifest.audit)] if model.manifest.audit else []
    return check_stored_bundle(model, device, required) + audit


def _blind_classes(measured: Measured) -> list[int]:
    """Return the labelled classes of a bundle whose filters are zeros. Their biases alone may make them fire."""
    model = measured.detector.model if isinstance(measured.detector, ModelDetector) else None
    blind = blind_classes(model.read_model()) if isinstance(model, Bundle) and model.manifest.network else []
    return [class_id for class_id in blind if measured.accuracy.outcomes.box_counts[class_id]]


def _changed_settings(new: Detector, old: Detector) -> list[str]:
    models = [one.model for one in (new, old) if isinstance(one, ModelDetector) and isinstance(one.model, Bundle)]
    return differing_settings(models[0].manifest, models[1].manifest) if len(models) == 2 else []


def same_as_baseline(bundle: Bundle, baseline: Detector) -> str:
    """Test, without data, that a bundle has its baseline's weights and settings."""
    other = baseline.model if isinstance(baseline, ModelDetector) else None
    if not isinstance(other, Bundle):
        raise CheckFailedError(f"{baseline.path} is not a bundle, so only its accuracy can be compared. Add --data.")
    changes = differing_settings(bundle.manifest, other.manifest)
    if changes or bundle.manifest.tensors != other.manifest.tensors:
        differences = f" Settings that differ: {'; '.join(changes)}." if changes else ""
        raise CheckFailedError(
            f"its weights or settings differ from {other.path}'s.{differences} Give --data to compare their accuracy."
        )
    return f"the same weights and settings as {other.path}"


def _is_derived(new: Measured, old: Measured) -> bool:
    """Say whether `slim`, `optimize` or `export` made the new detector from the old one."""
    made, original = (one.detector.model if isinstance(one.detector, ModelDetector) else None for one in (new, old))
    if made is None or not isinstance(original, Bundle):
        return False
    is_same_bundle = isinstance(made, Bundle) and made.weights_sha256 == original.weights_sha256
    return new.precision != old.precision if is_same_bundle else original.weights_sha256 in made.made_from


def _loss_on_listed_images(old: Measured, new: Measured, limits: Limits) -> str:
    """Describe a loss that the images which a stored baseline does not mention would hide, if it never saw them."""
    listed = listed_by_both(old, replace(new, unlisted=()))
    if listed is None:
        return ""
    gate = Gate(old.accuracy.on_images(listed), limits, old.detector.path, old.dataset.source)
    excesses = gate.loss(new.accuracy.on_images(listed), derived=False).excesses
    return (
        f"On the {len(listed)} images that {old.detector.path} mentions, {some(excesses)}. {LIST_ALL}"
        if excesses
        else ""
    )


@dataclass(frozen=True)
class Floors:
    """The least that a detector must reach on --data. None asks for nothing."""

    ap50: float | None
    ap: float | None
    recall: float | None
    class_recall: float | None
    precision: float | None

    def check_flags(self, has_data: bool) -> None:
        """Refuse a floor that is no fraction, or that has nothing to be measured on."""
        for name, floor in vars(self).items():
            flag = f"--min-{name.replace('_', '-')}"
            if floor is not None and not has_data:
                raise YolotinyError(f"{flag} needs labelled images to measure on. Add --data.")
            fraction(flag, floor or 0)


@dataclass
class AccuracyChecks:
    """The tests of one detector on one data set."""

    detector: Detector
    dataset: Dataset
    # A result that is at hand already, perhaps at other thresholds.
    known: Measured | None = None

    @cached_property
    def measured(self) -> Measured:
        return self.known or self.detector.measure(self.dataset, Scoring())

    @cached_property
    def _mismatch(self) -> str | None:
        """The likely cause, if the data does not fit."""
        accuracy = self.measured.accuracy
        return mismatch(accuracy.outcomes, accuracy.scores.ap50, self.dataset.source)

    def _at_least(self, floor: float, name: str, value: float, words: str) -> Measurement:
        advice = f". {self._mismatch}" if self._mismatch else ""
        detail = f"{words}; at least {floor:g} is required{advice if value < floor else ''}"
        return Measurement(detail, {name: value, f"min_{name}": floor}, holds=value >= floor)

    def ap50(self, floor: float) -> Measurement:
        ap50 = self.measured.accuracy.scores.ap50
        return self._at_least(floor, "ap50", ap50, f"AP50 {ap50:.4f} in {self.measured.precision}")

    def ap(self, floor: float) -> Measurement:
        ap = self.measured.accuracy.scores.ap
        return self._at_least(floor, "ap", ap, f"AP {ap:.4f} in {self.measured.precision}")

    def recall(self, floor: float) -> Measurement:
        accuracy = self.measured.accuracy
        recall = accuracy.at_threshold().recall
        return self._at_least(floor, "recall", recall, f"recall {recall:.4f} at {accuracy.thresholds}")

    def precision(self, floor: float) -> Measurement:
        accuracy = self.measured.accuracy
        precision = accuracy.at_threshold().precision
        return self._at_least(floor, "precision", precision, f"precision {precision:.4f} at {accuracy.thresholds}")

    def class_recall(self, floor: float) -> Measurement:
        accuracy = self.measured.accuracy
        shown = np.flatnonzero(accuracy.outcomes.box_counts).tolist()
        recalls = sorted((accuracy.at_threshold(class_id).recall, accuracy.labels[class_id]) for class_id in shown)
        if not recalls:
            raise UnavailableError(f"{self.dataset.source} has no box of the detector's classes")
        named = [entry for entry in recalls if entry[0] < floor] or recalls[:1]
        listed = some(f"{label} {recall:.4f}" for recall, label in named)
        return self._at_least(floor, "class_recall", recalls[0][0], f"lowest recall at {accuracy.thresholds}: {listed}")

    def targets(self, floors: Floors) -> dict[str, Test]:
        """Return the test of each floor that is set, by its name."""
        by_name = {
            "accuracy": (self.ap50, floors.ap50),
            "ap": (self.ap, floors.ap),
            "recall": (self.recall, floors.recall),
            "class recall": (self.class_recall, floors.class_recall),
            "precision": (self.precision, floors.precision),
        }
        return {name: partial(test, floor) for name, (test, floor) in by_name.items() if floor is not None}

    def tests(self, floors: Floors, baseline: Detector | None, limits: Limits) -> dict[str, Test]:
        """Return the tests that were asked for, and the one that any data gets, by their names."""
        asked = self.targets(floors) | {"classes": self.fit}
        if baseline:
            asked["baseline"] = partial(self.baseline, baseline, limits)
        return asked

    def fit(self) -> Measurement:
        """Test that the data fits, and that every class fires. This needs no limit, and no limit excuses it."""
        accuracy = self.measured.accuracy
        silent = silent_classes(accuracy) | dict.fromkeys(_blind_classes(self.measured), True)
        dead = [accuracy.labels[class_id] for class_id, is_dead in silent.items() if is_dead]
        rare = [accuracy.labels[class_id] for class_id, is_dead in silent.items() if not is_dead]
        unscored = self.measured.dataset.unscored
        firing = np.count_nonzero(accuracy.outcomes.box_counts) - len(silent)
        sentences = [
            f"The data does not fit. {self._mismatch}" if self._mismatch else "",
            f"These classes never fire at {accuracy.thresholds}, though they have boxes: {some(dead)}. "
            "Check their thresholds and weights with `eval`."
            if dead
            else f"{firing} classes fire at {accuracy.thresholds}.",
            f"These do not, but have too few images to tell: {some(rare)}." if rare else "",
            f"The detector lacks these labelled classes: {some(unscored)}." if unscored else "",
        ]
        values: dict[str, float] = {"silent_classes": len(dead), "unscored_classes": len(unscored)}
        return Measurement(" ".join(filter(None, sentences)), values, holds=not self._mismatch and not dead)

    def without_a_floor(self) -> Check:
        """Report AP50. With no floor only data that does not fit can fail, so the check is otherwise skipped."""

        def test() -> Measurement:
            scores = self.measured.accuracy.scores
            detail = self._mismatch or f"no limit was set with --min-ap50; AP50 is {scores.ap50:.4f}"
            return Measurement(detail, {"ap50": scores.ap50, "ap": scores.ap}, holds=not self._mismatch)

        check = run_check("accuracy", test)
        return replace(check, status=Status.SKIP) if check.status is Status.PASS else check

    def baseline(self, other: Detector, limits: Limits) -> Measurement:
        """Hold the detector to the accuracy gate."""
        pair = measure_both(other, self.detector, self.dataset)
        before, after = (one.accuracy for one in pair)
        source = self.dataset.source
        is_broken = before.scores.ap50 < NEAR_NOTHING and not other_class_order(before.outcomes, source)
        if is_broken and not mismatch(after.outcomes, after.scores.ap50, source):
            # The data fits the new detector, so the fault is the old one's.
            values = {"ap50": after.scores.ap50, "baseline_ap50": before.scores.ap50}
            return Measurement(f"AP50 {after.scores.ap50:.4f}, where {other.path} finds next to nothing", values)
        loss = Gate(before, limits, other.path, source).loss(after, derived=_is_derived(pair[1], pair[0]))
        found = loss.measurement(str(other.path), f"labels on {len(self.dataset.samples)} images")
        changes = _changed_settings(self.detector, other)
        hidden = _loss_on_listed_images(*pair, limits)
        sentences = [f"{found.detail}.", hidden, f"Settings that differ: {'; '.join(changes)}." if changes else ""]
        return Measurement(" ".join(filter(None, sentences)), found.values, found.holds and not hidden)
