"""Pascal VOC: Annotations/*.xml, JPEGImages/ and ImageSets/Main/<split>.txt, or XML files beside their pictures."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from yolotiny.datasets.dataset import Dataset, Sample, child, local_path, names_beside, number
from yolotiny.errors import YolotinyError, gist, some
from yolotiny.support.files import read_bytes
from yolotiny.support.images import list_images
from yolotiny.support.text import clean_name, decode, read_text

_MAX_XML_BYTES = 16 << 20


def annotation_files(folder: Path) -> dict[str, Path]:
    files = sorted((child(folder, "Annotations") or folder).iterdir())
    return {path.stem: path for path in files if path.suffix.lower() == ".xml" and not path.name.startswith(".")}


def splits(folder: Path) -> dict[str, Path]:
    main = child(child(folder, "ImageSets") or folder / "ImageSets", "Main")
    return {path.stem: path for path in sorted(main.glob("*.txt"))} if main else {}


def _parse(path: Path) -> Element:
    data = read_bytes(path, _MAX_XML_BYTES)
    # Editors change the encoding and leave the declaration, so only a declared legacy encoding is believed.
    declared = re.match(rb"<\?xml[^>]*encoding=[\"'](?!utf|UTF)([\w-]+)", data)
    try:
        text = data.decode()
    except UnicodeError:
        text = data.decode(declared[1].decode()) if declared else decode(data, path)
    root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", decode(text.encode(), path)))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not <annotation>")
    return root


def _objects(path: Path) -> tuple[str, list[tuple[list[float], str, int]]]:
    try:
        root = _parse(path)
        found = []
        for entry in root.findall("object"):
            texts = [
                entry.findtext(tag) for tag in ("name", *(f"bndbox/{s}" for s in ("xmin", "ymin", "xmax", "ymax")))
            ]
            if not all(text and text.strip() for text in texts):
                raise ValueError("an object lacks its name or a side of its bndbox")
            difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            found.append(([number(text) for text in texts[1:]], clean_name(texts[0] or ""), int(difficult)))
    except (ParseError, ValueError, LookupError) as error:
        raise YolotinyError(f"{path} is not usable VOC XML: {gist(error)}. Correct or remove it.") from error
    return local_path(root.findtext("filename") or f"{path.stem}.jpg").name, found


def read_voc(folder: Path, images: Path | None, split: str | None) -> Dataset:
    files = annotation_files(folder)
    stems = list(files)
    if split is not None:
        if split not in (known := splits(folder)):
            raise YolotinyError(
                f"{folder} has no split {split!r} in ImageSets/Main. It has: {some(known, 12) or 'none'}."
            )
        stems = list(dict.fromkeys(filter(None, map(str.strip, read_text(known[split], _MAX_XML_BYTES).split("\n")))))
        stems = [stem if stem in files else Path(stem).stem for stem in stems]
        if absent := [stem for stem in stems if stem not in files]:
            raise YolotinyError(
                f"{known[split]} lists pictures with no annotation: {some(absent)}. Add or unlist them."
            )
    home = images or child(folder, "JPEGImages", "images") or folder
    pictures = {path.stem: path for path in list_images(home)}
    annotations = {stem: _objects(files[stem]) for stem in stems}
    used = {name for _, objects in annotations.values() for _, name, _ in objects}
    listed = names_beside(folder) or ()
    names = (*listed, *sorted(used - set(listed)))
    samples = tuple(
        Sample.of(
            pictures.get(stem, home / file),
            [(a, b, c, d, names.index(name), hard) for (a, b, c, d), name, hard in objects],
        )
        for stem, (file, objects) in annotations.items()
    )
    return Dataset(str(folder), names, samples)
