"""What both reports share. Each is one file, with no script and nothing to fetch."""

from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

import jinja2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import OutputFile
from yolotiny.files.private_paths import without_private_folders
from yolotiny.files.text import printable
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.detectors import Measured
from yolotiny.measuring.scoring import precision_curve
from yolotiny.reporting.provenance import data_facts, left_out, method
from yolotiny.version import __version__

# So many classes are shown before one is chosen, and on paper.
_CLASSES_IN_FRONT = 5
_CLASSES_IN_DETAIL = 15
_SIGNATURE = rb"(?s)\s*<!doctype html>.*<style>\s*:root \{ --ink: #1c2330; --faint: "


def report_file(path: PathLike, overwrite: bool) -> OutputFile:
    """Return the file of `--report`. Refuse a path that a browser would not open as a page."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise YolotinyError(f"{path} is not the name of a web page. End it in .html.")
    return OutputFile(path, overwrite, "--report", _SIGNATURE)


def images_for(rank: int) -> int:
    """Return how many images the class of this rank gets. The page must stay small enough to send."""
    return 3 if rank < _CLASSES_IN_DETAIL else 1


def line_points(values: Iterable[float]) -> str:
    """Spell up to 101 values from 0 to 1 as the points of an SVG line."""
    return " ".join(f"{place},{100 - 100 * value:.1f}" for place, value in enumerate(values))


def precision_curves(accuracy: Accuracy) -> dict[int | None, str]:
    """Return precision against recall for all classes, under None, and for each that has a true box."""
    outcomes = accuracy.outcomes
    curves = {
        class_id: precision_curve(outcomes, class_id) for class_id in np.flatnonzero(outcomes.box_counts).tolist()
    }
    mean = np.mean(list(curves.values()), 0) if curves else ()
    return {None: line_points(mean), **{class_id: line_points(curve) for class_id, curve in curves.items()}}


def _shown(value: object) -> object:
    # What a macro gives is HTML already, and must stay marked as that.
    return value if hasattr(value, "__html__") else printable(without_private_folders(str(value)))


def write_page(file: OutputFile, template: str, measured: Measured, split: str | None, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("yolotiny.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    page = environment.get_template(f"{template}.html.j2").render(
        labels=measured.accuracy.labels,
        in_front=_CLASSES_IN_FRONT,
        data=data_facts(measured, split),
        left_out=left_out(measured),
        method=method(measured),
        date=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        version=__version__,
        **values,
    )
    file.write(page)
