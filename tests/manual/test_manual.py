"""The README, the manual and the example work as they are written, and so does the last release's manual."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer.main

from tests.compatibility.record_manual import RELEASED, examples
from tests.helpers import IMAGES, ROOT, SHAPES
from tests.isolation import isolated, needs_namespace
from yolotiny.cli.main import build_app

COMMANDS = typer.main.get_command(build_app()).commands
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A released page whose examples are still today's is run as today's.
TODAYS_EXAMPLES = {examples(page.read_text()) for page in PAGES}
RELEASED_PAGES = [page for page in sorted(RELEASED.glob("*.md")) if page.read_text() not in TODAYS_EXAMPLES]
# `make test-install` runs these.
INSTALLING = "pip install"
# Private words, and the stored key that keeps one.
PRIVATE_WORDS = (
    r"(?<![a-z])(pictures?|cards?|judg[a-z]+|recovery|misfits?|oddit[a-z]+|habits?|prove[dns]?|proofs?|as[ _]shipped)"
    r"(?![a-z])|hole or huge"
)
KEPT_SPELLINGS = "judged_by"
# What the released manual shows and is no longer printed, each with its step in the changelog.
NO_LONGER_PRINTED = (
    "Nothing to change.",
    "These settings were not tested, or the images did not settle them",
    "The confidence threshold of 0.025 is meant for measuring AP.",
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def as_arguments(line):
    words = shlex.split(line, comments=True)
    return ["freeze", *words[1:]] if words[0] == "yolotiny-freeze" else words[1:]


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


def runnable_lines(page):
    return [line for line in shell_lines(page) if "# needs" not in line and not line.startswith(INSTALLING)]


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.e-]*", "0", text).split())


def page_id(page):
    return f"released {page.name}" if page in RELEASED_PAGES else page.name


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES + RELEASED_PAGES)), ids=page_id)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tests").symlink_to(ROOT / "tests")
    return tmp_path


def run_python(page):
    """Run each block, and any test that it defines."""
    for code in blocks(page, "python"):
        names = {}
        exec(code, names)
        for name in names:
            if name.startswith("test_"):
                names[name]()


def shapes_in_first_image():
    coco = json.loads((SHAPES / "instances.json").read_text())
    return sum(one["image_id"] == coco["images"][0]["id"] for one in coco["annotations"])


@pages_with(lambda page: blocks(page, "console") or blocks(page, "python"))
def test_a_pages_commands_and_code_run_and_print_what_it_shows(cli, page, clone, capfd):
    Path("yolotiny.toml").write_text("".join(blocks(page, "toml")))
    for step in "".join(blocks(page, "console")).replace("\\\n", "").split("$ ")[1:]:
        command, *shown = step.splitlines()
        outcome = cli(*as_arguments(command))
        assert outcome.status == (2 if "\nerror:" in step else 1 if "\nFAILED" in step else 0), outcome
        for line in shown:
            if page in RELEASED_PAGES and line.startswith(NO_LONGER_PRINTED):
                continue
            assert without_numbers(line) in without_numbers(outcome.out + outcome.err)
    for block in blocks(page, "json"):
        shown = json.loads(block)
        (real,) = cli("predict", "bundle", IMAGES[0], "--json").lines
        assert (shown.keys(), shown["detections"][0].keys()) == (real.keys(), real["detections"][0].keys())
    run_python(page)
    printed = capfd.readouterr().out
    assert "print(" not in "".join(blocks(page, "python")) or "triangle" in printed
    if "LineZone" in page.read_text():
        assert f"{shapes_in_first_image()} objects crossed to the left, and 0 to the right" in printed


@needs_namespace
@pytest.mark.manual_shell
@pages_with(runnable_lines)
def test_a_pages_shell_lines_run(page, clone):
    script = "\n".join(runnable_lines(page))
    start = "import subprocess, sys; subprocess.run(['bash', '-ec', sys.argv[1]], check=True)"
    printed = isolated("-c", start, script, cwd=clone)
    assert "curl" not in script or '"triangle"' in printed
    assert all((clone / out).exists() for out in re.findall(r"--out (\S+)", script))


@pytest.mark.parametrize(
    "page", [*PAGES, *RELEASED_PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=page_id
)
def test_a_page_uses_only_real_flags_links_and_kinds_of_block(page):
    text = page.read_text()
    assert set(re.findall(r"^```(\w*)", text, re.MULTILINE)[::2]) <= {"console", "python", "sh", "toml", "json"}
    for name, *words in (as_arguments(line) for line in shell_lines(page) if line.startswith("yolotiny")):
        assert {word for word in words if word.startswith("--")} <= {
            flag for one in COMMANDS[name].params for flag in one.opts
        }
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or f"#-{anchor}\n" in linked.read_text().lower().replace("?", "").replace(" ", "-")


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 16_000


def test_the_product_uses_the_fields_words():
    files = [*PAGES, *(ROOT / "yolotiny").rglob("*.py"), *(ROOT / "yolotiny").rglob("*.j2")]
    files += [path for path in (ROOT / "export").rglob("*.*") if path.suffix != ".pyc"]
    found = {path: re.search(PRIVATE_WORDS, re.sub(KEPT_SPELLINGS, "", path.read_text()), re.I) for path in files}
    assert {path: match[0] for path, match in found.items() if match} == {}


def test_the_example_does_the_whole_job(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["whole_job.py", "demo", str(SHAPES / "instances.json"), str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/whole_job.py"), run_name="__main__")
    kinds = re.findall(r"^<(\w+): ", capfd.readouterr().out, re.MULTILINE)
    assert kinds == ["Frozen", "Evaluation", "Optimization", "Comparison", "Exported"]
    assert (tmp_path / "bundle/model.int8.onnx").is_file()
    assert (tmp_path / "export/model.onnx").is_file()
