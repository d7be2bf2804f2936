"""The report of `compare`, with old beside new."""

from yolotiny.files.outputs import OutputFile
from yolotiny.measuring.changes import MOST_CHANGED_IMAGES, Changes
from yolotiny.measuring.detectors import Measured
from yolotiny.reporting.pages import images_for, precision_curves, write_page
from yolotiny.reporting.provenance import detector_names, subject_of
from yolotiny.reporting.scenes import Gallery, Scene
from yolotiny.verifying.detector_checks import check_detector


def write_comparison(
    file: OutputFile, old: Measured, new: Measured, changes: Changes, split: str | None, mismatch: str | None
) -> None:
    """`mismatch` is the reason to doubt that the data suits one of the detectors, if there is one."""
    sides = (old.accuracy.thresholded, new.accuracy.thresholded)
    gallery = Gallery(old.dataset.samples)

    def pairs(class_id: int | None, most: int) -> list[tuple[float, list[Scene]]]:
        changed = changes.most_changed(class_id, most)
        return [(gain, gallery.scenes(sides, image, class_id)) for image, gain in changed.items()]

    gains = {one: changes.gains(one) for one in (None, *sorted({*sides[0].shown_classes, *sides[1].shown_classes}))}
    worst_first = sorted((one for one in gains if one is not None), key=lambda one: gains[one].sum())
    shown = [(None, MOST_CHANGED_IMAGES), *((one, images_for(rank)) for rank, one in enumerate(worst_first))]
    names = detector_names(old.detector, new.detector)
    write_page(
        file,
        "comparison",
        old,
        split,
        old=subject_of(old, names[0], check_detector(old.detector)),
        new=subject_of(new, names[1], check_detector(new.detector)),
        changes=changes,
        mismatch=mismatch,
        class_ids=worst_first,
        box_counts=old.accuracy.outcomes.box_counts.tolist(),
        totals={one: [[int(part.sum()) for part in side.counts_by_image(one)] for side in sides] for one in gains},
        changed={one: (int((gain > 0).sum()), int((gain < 0).sum())) for one, gain in gains.items()},
        curves=[precision_curves(side.accuracy) for side in (old, new)],
        scenes={class_id: pairs(class_id, most) for class_id, most in shown},
    )
