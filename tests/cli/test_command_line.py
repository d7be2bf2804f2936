import shlex

import pytest
import typer.main

from tests.helpers import FLUID, python
from yolotiny.cli.commands import COMMANDS_BY_JOB
from yolotiny.cli.main import build_app

COMMANDS = typer.main.get_command(build_app()).commands
HEAVY = "{'paddle', 'onnxruntime', 'openvino', 'ray', 'nncf', 'cv2', 'onnx'}"


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", FLUID / "frozen-combined"]])
def test_help_and_inspect_import_no_framework(arguments):
    code = f"import atexit, sys; atexit.register(lambda: print({HEAVY} & sys.modules.keys())); "
    child = python("-c", code + "from yolotiny.cli.main import main; main()", *arguments)
    assert (child.returncode, child.stdout.splitlines()[-1]) == (0, "set()")


def test_usage_reporting_is_off_before_a_framework_loads():
    code = "import os, sys; from yolotiny.extras import require; require('openvino'); require('nncf'); "
    code += "print([name for name, m in sys.modules.items() if m and name.startswith('openvino_telemetry')], "
    assert python("-c", code + "os.environ['ORT_DISABLE_TELEMETRY'])").stdout.splitlines()[-1] == "[] 1"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(cli, name):
    assert cli(name, "--help").status == 0
    assert all(one.help for one in COMMANDS[name].params)


@pytest.mark.parametrize("command", [one for job in COMMANDS_BY_JOB.values() for one in job], ids=lambda one: one.name)
def test_help_gives_each_command_an_example_that_parses(cli, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert command.example in cli("--help").out
    assert f"Example: {command.example}" in cli(command.name, "--help").out
    assert COMMANDS[command.name].make_context(command.name, shlex.split(command.arguments)).params


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_a_switch_shows_no_type(cli, words):
    assert "bool" not in cli(*words, "--help").out.lower()


def test_older_spellings_of_flags_mean_the_same_and_stay_in_help(cli):
    def parsed(*flags):
        return COMMANDS["eval"].make_context("eval", ["bundle", "--data", "d", *flags]).params

    assert parsed("--precision", "int8", "--score", "0.1") == parsed("--number-format", "int8", "--ap-cutoff", "0.1")
    assert parsed("--number-format", "int8") != parsed()
    assert {"--precision", "--score"} <= set(cli("eval", "--help").out.replace(",", " ").split())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[verify]]\nmin-ap50 = 0.5", "[verify], in single brackets"),
        ("[verfy]\nmin-ap50 = 0.5", "unknown table [verfy]"),
        (r'data = "C:\Users\me\val.json"', r"data = 'C:\Users\me\val.json'"),
        # This one is valid TOML, with a tab in the name.
        ("[verify]\n" + r'data = "sets\test.json"', "single quotes"),
    ],
)
def test_a_slip_in_a_config_is_named_with_its_cure(cli, tmp_path, text, words):
    (tmp_path / "y.toml").write_text(text)
    cli("verify", "--config", tmp_path / "y.toml").refused("y.toml", words)
