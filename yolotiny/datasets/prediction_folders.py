"""A folder that `predict --out` filled, read as a data set. The images in it have boxes drawn on them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from yolotiny.datasets.annotations import Entry, content_lines
from yolotiny.datasets.path_index import PathIndex
from yolotiny.errors import YolotinyError, log
from yolotiny.files.private_paths import stored_path
from yolotiny.images.finding import UNFINISHED

# Marks a folder as filled by `predict`, and says with which model and thresholds.
MARKER = ".yolotiny-predictions"
# The frames of a video are saved here as they are.
FRAMES = "JPEGImages"
# A COCO data set, whose images are as they came too.
DATA_SET = "dataset"
# Ends the names of a run's lines, and of the folder of its other files, until the run has ended.
PARTIAL = ".partial"


def result_files(folder: Path) -> list[Path]:
    """List the JSON lines that `predict` wrote into a folder: one file, or one for each shard."""
    return sorted(folder.glob("detections*.jsonl"))


def _is_of_unfinished_run(path: Path) -> bool:
    place = path.resolve()
    return place.name.endswith(f".jsonl{PARTIAL}") or any(
        (one / UNFINISHED).exists() for one in (place, *place.parents)
    )


def _has_whole_results(folder: Path, unfinished: Sequence[Path]) -> bool:
    """Say whether a folder's results are whole without these lines, whose runs have not ended."""
    finished = result_files(folder)
    # A shard's part is missing from its siblings' results, but not from those of an undivided run.
    if any("-of-" in lines.name and lines.with_suffix("") not in finished for lines in unfinished):
        return folder / "detections.jsonl" in finished
    return bool(finished)


def require_finished(path: Path) -> None:
    """Refuse results of a `predict` run that has not ended, unless they lie beside those of one that has."""
    unfinished = sorted(path.glob(f"detections*.jsonl{PARTIAL}")) if (path / MARKER).is_file() else []
    if _is_of_unfinished_run(path) or (unfinished and not _has_whole_results(path, unfinished)):
        raise YolotinyError(
            f"{path} holds partial results, of a `predict` that has not ended. Finish that run with --resume."
        )
    if unfinished:
        log.info("%s is of a run that has not ended, and is left out.", unfinished[0])


class _Originals:
    """The images that a folder's results are about."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: list[str] = []
        for _, line in (numbered for file in result_files(folder) for numbered in content_lines(file)):
            with suppress(ValueError, KeyError, TypeError):
                self._sources.append(stored_path(str(json.loads(line)["source"])))
        self._index = PathIndex(self._sources)

    def of(self, copy: Path, entry: Entry) -> Path:
        places = self._index.nearest(copy.relative_to(self._folder))
        for path in (entry.image, *([self._sources[places[0]]] if len(places) == 1 else [])):
            if os.path.isfile(path) and not Path(path).resolve().is_relative_to(self._folder):
                return Path(path)
        raise YolotinyError(
            f"{copy} is a copy that `predict` drew boxes on, and its original was not found. "
            "Give the folder of the original images with --images."
        )


def undrawn(found: Sequence[Path | None], entries: Sequence[Entry], given: Path | None) -> list[Path | None]:
    """Replace each drawn copy with its original. An image in the folder that the user has `given` is taken as it is."""
    originals = cache(_Originals)

    @cache
    def filled_folder(parent: Path) -> Path | None:
        home = parent.resolve()
        folder = next((one for one in (home, *home.parents) if (one / MARKER).is_file()), None)
        if folder is None or (given and home.is_relative_to(given.resolve())):
            return None
        return None if any(home.is_relative_to(folder / plain) for plain in (FRAMES, DATA_SET)) else folder

    def original(path: Path | None, entry: Entry) -> Path | None:
        folder = path and filled_folder(path.parent)
        return originals(folder).of(path.parent.resolve() / path.name, entry) if path and folder else path

    return [original(path, entry) for path, entry in zip(found, entries, strict=True)]
