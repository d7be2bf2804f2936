"""What `predict` reads: images, folders, globs, video files, cameras and streams."""

import glob
import hashlib
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from yolotiny.datasets.prediction_folders import MARKER
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import packaged
from yolotiny.files.private_paths import path_to_store, stored_path
from yolotiny.formats.kinds import DEMO
from yolotiny.images.finding import is_image_file, list_files, list_images
from yolotiny.predicting.tally import Tally
from yolotiny.predicting.video.containers import is_video_file
from yolotiny.predicting.video.live import live_address, live_label


@dataclass(frozen=True)
class InputSource:
    """One thing to detect in."""

    # As results name it: the path, camera:N, or a URL without its password.
    label: str
    # Where its own output files go, relative to the output folder, without an extension. No two sources share one.
    name: str
    is_image: bool
    # A camera's number or a stream's URL.
    live: int | str | None = None
    # The folder that the user named, or the fixed part of the pattern.
    root: Path | None = None

    @property
    def stored_label(self) -> str:
        """The label as the files in `--out` hold it."""
        return self.label if self.live is not None else path_to_store(self.label, self.root)


def source_key(label: str) -> str:
    """Return what is equal for all the ways in which a source may be named, here and in stored results."""
    return os.path.abspath(stored_path(label))


def _has_own_demo_images() -> bool:
    """Say whether the user has images in a folder `demo` here, other than results."""
    return not Path(DEMO, MARKER).exists() and bool(list_images(DEMO))


def _expand(given: str, results: Path | None, tally: Tally) -> tuple[Path, list[Path]]:
    """Return the folder or the fixed part of the pattern, and the files in it to read. The rest is tallied."""
    is_built_in = given == DEMO and not _has_own_demo_images()
    path = packaged(DEMO) if is_built_in else Path(given)
    is_folder = os.path.isdir(path)
    if is_folder:
        root = path
        files = list_files(path, lambda folder, why: tally.skip("folder", "not entered", example=f"{folder}: {why}"))
    elif os.path.lexists(path) or not glob.has_magic(given):
        return path.parent, [path]
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        files = [Path(name) for name in sorted(glob.glob(given, recursive=True)) if not os.path.isdir(name)]
    found = []
    for file in (file for file in files if not (results and file.resolve().is_relative_to(results))):
        is_image = is_image_file(file)
        if is_image or (not is_folder and is_video_file(file)):
            found.append(file)
        elif is_video_file(file):
            tally.skip(
                "video", "in a folder, where only images are taken: name it, or use a pattern", example=file.name
            )
        elif not is_built_in:
            tally.skip("file", "of a kind that is not read", example=file.suffix.lower() or file.name)
    if not found:
        left_out = f" Skipped {tally.skipped}." if tally.skipped else ""
        raise YolotinyError(f"{given} holds or matches no images.{left_out} Check the path.")
    return root, found


class _Names:
    """Hands out names that differ even where letter case does not count."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        # The last number tried for each stem, so that many equal stems take linear time.
        self._counts: Counter[str] = Counter()

    def take(self, stem: str) -> str:
        key = stem.casefold()
        while True:
            self._counts[key] += 1
            name = stem if self._counts[key] == 1 else f"{stem}-{self._counts[key]}"
            if name.casefold() not in self._taken:
                self._taken.add(name.casefold())
                return name


def _told_apart(sources: list[InputSource]) -> list[InputSource]:
    """Number the streams that have one label, as those of a recorder do, whose URLs differ only after the `?`."""
    counts = Counter(source.label for source in sources)
    numbers = defaultdict[str, Iterator[int]](lambda: itertools.count(1))
    return [
        source if counts[source.label] == 1 else replace(source, label=f"{source.label}#{next(numbers[source.label])}")
        for source in sources
    ]


def find_sources(given: Sequence[str], out: str | None, tally: Tally) -> list[InputSource]:
    """Expand the command line's sources, leaving out whatever lies in the output folder."""
    sources: dict[int | str, InputSource] = {}
    names = _Names()
    results = Path(out).resolve() if out else None
    for entry in given:
        if (address := live_address(entry)) is not None:
            name = f"camera-{address}" if isinstance(address, int) else "stream"
            if address not in sources:
                sources[address] = InputSource(live_label(address), names.take(name), is_image=False, live=address)
            continue
        if results and Path(entry).resolve().is_relative_to(results) and (entry != DEMO or _has_own_demo_images()):
            raise YolotinyError(f"{entry} is inside --out {out}, where it could be overwritten. Choose another --out.")
        root, paths = _expand(entry, results, tally)
        for path in paths:
            if (key := os.path.abspath(path)) in sources:
                continue
            relative = path.relative_to(root)
            stem = "/".join(part for part in (*relative.parent.parts, relative.stem[:200]) if part != "..")
            sources[key] = InputSource(str(path), names.take(stem), is_image=not is_video_file(path), root=root)
    return _told_apart(list(sources.values()))


def parse_shard(text: str) -> tuple[int, int]:
    """Read `I/N`."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise YolotinyError(f"--shard cannot be {text!r}. Give I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def shard_of(source: InputSource, count: int) -> int:
    """Return a source's shard, by a hash of its relative name: neither added files nor another mount move it."""
    return int.from_bytes(hashlib.sha256(os.fsencode(source.name)).digest()[:8], "big") % count
