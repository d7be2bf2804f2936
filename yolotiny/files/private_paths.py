"""Keep the folders above the working folder, which often hold a person's name, out of the files that we write."""

import hashlib
import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike, cache_folder, write_file

_STAND_IN = re.compile(r"folder-[0-9a-f]{10}(?=[\\/]|$)")
# The folders that this process has given a stand-in.
_STOOD_IN_FOR: dict[str, str] = {}
_PATH_IN_TEXT = re.compile(r"""(?<![^\s"'(\[=])(?:/|\.\.[\\/]|[A-Za-z]:[\\/]|\\\\)""")
_NEXT_FOLDER = re.compile(r"[^\\/\n]{0,255}[\\/]")


def _within(path: str, folder: str) -> str | None:
    """Return an absolute path from `folder` on, if it lies there."""
    start = os.path.join(folder, "")
    is_within = os.path.normcase(os.path.join(path, "")).startswith(os.path.normcase(start))
    return (path[len(start) :] or ".") if is_within else None


def _is_private(folder: str) -> bool:
    """Say whether a folder's own name may be a person's."""
    return any(_within(own, folder) for own in (os.getcwd(), os.path.expanduser("~")))


@lru_cache(maxsize=4096)
def _stand_in(folder: str) -> str:
    """Name a folder by a hash, and note in the user's cache which folder that is."""
    name = f"folder-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:10]}"
    _STOOD_IN_FOR[name] = folder
    # Without the note, a later command only has to be told the folder again.
    with suppress(YolotinyError):
        write_file(cache_folder() / "folders" / name, os.fsencode(folder))
    return name


def path_to_store(path: PathLike, root: PathLike | None = None) -> str:
    """Spell a path for a file that we write. `stored_path` reads it back.

    One in the working folder is relative to that. Any other is kept from `root` on, which is by default its own folder,
    and what lies above becomes a stand-in such as `folder-3fa2c1d07e`.
    """
    absolute = os.path.abspath(path)
    if relative := _within(absolute, os.getcwd()):
        return relative
    kept = os.path.dirname(absolute) if root is None else os.path.abspath(root)
    if _is_private(absolute):
        return _stand_in(absolute)
    hidden = kept if _is_private(kept) else os.path.dirname(kept)
    below = _within(absolute, hidden)
    return os.path.join(_stand_in(hidden), below) if below else path_to_store(absolute)


def last_parts(path: Path, count: int) -> str:
    """Spell the end of a path for people, without any folder whose name may be a person's."""
    folders = takewhile(lambda folder: not _is_private(str(folder)), Path(os.path.abspath(path)).parents)
    return "/".join([*[folder.name for folder in islice(folders, count - 1)][::-1], path.name])


def anchored_path(path: PathLike, root: PathLike | None = None) -> str:
    """Spell a path as `path_to_store` does, but so that it is found from any working folder."""
    relative = _within(os.path.abspath(path), os.getcwd())
    return str(Path(_stand_in(os.getcwd()), relative)) if relative else path_to_store(path, root)


def stored_path(text: str) -> str:
    """Put back the folder that a stand-in hides. Where this user's cache does not know it, try the working folder."""
    if not (stand_in := _STAND_IN.match(text)):
        return text
    name = stand_in[0]
    below = text[stand_in.end() + 1 :]
    if name not in _STOOD_IN_FOR:
        try:
            _STOOD_IN_FOR[name] = os.fsdecode((cache_folder() / "folders" / name).read_bytes())
        except OSError:
            return below if os.path.exists(below) else text
    return str(Path(_STOOD_IN_FOR[name], below))


def is_hidden(text: str) -> bool:
    """Say whether a path starts with a stand-in."""
    return _STAND_IN.match(text) is not None


def _folders_end(text: str, start: int) -> int:
    """Return where the existing folders end that start here. Their names may hold spaces, so the disk is asked."""
    end = start
    while (part := _NEXT_FOLDER.match(text, end)) and os.path.isdir(text[start : part.end()]):
        end = part.end()
    last = re.match(r"[\w-]+(\.[\w-]+)*", text[end : end + 255])
    is_home = last and _is_private(os.path.abspath(text[start : end + last.end()]))
    return end + last.end() if last and is_home else end


def without_private_folders(text: str) -> str:
    """Shorten each path in a text for people: to a relative one in the working folder, and else to its last names."""
    pieces = []
    done = 0
    for start in (match.start() for match in _PATH_IN_TEXT.finditer(text)):
        if start < done or not (folders := text[start : _folders_end(text, start)]).strip("\\/"):
            continue
        absolute = os.path.abspath(folders)
        outside = "..." if _is_private(absolute) else os.path.join("...", os.path.basename(absolute))
        relative = _within(absolute, os.getcwd()) or outside
        is_followed = folders.endswith(("/", "\\"))
        pieces += [text[done:start], os.path.join(relative, "").removeprefix(f".{os.sep}") if is_followed else relative]
        done = start + len(folders)
    return "".join([*pieces, text[done:]])
