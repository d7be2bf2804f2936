"""What `predict` reads: images, folders, globs, video files, cameras and streams."""

import glob
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.formats.kinds import DEMO
from yolotiny.predicting.tally import Tally
from yolotiny.predicting.video.containers import is_video_file
from yolotiny.predicting.video.live import live_address, live_label
from yolotiny.support.files import packaged
from yolotiny.support.image_files import is_image_file, list_files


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


def _expand(given: str, results: Path | None, tally: Tally) -> list[tuple[Path, Path]]:
    """List each file, with its path below the folder or the fixed part of the pattern. The rest is tallied."""
    path = packaged(DEMO) if given == DEMO else Path(given)
    is_folder = os.path.isdir(path)
    if is_folder:
        root = path
        files = list_files(path, lambda folder, why: tally.skip("folder", "not entered", example=f"{folder}: {why}"))
    elif os.path.lexists(path) or not glob.has_magic(given):
        return [(path, Path(path.name))]
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        files = [Path(name) for name in sorted(glob.glob(given, recursive=True)) if not os.path.isdir(name)]
    found = []
    for file in (file for file in files if not (results and file.resolve().is_relative_to(results))):
        is_image = is_image_file(file)
        if is_image or (not is_folder and is_video_file(file)):
            found.append((file, file.relative_to(root)))
        elif is_video_file(file):
            tally.skip(
                "video", "in a folder, where only images are taken: name it, or use a pattern", example=file.name
            )
        elif given != DEMO:
            tally.skip("file", "of a kind that is not read", example=file.suffix.lower() or file.name)
    if not found:
        left_out = f" Skipped {tally.skipped}." if tally.skipped else ""
        raise YolotinyError(f"{given} holds or matches no images.{left_out} Check the path.")
    return found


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


def find_sources(given: Sequence[str], out: str | None, tally: Tally) -> list[InputSource]:
    """Expand the command line's sources, leaving out whatever lies in the output folder."""
    sources: dict[str, InputSource] = {}
    names = _Names()
    results = Path(out).resolve() if out else None
    for entry in given:
        if (address := live_address(entry)) is not None:
            name = f"camera-{address}" if isinstance(address, int) else "stream"
            sources[entry] = InputSource(live_label(address), names.take(name), is_image=False, live=address)
            continue
        if results and Path(entry).resolve().is_relative_to(results):
            raise YolotinyError(f"{entry} is inside --out {out}, where it could be overwritten. Choose another --out.")
        for path, relative in _expand(entry, results, tally):
            if str(path) in sources:
                continue
            stem = "/".join(part for part in (*relative.parent.parts, relative.stem[:200]) if part != "..")
            sources[str(path)] = InputSource(str(path), names.take(stem), is_image=not is_video_file(path))
    return list(sources.values())


def parse_shard(text: str) -> tuple[int, int]:
    """Read `I/N`."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise YolotinyError(f"--shard cannot be {text!r}. Give I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def shard_of(source: InputSource, count: int) -> int:
    """Return a source's shard, by a hash of its relative name: neither added files nor another mount move it."""
    return int.from_bytes(hashlib.sha256(os.fsencode(source.name)).digest()[:8], "big") % count
