"""`export --on`, against a real sshd on loopback. tests/platforms/test_arm.py puts an Arm Python behind it."""

import shlex
import sys

import pytest

from tests.helpers import SHAPES, check_named
from tests.isolation import needs_namespace
from tests.sshd import HOST, left_behind, needs_sshd, serving

pytestmark = [needs_namespace, needs_sshd]
FLAGS = ("--for", "raspberry-pi", "--size", 256, "--data", SHAPES / "instances.json", "--max-drop", 0.1)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    with serving(folder):
        yield folder


def python_that(folder, for_int8):
    """A Python on the device that first runs a line of shell, when it is given the script of an int8 export."""
    script = folder / "a python; of $ours"
    is_int8 = """grep -qs '"precision": "int8"' "${2%run.py}export.json\""""
    script.write_text(f'#!/bin/sh\nif {is_int8}; then {for_int8}; fi\nexec {shlex.quote(sys.executable)} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(
    ("for_int8", "wanted", "timed_there"),
    [
        ('[ "$3" = --time ] && echo 9e9 images per second && exit', "int8", ["fp32", "int8"]),
        ('[ "$3" = --time ] && echo 0.01 images per second && exit', "fp32", ["fp32", "int8"]),
        ('echo damage >>"${2%run.py}model.bin"', "fp32", ["fp32"]),
    ],
    ids=["int8 is faster there", "int8 is slower there", "int8 fails there"],
)
def test_the_device_decides_and_keeps_nothing(cli, bundle, device, tmp_path, for_int8, wanted, timed_there):
    on = ("--on", HOST, "--on-python", python_that(tmp_path, for_int8))
    outcome = cli("export", bundle, *FLAGS, *on, "--out", tmp_path / "e", "--json")
    candidates = outcome.json["candidates"]
    assert [one["number_format"] for one in candidates if one["chosen"]] == [wanted]
    assert [one["number_format"] for one in candidates if one["timed_on"] == "device"] == timed_there
    assert "every stage is right" in check_named(outcome, "device")["detail"]
    assert ("int8: fail in the network" in outcome.err) == ("int8" not in timed_there)
    assert left_behind(device) == []
    assert not any(HOST.encode() in file.read_bytes() for file in (tmp_path / "e").glob("*.*") if file.suffix != ".py")


@pytest.mark.usefixtures("device")
def test_a_device_that_cannot_run_it_is_refused_before_any_work(cli, bundle, tmp_path):
    export = ("export", bundle, *FLAGS, "--out", tmp_path / "e")
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    bare.chmod(0o755)
    cli(*export, "--on", "closed").refused("Connection refused", "ssh closed")
    cli(*export, "--on=-oProxyCommand=false").refused("--on cannot be")
    cli(*export, "--on", HOST, "--on-python", "python9").refused("python9", "--on-python")
    cli(*export, "--on", HOST, "--on-python", bare).refused("pip install numpy opencv-python-headless ncnn")
    assert not (tmp_path / "e").exists()
