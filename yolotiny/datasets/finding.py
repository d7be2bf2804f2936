"""Find the files that annotations name, though their paths are often from another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from yolotiny.datasets.annotations import DataLocation, Entry, children, local_path
from yolotiny.errors import YolotinyError, some
from yolotiny.files.text import clean_name
from yolotiny.images.finding import IMAGE_SUFFIXES, folders_to_enter

MAX_FILES_SEARCHED = 2_000_000
# Label Studio puts eight hex digits before the name of each file that is uploaded.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
# The folders in which annotations lie apart from their images, so that the search must start above them.
_ANNOTATION_FOLDERS = ("annotations", "labels", "imagesets", "main")

_Parts = tuple[str, ...]


def _key(name: str) -> str:
    return _UPLOAD_PREFIX.sub("", clean_name(name).casefold())


def _ends(parts: _Parts) -> list[_Parts]:
    """List a path's ends, the longest first."""
    keys = (*(clean_name(part).casefold() for part in parts[:-1]), _key(parts[-1]))
    return [keys[start:] for start in range(len(keys))]


class Finder:
    """Looks where a path points, and failing that for the file whose path ends in the same way for longest."""

    def __init__(self, request: DataLocation) -> None:
        self.request = request
        root = (request.path if request.path.is_dir() else request.path.parent).resolve()
        while root.name.lower() in _ANNOTATION_FOLDERS:
            root = root.parent
        self._roots = [root, *([request.images] if request.images else [])]
        self._stems: dict[Path, dict[str, str]] = {}

    @cached_property
    def _by_end(self) -> dict[_Parts, list[str]]:
        index: dict[_Parts, list[str]] = defaultdict(list)
        seen: set[str] = set()
        for root in map(os.path.abspath, self._roots):
            for parent, folders, names in os.walk(root):
                folders[:] = folders_to_enter(parent, folders)
                above = Path(parent).relative_to(Path(root).parent).parts
                for name in names:
                    if (path := os.path.join(parent, name)) not in seen:
                        seen.add(path)
                        for end in _ends((*above, name)):
                            index[end].append(path)
                if len(seen) > MAX_FILES_SEARCHED:
                    raise YolotinyError(
                        f"{root} holds more than {MAX_FILES_SEARCHED:,} files to search. "
                        "Move the data set into a folder of its own."
                    )
        return index

    def _by_its_end(self, written: Path) -> Path | None:
        for end in _ends(written.parts) if written.name else ():
            found = self._by_end.get(end, [])
            if len(found) > 1 and self.request.images:
                found = [path for path in found if Path(path).is_relative_to(os.path.abspath(self.request.images))]
            if len(found) > 1:
                raise YolotinyError(
                    f"{self.request.path} names {written}, which is ambiguous: it may be {some(sorted(found), 3)}. "
                    "Give the folder of its images with --images."
                )
            if found:
                return Path(found[0])
        return None

    def _where_it_points(self, written: Path, bases: Sequence[Path]) -> Path | None:
        images = self.request.images
        places = [base / written for base in ([images, *bases] if images else bases)]
        if written.is_absolute():
            places.append(written)
        elif images:
            places.append(images / written.name)
        return next((place for place in places if os.path.isfile(place)), None)

    def find(self, text: str, bases: Sequence[Path]) -> Path | None:
        """Return the file that a written path means, or None if there is none."""
        written = local_path(text)
        return self._where_it_points(written, bases) or self._by_its_end(written)

    def _with_same_stem(self, file: Path, bases: Sequence[Path]) -> Path | None:
        """Return the image that has the stem of its annotation file. People rename both, and leave the content."""
        for base in [self.request.images] if self.request.images else bases:
            if base not in self._stems:
                names = sorted(os.listdir(base)) if base.is_dir() else []
                images = (name for name in names if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES)
                self._stems[base] = {os.path.splitext(name)[0]: name for name in images}
            if name := self._stems[base].get(file.stem):
                return base / name
        return None

    def images_of(self, entries: Sequence[Entry]) -> list[Path | None]:
        """Return each entry's image, or None for one that is missing."""
        written = [local_path(entry.image) for entry in entries]
        found = [
            (entry.file and self._with_same_stem(entry.file, entry.bases)) or self._where_it_points(path, entry.bases)
            for entry, path in zip(entries, written, strict=True)
        ]
        # Where a folder was found as written, a namesake in another, such as another split's, is not the image.
        homes = {path.parent: image.parent for path, image in zip(written, found, strict=True) if image}
        listed = cache(children)
        for place, path in enumerate(written):
            if found[place] is None and path.parent in homes:
                name = listed(homes[path.parent]).get(path.name.lower())
                found[place] = homes[path.parent] / name if name else None
            elif found[place] is None:
                found[place] = self._by_its_end(path)
        return found
