"""Windows' Python and wheels, under Wine. Every path has spaces and Chinese letters, and all output is piped."""

import json
import os
import shutil
import subprocess
import sys
import time

import httpx
import pytest

from tests.cluster.scenarios import wait_until
from tests.exporting.faults import assert_passes
from tests.helpers import AS_SAVED, IMAGES, PICODET, SHAPES, TOOLS
from tests.platforms.models import assert_same_boxes, lines_of, run, succeeded
from tests.staging import stage_package

PYTHON = ["wine", str(TOOLS / "windows/python.exe")]
KEEP_THE_DESKTOP = "import ctypes, time; ctypes.windll.user32.GetDesktopWindow(); print(flush=True); time.sleep(9999)"
BUNDLE = "模型 bundle"
DATA = ("--data", "数据 set/instances.json")


class Windows:
    """A folder to work in, and the means to run Python there."""

    def __init__(self, scratch):
        self.folder = scratch / "用户 name"
        self.folder.mkdir()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG"))}
        environment |= {
            "WINEPREFIX": str(TOOLS / "windows-prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
            "LC_ALL": "C.UTF-8",
            "PYTHONPATH": f"Z:{stage_package(scratch / 'site')}",
        }
        self.options = {"cwd": self.folder, "env": environment}

    def start(self, *command, stdout=subprocess.DEVNULL):
        quiet = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": subprocess.STDOUT}
        return subprocess.Popen(list(map(str, command)), **quiet, **self.options)

    def python(self, *arguments):
        return run(*PYTHON, *arguments, timeout=600, **self.options)

    def __call__(self, *arguments):
        return succeeded(self.python("-m", "yolotiny", *arguments))


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    machine = Windows(tmp_path_factory.mktemp("windows"))
    for command in (["wineboot", "-i"], ["wine", "winecfg", "-v", "win10"], ["wineserver", "-p"]):
        machine.start(*command).wait()
    # Otherwise the first command to need a desktop starts it, and the desktop never closes that command's pipes.
    machine.start(*PYTHON, "-c", KEEP_THE_DESKTOP, stdout=subprocess.PIPE).stdout.readline()
    assert machine.python("-c", "import sys; print(sys.platform)").stdout == "win32\n"
    shutil.copytree(SHAPES / "images", machine.folder / "数据 set/images")
    shutil.copy(SHAPES / "instances.json", machine.folder / "数据 set")
    machine("freeze", "--weights", "demo", "--end-to-end", "--out", BUNDLE)
    yield machine
    machine.start("wineserver", "-k").wait()


def test_freezing_through_paddle_leaves_only_the_bundle_and_linux_verifies_it(cli, windows):
    assert sorted(os.listdir(windows.folder)) == ["数据 set", BUNDLE]
    assert cli("verify", windows.folder / BUNDLE, "--require", "paddle").status == 0


def test_a_paddle_export_is_imported(windows):
    shutil.copytree(PICODET / "export", windows.folder / "导出")
    assert "Wrote 结果:" in windows("freeze", "--weights", "导出", "--onnx", "--out", "结果").stdout


@pytest.mark.parametrize("backend", ["paddle", "onnxruntime", "openvino", "opencv"])
def test_each_backend_predicts(windows, backend):
    lines = lines_of(windows("predict", BUNDLE, "数据 set/images", "--backend", backend, "--score", 0.25, "--json"))
    assert_same_boxes(lines, windows.folder / BUNDLE, score_gap=0.002, pixels=0.1)


@pytest.mark.parametrize("target", ["onnx", "openvino", "ncnn", "litert", "paddledetection"])
def test_each_export_passes_here_and_on_linux(windows, target):
    folder = f"设备 {target}"
    windows("export", BUNDLE, "--to", target, "--out", folder)
    assert_passes(windows.python(f"{folder}/run.py", "--check"))
    assert_passes(run(sys.executable, windows.folder / folder / "run.py", "--check"))


def test_an_error_keeps_its_letters_in_a_pipe(windows):
    child = windows.python("-m", "yolotiny", "predict", BUNDLE, "没有.jpg")
    assert (child.returncode, "没有.jpg" in child.stderr, "Traceback" in child.stderr) == (2, True, False)


def test_images_and_a_video_are_written(windows):
    shutil.copy(AS_SAVED / "video/trimmed.mp4", windows.folder / "视频.mp4")
    windows("predict", BUNDLE, "视频.mp4", "数据 set/images/00.jpg", "--out", "画")
    assert sorted(path.suffix for path in (windows.folder / "画").glob("[!.]*")) == [".jpg", ".jsonl", ".mp4"]


def test_eval_and_optimize(windows):
    windows("optimize", BUNDLE, *DATA)
    result = json.loads(windows("eval", BUNDLE, *DATA, "--precision", "fp32", "--report", "报告.html", "--json").stdout)
    assert (result["ap"], result["ap50"]) == pytest.approx((0.896, 1), abs=0.002)


def test_a_short_training(windows):
    result = json.loads(windows("train", *DATA, "--weights", "demo", "--epochs", 1, "--out", "训练", "--json").stdout)
    assert result["best"]["value"] > 0.5


def test_the_server_answers(windows):
    def answer():
        time.sleep(1)
        try:
            return httpx.post(
                "http://127.0.0.1:8000/predict", content=IMAGES[0].read_bytes(), trust_env=False, timeout=60
            )
        except httpx.ConnectError:
            assert server.poll() is None
            return None

    server = windows.start(*PYTHON, "-m", "yolotiny", "serve", BUNDLE, "--precision", "fp32")
    try:
        assert_same_boxes([wait_until(answer).json()], windows.folder / BUNDLE, IMAGES[:1])
    finally:
        server.kill()
