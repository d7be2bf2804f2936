"""64-bit Arm under QEMU, as a Raspberry Pi 5. Emulation shows results, and nothing about speed."""

import os
import shlex
import sys
from functools import cache

import pytest

import yolotiny
from tests.exporting.faults import WORST, assert_names_each_stage, assert_passes
from tests.helpers import IMAGES, INT8, ROOT, TOOLS
from tests.platforms.building import build_runner
from tests.platforms.models import assert_same_boxes, lines_of, run, succeeded
from tests.sshd import HOST, left_behind, serving
from tests.staging import stage_package

SYSROOT = TOOLS / "arm/sysroot"
LIBRARIES = SYSROOT / "usr/lib/aarch64-linux-gnu"
QEMU = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", str(SYSROOT)]
QEMU += ["-E", f"LD_LIBRARY_PATH={LIBRARIES / 'blas'}:{LIBRARIES / 'lapack'}"]
FEW = IMAGES[:4]


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    """Arm's Python. It takes the script that starts it for its own program, so its children are emulated too."""
    folder = tmp_path_factory.mktemp("arm")
    script = folder / "python"
    path = os.pathsep.join([str(stage_package(folder / "site")), str(TOOLS / "arm/site")])
    command = [*QEMU, "-E", f"PYTHONPATH={path}", "-E", f"PYTHONHOME={SYSROOT / 'usr'}", "-0", str(script)]
    script.write_text(f'#!/bin/sh\nexec {shlex.join([*command, str(SYSROOT / "usr/bin/python3.11")])} "$@"\n')
    script.chmod(0o755)
    assert run(script, "-c", "import platform; print(platform.machine())").stdout == "aarch64\n"
    return script


@pytest.fixture(scope="module")
def python(arm_python):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return lambda *arguments: run(arm_python, *arguments, cwd=arm_python.parent, env=environment)


@pytest.fixture(scope="module")
def detect(export_of, tmp_path_factory):
    @cache
    def program(target):
        return build_runner(
            export_of("shapes", target),
            tmp_path_factory.mktemp("build"),
            f"--toolchain={ROOT / 'tests/platforms/aarch64.cmake'}",
            f"-DCMAKE_PREFIX_PATH={SYSROOT / 'usr'};{TOOLS / 'ncnn-arm'};{TOOLS / 'cpp'}",
            f"-Donnxruntime_LIBRARY={SYSROOT / 'usr/lib/libonnxruntime.so.1'}",
            "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined",
        )

    return lambda target, *arguments: run(*QEMU, program(target), *arguments)


@pytest.mark.parametrize("target", ["onnx", "ncnn"])
@pytest.mark.parametrize("model", ["shapes", "picodet", "centre-size", "class-scores"])
def test_the_cpp_runner_passes(detect, export_of, target, model):
    assert_passes(detect(target, export_of(model, target), "--check"))


@pytest.mark.parametrize("target", ["onnx", "ncnn"])
def test_the_cpp_runner_names_faults(detect, export_of, tmp_path, target):
    folder = export_of("shapes", target)
    assert_names_each_stage(lambda copy: detect(target, copy, "--check"), folder, tmp_path, WORST)


@pytest.mark.parametrize("model", ["shapes", "picodet"])
@pytest.mark.parametrize(
    ("target", "options"),
    [(target, options) for target in ("onnx", "ncnn", "litert") for options in ({}, INT8)]
    + [("ncnn", {"precision": "fp16"})],
    ids=["onnx", "onnx-int8", "ncnn", "ncnn-int8", "litert", "litert-int8", "ncnn-fp16"],
)
def test_run_py_passes(python, export_of, model, target, options):
    assert_passes(python(export_of(model, target, **options) / "run.py", "--check"))


def test_run_py_names_faults(python, export_of, tmp_path):
    folder = export_of("shapes", "ncnn")
    assert_names_each_stage(lambda copy: python(copy / "run.py", "--check"), folder, tmp_path, WORST)


def test_an_arm_device_behind_ssh_tests_and_times_the_finalists(arm_python, bundle_of, tmp_path):
    options = {**INT8, "precision": None, "on": HOST, "on_python": str(arm_python)}
    with serving(tmp_path):
        exported = yolotiny.export_model(bundle_of("shapes"), out=tmp_path / "pi", for_device="raspberry-pi", **options)
    assert [one.number_format for one in exported.candidates if one.timed_on == "device"] == ["fp32", "int8"]
    assert (exported.checks[-1].name, exported.checks[-1].status, left_behind(tmp_path)) == ("device", "pass", [])


def test_a_bundle_from_x86_verifies_and_predicts(python, bundle_of):
    succeeded(python("-m", "yolotiny", "verify", bundle_of("shapes"), "--require", "onnxruntime"))
    child = succeeded(python("-m", "yolotiny", "predict", bundle_of("shapes"), *FEW, "--score", 0.25, "--json"))
    assert_same_boxes(lines_of(child), bundle_of("shapes"), FEW)


def test_what_arm_freezes_and_exports_is_right_on_x86(cli, python, tmp_path):
    succeeded(python("-m", "yolotiny", "freeze", "--weights", "demo", "--onnx", "--out", tmp_path / "b"))
    assert cli("verify", tmp_path / "b", "--require", "paddle").status == 0
    succeeded(python("-m", "yolotiny", "export", tmp_path / "b", "--to", "ncnn", "--out", tmp_path / "e"))
    assert_passes(run(sys.executable, tmp_path / "e/run.py", "--check"))
