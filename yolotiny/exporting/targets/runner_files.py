"""Put the programs that run an export into its folder. Their sources are in export/."""

import shutil
from pathlib import Path

from yolotiny.exporting.targets.target import Runner, Target
from yolotiny.files.disk import packaged
from yolotiny.files.templates import TEMPLATES, filled
from yolotiny.spec.heads.head import Head
from yolotiny.spec.heads.in_scripts import decoding_source

# `run.py` must be one file. So the text of what these lines would import takes their place, further down.
_STAND_INS = "\nfrom head import Arrays, Head\nfrom runtime import load_model\n"
_LOADER = "def load_model("
_AFTER_LOADER = "def read_image("
_AFTER_HEAD = "def decode("
_AFTER_DECODING = "def overlaps("
_CALL = '    if EXPORT["output_kind"] == "heads":\n        outputs = decode(outputs)\n'
_FILES = {
    Runner.CPP: ("CMakeLists.txt", "main.cpp", "yolotiny.hpp"),
    Runner.WEB: ("check.mjs", "index.html", "package.json", "yolotiny.mjs"),
}


def _source(name: str) -> str:
    return packaged(f"python/{name}.py", TEMPLATES).read_text(encoding="utf-8")


def run_script(target: Target, head: Head | None) -> str:
    """Return `run.py`, with the target's way to load a model and the head's own decoding."""
    # What the loader's file imports at its top, `run.py` imports too.
    loader = _LOADER + _source(f"runtimes/{target.name}").partition(_LOADER)[2]
    script = _source("run").replace(_STAND_INS, "")
    script = script.replace(_AFTER_LOADER, f"{loader}\n\n{_AFTER_LOADER}")
    if head is None:
        # The graph decodes, so nothing calls `decode`.
        return script[: script.index(_AFTER_HEAD)] + script[script.index(_AFTER_DECODING) :].replace(_CALL, "")
    decoding, array_operations = decoding_source(head)
    classes = filled("head.py", decoding=decoding, array_operations=array_operations)
    return script.replace(_AFTER_HEAD, f"{classes}\n\n{_AFTER_HEAD}")


def copy_runner(runner: Runner, folder: Path) -> None:
    """Copy a runner's sources into a folder of its name. They are the same for every model."""
    (folder / runner).mkdir()
    for name in _FILES[runner]:
        shutil.copyfile(packaged(f"{runner}/{name}", TEMPLATES), folder / runner / name)
