"""Run each command once, as installed in this environment. Those whose packages it lacks are skipped."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from tests.helpers import AS_SAVED, DATA, FLUID, IMAGES, PICODET, REPORTED, ROOT, SHAPES
from yolotiny.cli.commands import COMMANDS_BY_JOB
from yolotiny.extras import installed

COCO = ("--data", SHAPES / "instances.json")
ONE_EPOCH = ("--epochs", 1, "--size", 64, "--out", "run")
# Each command line, what it must print, and the packages that it needs.
CASES = [
    (("--help",), "freeze", ()),
    (("freeze", "--weights", FLUID / "folder", "--end-to-end"), "end_to_end.pdmodel", ("paddle",)),
    (("freeze", "--weights", DATA / "picodet-xs.onnx", "--onnx-only"), "pass    source graph", ("onnxruntime",)),
    (("freeze", "--weights", PICODET / "export", "--onnx"), "pass    source graph", ("paddle",)),
    (("inspect", "demo"), "Fits paddle-tiny", ()),
    (("convert", FLUID / "folder", "--out", "tiny.safetensors"), "tiny.safetensors", ()),
    (("diagnose", "demo-bundle", *COCO), "Nothing to change", ()),
    (("verify", "demo-bundle", *COCO, "--min-ap50", 0.99, "--junit", "verify.xml"), "PASSED", ()),
    (("eval", "demo-bundle", *COCO, "--report", "eval.html"), "AP 0.896, AP50 1.000", ()),
    (("compare", "demo-bundle", "demo-bundle", *COCO, "--report", "compare.html"), "Verdict: unclear", ()),
    (("predict", "demo-bundle", IMAGES[0], "--out", "out", "--format", "images,voc,csv"), "1 triangle, 1 circle", ()),
    (("predict", "demo-bundle", AS_SAVED / "video/trimmed.mp4", "--out", "out"), "frame 19", ()),
    (("predict", "demo-bundle", REPORTED / "heic-in-folder/photos"), "b.heic: 1", ("pi_heif",)),
    (("features", "demo-bundle", IMAGES[0], "--out", "features.png"), "Wrote features.png", ()),
    (("bench", "demo-bundle", "--runs", 2), "opencv", ()),
    (
        ("export", "demo-bundle", "--to", "onnx", "--number-format", "int8", *COCO, "--max-drop", 0.1, "--out", "e"),
        "11 of its 13 convolutions in integers",
        ("nncf",),
    ),
    (("optimize", "demo-bundle", *COCO, "--max-drop", 0.1), "\nint8  ", ("nncf",)),
    (("slim", "demo-bundle", *COCO, "--minutes", 0.1, "--max-drop", 0.3, "--out", "slim"), "FLOP", ("paddle",)),
    (("export", "demo-bundle", "--to", "onnx", "--out", "e"), "every stage is right", ("onnxruntime",)),
    (("export", "demo-bundle", "--to", "openvino", "--out", "e"), "every stage is right", ("openvino",)),
    (("export", "demo-bundle", "--to", "ncnn", "--out", "e"), "every stage is right", ("ncnn",)),
    (("export", "demo-bundle", "--to", "litert", "--out", "e"), "every stage is right", ("ai_edge_litert",)),
    (("deploy", "demo-bundle", "--target", "docker", "--out", "docker"), "docker build", ()),
    (("train", *COCO, "--weights", "demo", *ONE_EPOCH), "Next: yolotiny-freeze", ("paddle",)),
    (("pretrain", "--data", DATA / "shape-classes", *ONE_EPOCH), "Next: yolotiny convert", ("paddle",)),
]
SCRIPTS = Path(sys.executable).parent


def run(*arguments, cwd):
    child = subprocess.run([SCRIPTS / "yolotiny", *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert (child.returncode, "Traceback" in child.stderr) == (0, False), child.stdout + child.stderr
    return child.stdout


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    run("freeze", "--weights", "demo", "--onnx-only", "--out", "demo-bundle", cwd=folder)
    return folder


def test_no_command_is_left_out():
    names = {command.name for commands in COMMANDS_BY_JOB.values() for command in commands}
    assert names - {line[0] for line, *_ in CASES} == {"serve"}


@pytest.mark.parametrize(("line", "printed", "packages"), CASES, ids=[str(line[0]) for line, *_ in CASES])
def test_a_command_runs(frozen, tmp_path, line, printed, packages):
    if lacking := [name for name in packages if not installed(name)]:
        pytest.skip(f"{lacking[0]} is not installed")
    assert printed in run(*line, cwd=shutil.copytree(frozen, tmp_path / "work"))


@pytest.mark.skipif(not installed("paddle"), reason="paddle is not installed")
def test_the_readmes_example_runs(tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    lines = [line[2:] for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("$ ")]
    environment = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-ec", "\n".join(lines)], cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines()[-1].startswith("PASSED")
    assert "triangle" in subprocess.check_output([sys.executable, "fast/run.py", IMAGES[0]], cwd=tmp_path, text=True)


@pytest.mark.skipif(not installed("uvicorn"), reason="uvicorn is not installed")
def test_serve_answers(frozen):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([SCRIPTS / "yolotiny", "serve", "demo-bundle", "--port", str(port)], cwd=frozen) as server:
        try:
            answer = None
            for _ in range(300):
                try:
                    answer = json.load(
                        urllib.request.urlopen(f"http://127.0.0.1:{port}/predict", IMAGES[0].read_bytes())
                    )
                    break
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.2)
            assert b"/predict" in urllib.request.urlopen(f"http://127.0.0.1:{port}/docs").read()
        finally:
            server.terminate()
    assert [one["label"] for one in answer["detections"]] == ["triangle", "circle"]
