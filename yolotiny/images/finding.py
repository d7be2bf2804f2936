"""Tell image files from others, and find them in a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from yolotiny.errors import YolotinyError, log
from yolotiny.files.disk import PathLike

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
    | {".heic", ".heif", ".hif", ".avif"}
)
# Marks the folder of a `predict` run that has not ended, which is no part of the results around it.
UNFINISHED = ".yolotiny-unfinished"
JPEG_START = b"\xff\xd8\xff"
# What follows the first four bytes of a file.
HEIC_MARKS = tuple(
    b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
)
_AVIF_MARKS = (b"ftypavif", b"ftypavis")


def is_image_file(path: Path) -> bool:
    """Say whether a file is an image, by its suffix or else by its first bytes."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            head = file.read(12)
    except OSError:
        return False
    return head.startswith((JPEG_START, b"\x89PNG")) or head[4:] in (*HEIC_MARKS, *_AVIF_MARKS)


def folders_to_enter(parent: str, names: list[str]) -> list[str]:
    """Leave out the hidden folders, and those of unfinished runs."""
    visible = (name for name in names if not name.startswith((".", "__MACOSX")))
    return [name for name in visible if not os.path.exists(os.path.join(parent, name, UNFINISHED))]


def _warn_of_folder(folder: str, why: str) -> None:
    log.warning("The folder %s was not read: %s.", folder, why)


def list_files(folder: PathLike, skip_folder: Callable[[str, str], None] = _warn_of_folder) -> list[Path]:
    """Return the files at any depth, sorted, without hidden ones. `skip_folder` hears of each folder not read."""

    def walk() -> Iterator[Path]:
        for parent, children, names in os.walk(folder, onerror=unreadable):
            children[:] = folders_to_enter(parent, children)
            for link in filter(os.path.islink, (os.path.join(parent, child) for child in children)):
                skip_folder(link, "it is a link")
            yield from (Path(parent, name) for name in names if not name.startswith("."))

    def unreadable(error: OSError) -> None:
        if os.path.isdir(error.filename):
            skip_folder(error.filename, str(error.strerror))

    return sorted(path for path in walk() if path.is_file() or path.is_symlink())


def list_images(folder: PathLike) -> list[Path]:
    """Return the images at any depth under `folder`, sorted, leaving out hidden files and folders."""
    return list(filter(is_image_file, list_files(folder)))


def find_images(folder: PathLike) -> list[Path]:
    """Return the images under `folder`, or refuse a folder that has none."""
    paths = list_images(folder)
    if not paths:
        raise YolotinyError(f"{folder} is not a folder with images in it. Give a few like those it was trained on.")
    return paths
