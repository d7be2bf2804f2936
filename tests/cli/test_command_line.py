import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main

from tests.helpers import FLUID, IMAGES, ROOT, python
from yolotiny.cli.main import build_app

COMMANDS = typer.main.get_command(build_app()).commands
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HEAVY = "{'paddle', 'onnxruntime', 'openvino', 'ray', 'nncf', 'cv2', 'onnx'}"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_in(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    found = [shlex.split(line, comments=True) for line in lines if line.startswith("yolotiny")]
    return [["freeze", *words[1:]] if words[0] == "yolotiny-freeze" else words[1:] for words in found]


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", FLUID / "frozen-combined"]])
def test_help_and_inspect_import_no_framework(arguments):
    code = f"import atexit, sys; atexit.register(lambda: print({HEAVY} & sys.modules.keys())); "
    child = python("-c", code + "from yolotiny.cli.main import main; main()", *arguments)
    assert (child.returncode, child.stdout.splitlines()[-1]) == (0, "set()")


def test_usage_reporting_is_off_before_a_framework_loads():
    code = "import os, sys; from yolotiny.support.extras import require; require('openvino'); require('nncf'); "
    code += "print([name for name, m in sys.modules.items() if m and name.startswith('openvino_telemetry')], "
    assert python("-c", code + "os.environ['ORT_DISABLE_TELEMETRY'])").stdout.splitlines()[-1] == "[] 1"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(cli, name):
    assert cli(name, "--help").status == 0
    assert all(one.help for one in COMMANDS[name].params)


def test_the_readmes_commands_and_the_python_examples_run(cli, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert [cli(*words).status for words in commands_in(PAGES[0])] == [0, 0, 0]
    assert len(list(Path("pictures").glob("*.jpg"))) == 3
    shutil.copy(IMAGES[0], "photo.jpg")
    for page in (PAGES[0], ROOT / "docs/python.md"):
        exec(blocks(page, "python")[0], {})
        assert "triangle" in capfd.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_uses_only_real_flags_and_links(page):
    for name, *words in commands_in(page):
        assert {word for word in words if word.startswith("--")} <= {
            flag for one in COMMANDS[name].params for flag in one.opts
        }
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in linked.read_text().lower()
