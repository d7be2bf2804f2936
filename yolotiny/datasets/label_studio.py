"""Label Studio's own JSON export, in full and in its short form. Its boxes are in percent of the image."""

import math
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from yolotiny.datasets.annotations import Annotations, Entry, Mark, around, number
from yolotiny.datasets.class_lists import find_class_list
from yolotiny.errors import YolotinyError, gist
from yolotiny.files.text import clean_name
from yolotiny.images.finding import IMAGE_SUFFIXES


def is_label_studio(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(task, dict) for task in content)


def _mark(value: Any, aspect: float) -> Mark:
    """A box may be rotated about its first corner. It then counts as the upright box around it."""
    x, y, width, height = (number(value[key]) / 100 for key in ("x", "y", "width", "height"))
    angle = math.radians(number(value.get("rotation") or 0))
    corners = [
        (
            x + across * math.cos(angle) - down * math.sin(angle) / aspect,
            y + across * math.sin(angle) * aspect + down * math.cos(angle),
        )
        for across in (0, width)
        for down in (0, height)
    ]
    return Mark(around(corners), clean_name(str(value["rectanglelabels"][0])))


def _finished(task: Any) -> list[Any]:
    return [one for one in task.get("annotations") or task.get("completions") or () if not one.get("was_cancelled")]


def _was_labelled(task: Any) -> bool:
    """A task that was skipped, or never opened, does not say that its image shows nothing."""
    if "data" in task:
        return bool(_finished(task))
    # In the short form, a task that nobody has opened has none of an annotation's keys.
    return not task.get("was_cancelled") and bool(_boxes(task) or task.get("annotation_id") or task.get("annotator"))


def _boxes(task: Any) -> list[Any]:
    """Return each box's value, with the size of the image that it was drawn on."""
    if "data" not in task:
        return [box for value in task.values() if isinstance(value, list) for box in value if "rectanglelabels" in box]
    results = _finished(task)[-1]["result"]
    return [{**result, **result["value"]} for result in results if "rectanglelabels" in result.get("value", ())]


def _entry(task: Any, path: Path) -> Entry:
    data = task.get("data", task)
    address = data.get("image") or next(
        text for text in data.values() if Path(str(text)).suffix.lower() in IMAGE_SUFFIXES
    )
    # Files on the tool's own disk are named as in /data/local-files/?d=photos/01.jpg
    image = unquote(address.rpartition("?d=")[2].partition("?")[0])
    marks = [_mark(box, box.get("original_width", 1) / box.get("original_height", 1)) for box in _boxes(task)]
    return Entry(image, [path.parent, path.parent / "images"], marks, relative=True)


def read_label_studio(tasks: Any, path: Path) -> Annotations:
    """Read a parsed export."""
    try:
        entries = [_entry(task, path) for task in tasks if _was_labelled(task)]
    except (LookupError, ValueError, TypeError, AttributeError, StopIteration, ZeroDivisionError) as error:
        raise YolotinyError(
            f"{path} is a JSON list, but not a usable Label Studio export ({gist(error)}). "
            "Export the project again as JSON or COCO."
        ) from error
    left_out = len(tasks) - len(entries)
    notes = [f"left out {left_out} tasks that were skipped or not labelled yet"] if left_out else []
    return Annotations("Label Studio", entries, find_class_list(path.parent), notes)
