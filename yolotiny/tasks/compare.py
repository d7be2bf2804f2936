"""Compare two detectors on the same labelled images."""

from dataclasses import dataclass
from typing import TypedDict

from yolotiny.arguments import checks_arguments
from yolotiny.errors import YolotinyError, log
from yolotiny.files.disk import PathLike
from yolotiny.files.labels import distinct_labels
from yolotiny.measuring.changes import Change, Changes
from yolotiny.measuring.comparison import listed_by_both, measure_both
from yolotiny.measuring.data_fit import NEAR_NOTHING, mismatch
from yolotiny.measuring.detectors import Measured, open_detector, read_validation_set
from yolotiny.measuring.outcomes import ImageCounts
from yolotiny.predicting.opening import EngineChoices
from yolotiny.predicting.predictor import Predictor
from yolotiny.reporting.comparison import write_comparison
from yolotiny.reporting.pages import report_file
from yolotiny.reporting.provenance import detector_names
from yolotiny.results import Result, Table
from yolotiny.tasks.on_the_way import runnable_or_frozen


class ChangedFigure(TypedDict):
    """A figure of both detectors, the new less the old, and the 95% interval of that change."""

    old: float
    new: float
    change: float
    interval: list[float]


class Counts(TypedDict):
    """One detector's outcomes on an image, at its confidence threshold."""

    hits: int
    misses: int
    false: int


class ChangedImage(TypedDict):
    """`change` is how many mistakes fewer the new detector makes, where a loose box counts in part."""

    image: str
    old: Counts
    new: Counts
    change: float
    # The mean IoU of the hits, old and new. None without a hit.
    fit: list[float | None]


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """What `compare` found. `per_class` has each class's AP50, and `images` those that changed most."""

    verdict: str
    ap50: ChangedFigure
    ap: ChangedFigure
    per_class: dict[str, ChangedFigure]
    images: list[ChangedImage]
    image_count: int
    # None where there is no object of that size.
    ap_small: ChangedFigure | None
    ap_medium: ChangedFigure | None
    ap_large: ChangedFigure | None
    # `precision`, `recall` and `f1`, each detector at its own confidence threshold.
    at_threshold: dict[str, ChangedFigure]
    # The verdict in words, and the sentences that it rests on.
    summary: str
    reasons: list[str]

    def _headline(self) -> str:
        changes = f"AP50 changed by {self.ap50['change']:+.3f} and AP by {self.ap['change']:+.3f}"
        return f"{self.verdict}. {changes} on {self.image_count} images"

    def overall(self) -> dict[str, ChangedFigure]:
        """Return the figures of all classes together, by their names."""
        sizes = {"small": self.ap_small, "medium": self.ap_medium, "large": self.ap_large}
        return {
            "AP50": self.ap50,
            "AP": self.ap,
            **{f"AP on {size} objects": figure for size, figure in sizes.items() if figure},
            **{f"{name.capitalize()} at the threshold": figure for name, figure in self.at_threshold.items()},
        }

    def _table(self) -> Table:
        by_class = {f"AP50 of {label}": figure for label, figure in self.per_class.items()}
        figures = {"AP50": self.ap50, "AP": self.ap, **by_class, **self.overall()}
        rows = [(name, one["old"], one["new"], one["change"], *one["interval"]) for name, one in figures.items()]
        return Table(("figure", "old", "new", "change", "low", "high"), rows)


def _plain(change: Change) -> ChangedFigure:
    return ChangedFigure(old=change.old, new=change.new, change=change.change, interval=list(change.interval))


def _counts(of_all: ImageCounts, image: int) -> Counts:
    hits, misses, false = (int(counts[image]) for counts in of_all)
    return Counts(hits=hits, misses=misses, false=false)


def _mismatch(old: Measured, new: Measured) -> str | None:
    """Name the cause if the data does not fit one of them. If it fits neither, there is nothing to compare."""
    source = old.dataset.source
    causes = {
        one.detector.path: mismatch(one.accuracy.outcomes, one.accuracy.scores.ap50, source) for one in (old, new)
    }
    if max(old.accuracy.scores.ap50, new.accuracy.scores.ap50) < NEAR_NOTHING:
        raise YolotinyError(
            f"The data fits neither detector, so they cannot be compared on it. {causes[old.detector.path]}"
        )
    return " ".join(f"{path}: {cause}" for path, cause in causes.items() if cause) or None


@checks_arguments
def compare(
    old: PathLike | Predictor,
    new: PathLike | Predictor,
    data: PathLike,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    backend: str = "auto",
    device: str | int = "auto",
    precision: str = "auto",
    report: PathLike | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Say whether `new` is better than `old`, worse, or too close to tell on this data.

    Each is a bundle, a Predictor, an export folder or stored detections.
    The arguments are the flags of `yolotiny compare`.
    """
    choices = EngineChoices(backend, device, precision)
    first, second = (
        open_detector(path, choices, only_for_bundles=True, open_model=runnable_or_frozen) for path in (old, new)
    )
    inputs = (data, images, *first.inputs, *second.inputs)
    page = None if report is None else report_file(report, overwrite).checked(*inputs)
    before, after = measure_both(first, second, read_validation_set(data, images, split, first, second))
    if cause := _mismatch(before, after):
        log.warning("%s", cause)
    changes = Changes(before.accuracy, after.accuracy, listed_by_both(before, after))
    if page:
        write_comparison(page, before, after, changes, split, cause)
    labels = distinct_labels(before.accuracy.labels)
    samples = before.dataset.samples
    old_counts, new_counts = (side.accuracy.thresholded.counts_by_image() for side in (before, after))
    by_size = {size: _plain(change) for size, change in changes.sizes.items()}
    return Comparison(
        verdict=changes.verdict.value,
        ap50=_plain(changes.ap50),
        ap=_plain(changes.ap),
        per_class={labels[class_id]: _plain(change) for class_id, change in changes.classes.items()},
        images=[
            ChangedImage(
                image=str(samples[image].path),
                old=_counts(old_counts, image),
                new=_counts(new_counts, image),
                change=gain,
                fit=[side.accuracy.thresholded.mean_iou(image) for side in (before, after)],
            )
            for image, gain in changes.most_changed().items()
        ],
        image_count=len(samples),
        ap_small=by_size.get("small"),
        ap_medium=by_size.get("medium"),
        ap_large=by_size.get("large"),
        at_threshold={name: _plain(change) for name, change in changes.at_threshold.items()},
        summary=changes.summary(*detector_names(first, second)),
        reasons=changes.reasons,
    )
