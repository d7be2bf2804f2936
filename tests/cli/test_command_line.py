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


def as_arguments(line):
    words = shlex.split(line, comments=True)
    return ["freeze", *words[1:]] if words[0] == "yolotiny-freeze" else words[1:]


def commands_in(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [as_arguments(line) for line in lines if line.startswith("yolotiny")]


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.e-]*", "0", text).split())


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


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console") or page.name == "python.md"], ids=lambda page: page.name
)
def test_a_pages_commands_run_and_print_what_it_shows(cli, page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("tests").symlink_to(ROOT / "tests")
    for step in "".join(blocks(page, "console")).replace("\\\n", "").split("$ ")[1:]:
        command, *shown = step.splitlines()
        outcome = cli(*as_arguments(command))
        assert outcome.status == (2 if "\nerror:" in step else 1 if "\nFAILED" in step else 0), outcome
        for line in shown:
            assert without_numbers(line) in without_numbers(outcome.out + outcome.err)
    shutil.copy(IMAGES[0], "photo.jpg")
    for code in blocks(page, "python"):
        exec(code, {})
        assert "print(" not in code or "triangle" in capfd.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_uses_only_real_flags_and_links(page):
    for name, *words in commands_in(page):
        assert {word for word in words if word.startswith("--")} <= {
            flag for one in COMMANDS[name].params for flag in one.opts
        }
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or f"#-{anchor}\n" in linked.read_text().lower().replace(" ", "-")
