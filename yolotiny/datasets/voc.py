"""Pascal VOC: Annotations/*.xml, JPEGImages/ and ImageSets/Main/<split>.txt, or XML files beside their images."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from yolotiny.datasets.annotations import (
    Annotations,
    DataLocation,
    Entry,
    Mark,
    child,
    content_lines,
    files_in,
    local_path,
    no_split,
    number,
    split_names,
    stated_size,
)
from yolotiny.datasets.class_lists import find_class_list
from yolotiny.errors import YolotinyError, gist, some
from yolotiny.files.text import clean_name, read_text

_MAX_XML_BYTES = 16 << 20
_SIDES = ("xmin", "ymin", "xmax", "ymax")


def _parse(path: Path) -> Element:
    # Editors change the encoding and leave the declaration, so that is not believed.
    root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", read_text(path, _MAX_XML_BYTES)))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not <annotation>")
    return root


def _mark(element: Element) -> Mark:
    name = clean_name(element.findtext("name") or "")
    sides = [(element.findtext(f"bndbox/{side}") or "").strip() for side in _SIDES]
    if not name or not all(sides):
        raise ValueError("an object lacks its name or a side of its bndbox")
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Mark([number(side) for side in sides], name, difficult)


def voc_entry(path: Path, bases: Sequence[Path], image: str | None = None) -> Entry:
    """Read one XML file. Unless a `image` is given, that is the one with the file's stem or the one that it names."""
    try:
        root = _parse(path)
        marks = [_mark(element) for element in root.findall("object")]
    except (ParseError, ValueError) as error:
        raise YolotinyError(f"{path} is not usable VOC XML: {gist(error)}. Correct or remove it.") from error
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    if image:
        return Entry(image, bases, marks, size)
    return Entry(
        root.findtext("path") or root.findtext("filename") or f"{path.stem}.jpg", bases, marks, size, file=path
    )


def _split_files(folder: Path, files: list[Path], split: str) -> list[Path] | None:
    main = child(child(folder, "ImageSets") or folder / "ImageSets", "Main")
    if main is None:
        return None
    listing = child(main, *(f"{name}.txt" for name in split_names(split)))
    if listing is None:
        raise no_split(folder, split, [path.stem for path in files_in(main, ".txt")])
    by_stem = {path.stem: path for path in files}
    stems = dict.fromkeys(line if line in by_stem else local_path(line).stem for _, line in content_lines(listing))
    if absent := [stem for stem in stems if stem not in by_stem]:
        raise YolotinyError(f"{listing} lists images with no annotation: {some(absent)}. Add or unlist them.")
    return [by_stem[stem] for stem in stems]


def read_voc(request: DataLocation) -> Annotations | None:
    """Read a VOC folder."""
    folder = request.path
    own = child(folder, "Annotations")
    files: list[Path] | None = files_in(own, ".xml", deep=True) if own else files_in(folder, ".xml")
    if files and request.split is not None:
        files = _split_files(folder, files, request.split)
    if not files:
        return None
    # The user may have pointed at Annotations/ itself. Otherwise, images above belong to another data set.
    inside = child(folder, "JPEGImages", "images")
    homes = [inside, folder, None if inside else child(folder / "..", "JPEGImages", "images")]
    bases = [home for home in homes if home]
    return Annotations("Pascal VOC", [voc_entry(path, bases) for path in files], find_class_list(folder))
