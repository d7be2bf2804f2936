"""What a report is about, exactly enough to be signed: the detector with its checks, the data set, and the date."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.errors import some
from yolotiny.files.disk import file_sha256
from yolotiny.files.private_paths import last_parts
from yolotiny.measuring.detectors import Detector, Measured, ModelDetector, StoredDetector
from yolotiny.verifying.checks import Check, Status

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
    def skipped(self) -> list[str]:
        return [check.title for check in self.checks if check.status is Status.SKIP]

    @property
    def passed_count(self) -> int:
        return sum(check.status is Status.PASS for check in self.checks)


def _stored_sha256(detector: StoredDetector) -> str:
    hashes = [file_sha256(path) for path in detector.inputs]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def short_name(path: Path, others: Iterable[Path]) -> str:
    """Name a file by as many of its last folders as tell it from the others."""
    rivals = [other for other in others if other != path]
    depth = next(depth for depth in count(1) if all(one.parts[-depth:] != path.parts[-depth:] for one in rivals))
    return last_parts(path, depth)


def detector_names(old: Detector, new: Detector) -> tuple[str, str]:
    """Name two detectors so that they can be told apart."""
    paths = old.path.resolve(), new.path.resolve()
    first, second = (short_name(path, paths) for path in paths)
    return (first, second) if first != second else (f"the old {first}", f"the new {second}")


def left_out(measured: Measured) -> list[str]:
    """Name what no figure of a result covers."""
    dataset = measured.dataset
    outcomes = measured.accuracy.outcomes
    unlabelled = [label for label, boxes in zip(outcomes.labels, outcomes.box_counts, strict=True) if not boxes]
    regions = int(outcomes.truth.ignored.sum())
    gaps = {
        f"labelled classes that the detector lacks ({some(dataset.unscored, 20)})": dataset.unscored,
        f"the AP of classes with no true box ({some(unlabelled)})": unlabelled,
        f"{dataset.skipped_boxes:,} true boxes that have no area": dataset.skipped_boxes,
        f"{regions:,} regions that are labelled as crowds or as difficult": regions,
    }
    return [words for words, applies in gaps.items() if applies]


def method(measured: Measured) -> str:
    """Say which detections AP counts, with the flag behind each choice."""
    spec = measured.scored_with
    score = spec.score if spec else measured.scoring.score
    words = f"AP counts the {measured.scoring.max_boxes} best boxes of each image and class (--max-boxes)"
    words += " at any score (--ap-cutoff)" if score is None else f" above a score of {score:g} (--ap-cutoff)"
    words += f", after NMS at {spec.nms:g} (--nms)." if spec else "."
    if measured.unlisted:
        words += f" {len(measured.unlisted):,} images that the detections do not mention count as showing nothing."
    return words


def subject_of(measured: Measured, name: str, checks: Sequence[Check]) -> DetectorFacts:
    """Describe a detector."""
    detector = measured.detector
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
