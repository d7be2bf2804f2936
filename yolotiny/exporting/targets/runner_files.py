"""Put the programs that run an export into its folder. Their sources are in export/."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from yolotiny.exporting.targets.one_script import one_script
from yolotiny.exporting.targets.target import Runner, Target
from yolotiny.files.disk import packaged
from yolotiny.files.templates import TEMPLATES, filled
from yolotiny.spec.heads.head import Head
from yolotiny.spec.heads.in_scripts import decoding_source

_WITHOUT_HEADS = '''"""This model's graph decodes its boxes itself."""

Arrays = None
Head = None
'''


def _part(name: str) -> str:
    return packaged(f"python/{name}.py", TEMPLATES).read_text(encoding="utf-8")


def _own_source(module: str) -> str:
    found = find_spec(module)
    assert found and found.origin
    return Path(found.origin).read_text(encoding="utf-8")


def _head_part(head: Head) -> str:
    decoding, array_operations = decoding_source(head)
    return filled("head.py", head=head, decoding=decoding, array_operations=array_operations)


def run_script(target: Target, head: Head | None) -> str:
    """Return `run.py`, with the target's way to load a model and the head's own decoding."""
    parts = {
        "settings": _part("settings"),
        "runtime": _part(f"runtimes/{target.name}"),
        "shared": _part("runtimes/shared"),
        "head": _head_part(head) if head else _WITHOUT_HEADS,
        **{name: _part(name) for name in ("detecting", "images", "self_test", "sources", "drawings", "run")},
    }
    return one_script(parts, "run", _own_source)


def copy_runner(runner: Runner, folder: Path) -> None:
    """Copy a runner's sources into a folder of its name. They are the same for every model."""
    (folder / runner).mkdir()
    for file in packaged(runner, TEMPLATES).glob("*.*"):
        if file.is_file() and file.name != "package-lock.json":
            shutil.copyfile(file, folder / runner / file.name)
