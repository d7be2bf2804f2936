"""Text files with one image on each line, in four forms.

- The path alone, with YOLO label files beside the images (Darknet, CVAT).
- The path, then that of a VOC XML file (PaddleDetection).
- The path, then JSON boxes between tabs (AI Studio).
- The path, then `x1,y1,x2,y2,class` for each box (Keras).
"""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from yolotiny.datasets.annotations import (
    Annotations,
    DataLocation,
    Entry,
    Mark,
    child,
    class_number,
    content_lines,
    files_in,
    local_path,
    no_split,
    number,
)
from yolotiny.datasets.class_lists import NAME_FILES, find_class_list, states_keypoints
from yolotiny.datasets.finding import Finder
from yolotiny.datasets.voc import voc_entry
from yolotiny.datasets.yolo import LabelFiles, yolo_entry
from yolotiny.errors import YolotinyError
from yolotiny.files.text import clean_name

_BOX_TOKEN = re.compile(r"[-+\d.eE]+(,[-+\d.eE]*)+")
_IMAGE_THEN_XML = re.compile(r"(.+?\.\w{3,4}\"?)[\s,;]+(.+\.xml\"?)", re.IGNORECASE)


def _json_marks(text: str) -> list[Mark]:
    decoder = json.JSONDecoder()
    marks = []
    while text := text.lstrip():
        box, end = decoder.raw_decode(text)
        text = text[end:]
        first, second = box["coordinate"]
        marks.append(Mark([number(side) for side in (*first, *second)], clean_name(str(box["value"]))))
    return marks


def _plain_marks(line: str) -> tuple[str, list[Mark]]:
    """Take the boxes from the end, since a path may hold spaces."""
    marks = []
    while len(parts := line.rsplit(None, 1)) == 2 and _BOX_TOKEN.fullmatch(parts[1]):
        line = parts[0]
        x1, y1, x2, y2, label = parts[1].split(",")
        marks.append(Mark([number(side) for side in (x1, y1, x2, y2)], class_number(label)))
    return line, marks[::-1]


class _ListReader:
    def __init__(self, path: Path, finder: Finder) -> None:
        self.path = path
        self.finder = finder
        self.bases = [path.parent, Path()]
        self.form = ""
        self.labels = LabelFiles()

    @cached_property
    def _has_keypoints(self) -> bool:
        return states_keypoints(self.finder.request.description, self.path.parent)

    def entry(self, line: str) -> Entry:
        if start := re.search(r'\s\{\s*"', line):
            self.form = "a list with JSON boxes"
            return Entry(line[: start.start()], self.bases, _json_marks(line[start.start() :]))
        if pair := _IMAGE_THEN_XML.fullmatch(line):
            self.form = "a list of images and VOC files"
            xml = self.finder.find(pair[2], self.bases)
            if xml is None:
                raise YolotinyError(f"{self.path} names {pair[2]}, which is missing. Restore it, or remove its line.")
            return voc_entry(xml, self.bases, pair[1])
        image, marks = _plain_marks(line)
        if marks:
            self.form = "a list with boxes"
        return Entry(image, self.bases, marks)

    def with_own_labels(self, entry: Entry, xml_files: dict[str, Path]) -> Entry:
        """Give an image that is listed alone the boxes of its label file."""
        if xml := xml_files.get(local_path(entry.image).stem) or xml_files.get(entry.image):
            return voc_entry(xml, [*self.bases, *(xml.parent.parent / name for name in ("JPEGImages", "images"))])
        image = self.finder.find(entry.image, entry.bases)
        return entry if image is None else yolo_entry(image, self.labels.of(image), self._has_keypoints)


def _voc_files(listing: Path) -> dict[str, Path]:
    """Return the XML files that a list may stand for: those beside it, or above ImageSets/Main."""
    folder = listing.resolve().parent
    root = folder.parent.parent if folder.name.lower() == "main" else folder
    annotations = child(root, "Annotations")
    return {path.stem: path for path in files_in(annotations, ".xml")} if annotations else {}


def read_list(request: DataLocation) -> Annotations | None:
    """Read a list file."""
    path = request.path
    if path.is_dir():
        return None
    if request.split is not None:
        raise no_split(path, request.split)
    reader = _ListReader(path, Finder(request))
    entries: dict[str, Entry] = {}
    for place, line in content_lines(path):
        try:
            entry = reader.entry(line)
        except (ValueError, KeyError, TypeError):
            raise YolotinyError(
                f"{path}, line {place}: {line[:80]!r} is not a path with boxes as x1,y1,x2,y2,class or as JSON. "
                "Correct it."
            ) from None
        earlier = entries.get(entry.image)
        if earlier and earlier.marks != entry.marks:
            entry = replace(entry, marks=[*earlier.marks, *entry.marks])
        entries[entry.image] = entry
    classes = None if path.name.lower() in NAME_FILES else find_class_list(path.parent)
    if reader.form:
        return Annotations(reader.form, list(entries.values()), classes)
    xml_files = _voc_files(path)
    return Annotations(
        "a list of images", [reader.with_own_labels(entry, xml_files) for entry in entries.values()], classes
    )
