"""Recognise images by the ends of their paths, which may be from another machine or lack their extensions."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from yolotiny.datasets.annotations import local_path
from yolotiny.files.text import clean_name
from yolotiny.images.finding import IMAGE_SUFFIXES

# A path backwards: the name without its extension, and then each folder.
_Key = tuple[str, ...]


def _key_and_suffix(path: str | Path) -> tuple[_Key, str]:
    *folders, name = Path(clean_name(str(local_path(str(path)))).casefold()).parts or ("",)
    stem, suffix = os.path.splitext(name)
    return ((stem, *folders[::-1]), suffix) if suffix in IMAGE_SUFFIXES else ((name, *folders[::-1]), "")


def closeness(first: str | Path, second: str | Path) -> tuple[int, bool]:
    """Count the parts in which two paths end alike, and say whether their extensions agree."""
    (one, suffix), (other, other_suffix) = map(_key_and_suffix, (first, second))
    alike = takewhile(lambda parts: parts[0] == parts[1], zip(one, other, strict=False))
    return len(list(alike)), suffix == other_suffix


class PathIndex:
    """Some paths, known by their places."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self._suffixes = []
        self._by_end: dict[_Key, list[int]] = defaultdict(list)
        keys = []
        for place, path in enumerate(paths):
            key, suffix = _key_and_suffix(os.path.abspath(path))
            keys.append(key)
            self._suffixes.append(suffix)
            self._by_end[key[:1]].append(place)
        # Folders matter only where names repeat.
        for place, key in enumerate(keys):
            for length in range(2, len(key) + 1) if len(self._by_end[key[:1]]) > 1 else ():
                self._by_end[key[:length]].append(place)

    def nearest(self, written: str | Path) -> list[int]:
        """Return the places of the paths that end like `written` for longest. There are none if its name is unknown."""
        key, suffix = _key_and_suffix(written)
        ends = (key[:length] for length in range(len(key), 0, -1))
        places = next((self._by_end[end] for end in ends if end in self._by_end), [])
        return [place for place in places if self._suffixes[place] == suffix] or places
