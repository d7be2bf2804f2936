"""Put the programs that run an export into its folder. Their sources are in export/."""

import re
import shutil
from pathlib import Path

from yolotiny.boxes import overlaps_any
from yolotiny.exporting.targets.target import Runner, Target
from yolotiny.files.disk import packaged
from yolotiny.files.templates import TEMPLATES, filled
from yolotiny.images.jpeg import reduction
from yolotiny.runtimes.openvino.float_kernels import dequantizes_while_loading
from yolotiny.spec.heads.head import Head
from yolotiny.spec.heads.in_scripts import decoding_source, plain_source

# `run.py` must be one file. So the text of what these lines would import takes their place, further down.
_STAND_INS = (
    "\nfrom head import Arrays, Head\nfrom runtime import load_model\nfrom shared import overlaps_any, reduction\n"
)
_LOADER = "def load_model("
_AFTER_LOADER = "def read_bytes("
_AFTER_HEAD = "def decode("
_AFTER_DECODING = "def overlaps("
_CALL = '    if EXPORT["output_kind"] == "heads":\n        outputs = decode(outputs, float(thresholds.min()))\n'
_FILES = {
    Runner.CPP: ("CMakeLists.txt", "main.cpp", "yolotiny.hpp"),
    Runner.WEB: ("check.mjs", "index.html", "package.json", "yolotiny.mjs"),
}


def _source(name: str) -> str:
    return packaged(f"python/{name}.py", TEMPLATES).read_text(encoding="utf-8")


def _shared_functions() -> dict[str, str]:
    """Return the sources of what a script may import from `shared`: the loaders' helpers, and the product's own."""
    helpers = _source("runtimes/shared").split("\n\n\n")[1:]
    copied = plain_source(overlaps_any), plain_source(reduction), plain_source(dequantizes_while_loading)
    return {re.findall(r"def (\w+)", text)[0]: text.strip() for text in (*helpers, *copied)}


def _with_imports(script: str) -> str:
    """Import just those modules of the standard library that differ from script to script, and that this one uses."""
    modules = "".join(f"import {name}\n" for name in ("math", "threading") if f"{name}." in script)
    imports = re.findall(r"^import \w+\n", script.partition("\nfrom ")[0] + "\n", re.MULTILINE)
    return script.replace("".join(imports), "".join(sorted([*imports, *modules.splitlines(keepends=True)])))


def run_script(target: Target, head: Head | None) -> str:
    """Return `run.py`, with the target's way to load a model and the head's own decoding."""
    script = _source("run").replace(_STAND_INS, "")
    loader = _LOADER + _source(f"runtimes/{target.name}").partition(_LOADER)[2]
    shared = [text for name, text in _shared_functions().items() if f"{name}(" in script + loader]
    script = script.replace(_AFTER_LOADER, "\n\n\n".join([*shared, loader.strip(), _AFTER_LOADER]))
    if head is None:
        # The graph decodes, so nothing calls `decode`.
        script = script[: script.index(_AFTER_HEAD)] + script[script.index(_AFTER_DECODING) :].replace(_CALL, "")
    else:
        decoding, array_operations = decoding_source(head)
        classes = filled("head.py", head=head, decoding=decoding, array_operations=array_operations)
        script = script.replace(_AFTER_HEAD, f"{classes}\n\n{_AFTER_HEAD}")
    return _with_imports(script)


def copy_runner(runner: Runner, folder: Path) -> None:
    """Copy a runner's sources into a folder of its name. They are the same for every model."""
    (folder / runner).mkdir()
    for name in _FILES[runner]:
        shutil.copyfile(packaged(f"{runner}/{name}", TEMPLATES), folder / runner / name)
