"""What a report is about, exactly enough to be signed: the detector with its checks, the data set, and the date."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.files.disk import file_sha256
from yolotiny.measuring.detectors import Measured, ModelDetector, StoredDetector
from yolotiny.verifying.checks import Check, Status
from yolotiny.verifying.detector_checks import check_detector

# These have defaults that no training fixes, so nobody can confirm them.
_CHOICES = ("score", "nms", "max_boxes", "multilabel")


@dataclass(frozen=True)
class DetectorFacts:
    """A detector as a report describes it."""

    name: str
    facts: dict[str, str]
    # Each setting's name, value and origin.
    settings: list[tuple[str, str, str]]
    assumed: list[str]
    checks: Sequence[Check]

    @property
    def failed(self) -> list[str]:
        return [check.title for check in self.checks if check.status is Status.FAIL]

    @property
    def passed_count(self) -> int:
        return sum(check.status is Status.PASS for check in self.checks)


def _stored_sha256(detector: StoredDetector) -> str:
    hashes = [file_sha256(path) for path in detector.inputs]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def subject_of(measured: Measured) -> DetectorFacts:
    """Describe a detector, and run its checks."""
    detector = measured.detector
    name = detector.path.resolve().name
    checks = check_detector(detector)
    if isinstance(detector, StoredDetector):
        facts = {"Kind": f"Stored detections, as {detector.form}", "SHA-256": _stored_sha256(detector)}
        return DetectorFacts(name, facts, [], [], checks)
    assert isinstance(detector, ModelDetector)
    model = detector.model
    spec = model.spec
    is_bundle = isinstance(model, Bundle)
    facts = {
        "Kind": "Bundle" if isinstance(model, Bundle) else f"Export for {model.target.name}",
        "Family": spec.family or "",
        "Licence": spec.license or "",
        "Ran on": f"{measured.backend}, in {measured.precision}",
        f"SHA-256 of {'the manifest' if is_bundle else 'export.json'}": model.sha256,
    }
    rows = [
        (setting, value, str(spec.origins.get("normalize" if setting in ("mean", "std") else setting, "stored")))
        for setting, value in spec.spelled().items()
    ]
    assumed = [setting for setting in spec.assumed if setting not in _CHOICES]
    return DetectorFacts(name, {key: value for key, value in facts.items() if value}, rows, assumed, checks)


def data_facts(measured: Measured, split: str | None) -> dict[str, str]:
    """Describe the data set. Its hash covers each image's name and true boxes, and not its pixels."""
    dataset = measured.dataset
    digest = hashlib.sha256()
    for sample in dataset.samples:
        names = [sample.path.name, *(measured.accuracy.labels[class_id] for class_id in sample.class_ids)]
        digest.update(ascii(names).encode() + np.column_stack([sample.boxes, sample.ignored]).astype("<f8").tobytes())
    facts = {
        "Source": dataset.source,
        "Split": split or "",
        "Images": f"{len(dataset.samples):,}",
        "True boxes": f"{measured.accuracy.outcomes.box_counts.sum():,}",
        "Boxes skipped for having no area": str(dataset.skipped_boxes or ""),
        "Labelled classes that were not scored": ", ".join(dataset.unscored),
        "SHA-256 of the labels": digest.hexdigest(),
    }
    return {key: value for key, value in facts.items() if value}
