"""Kill each command that writes, fill the disk under it, and run it twice at once. No earlier file may be torn.

`make test` tries one seed. `make test-interruptions` tries more, and the slow commands.
"""

import csv
import gc
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image

import yolotiny
from tests.helpers import AS_SAVED, FLUID, IMAGES, SHAPES, snapshot
from yolotiny.extras import require
from yolotiny.predicting.results.result_files import ResultFiles
from yolotiny.training.loading import load_batches

SEEDS = range(int(os.environ.get("YOLOTINY_TEST_SEEDS", "1")))
QUICK = ["predict", "convert", "freeze"]
SLOW = ["export", "deploy", "features", "optimize", "slim", "train"]
DATA = ("--data", SHAPES / "instances.json")


def command(name, bundle, folder, again):
    """Return a command line that writes below `folder`. The second run's results differ from the first's."""
    out = ("--out", folder / "out")
    score = ("--score", 0.9 if again else 0.5)
    sources = (*IMAGES[:12], AS_SAVED / "video/trimmed.mp4")
    arguments = {
        "predict": (bundle, *sources, *out, *score, "--format", "images,csv,coco,voc", "--backend", "onnxruntime"),
        "convert": (FLUID / "single-bare", "--out", folder / "out.safetensors", *(["--backbone"] if again else [])),
        "freeze": ("--weights", "demo", "--onnx-only", "--size", 64, *out, *score),
        "export": (bundle, "--to", "onnx", *out, "--size", 96 if again else 128),
        "deploy": (bundle, "--target", "docker", *out),
        "features": (bundle, IMAGES[again], "--out", folder / "out.png"),
        "optimize": (folder / "out", *DATA, "--backend", "onnxruntime", "--max-drop", 0.1),
        "slim": (bundle, *DATA, *out, "--minutes", 0, "--max-drop", 0.3),
        "train": ("--weights", "demo", *DATA, *out, "--epochs", 4, "--size", 96, "--resume"),
    }
    return [sys.executable, "-m", "yolotiny", name, *map(str, arguments[name])]


def assert_whole(name, folder):
    """Every visible file reads to its end, and a folder that records its files' hashes has just those files."""
    out = folder / "out"
    if name in ("freeze", "optimize", "slim"):
        assert yolotiny.verify(out).passed
    elif name == "deploy":
        assert yolotiny.verify(out / "bundle").passed
    elif name == "export":
        assert subprocess.run([sys.executable, "-B", out / "run.py", "--check"], check=False).returncode == 0
    readers = {
        ".json": lambda path: json.loads(path.read_bytes()),
        ".jsonl": lambda path: [json.loads(line) for line in path.read_text().splitlines()],
        ".csv": lambda path: len({len(row) for row in csv.reader(path.read_text().splitlines())}) == 1,
        ".xml": lambda path: len(ElementTree.parse(path).getroot()),
        ".jpg": lambda path: Image.open(path).tobytes(),
        ".png": lambda path: Image.open(path).tobytes(),
        ".mp4": lambda path: list(av.open(path).decode(video=0)),
        ".safetensors": yolotiny.read_checkpoint,
    }
    files = [
        path for path in folder.rglob("*") if "/." not in f"/{path.relative_to(folder)}" and path.suffix in readers
    ]
    assert files
    for path in files:
        assert readers[path.suffix](path), path


def start(line, **options):
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def finished(child):
    errors = child.communicate(timeout=300)[1]
    assert "Traceback" not in errors
    return child.returncode, errors


def wait_for_writing(child, folder):
    """Wait until the command holds its lock. Before that it only imports and reads."""
    while child.poll() is None and not any(folder.rglob(".*.yolotiny-lock")):
        time.sleep(0.002)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", QUICK + SLOW * (len(SEEDS) > 1))
def test_earlier_files_stay_whole(name, seed, letterboxed, tmp_path):
    chance = random.Random(seed)
    first, second = (command(name, letterboxed, tmp_path, again) for again in (False, True))
    if name == "optimize":
        yolotiny.freeze("demo", tmp_path / "out", onnx_only=True)
    child = start(first)
    wait_for_writing(child, tmp_path)
    began = time.monotonic()
    assert finished(child)[0] == 0
    seconds = time.monotonic() - began
    for number in (signal.SIGTERM, signal.SIGKILL):
        if name == "train":
            # A finished run has nothing left to write, so it is put back to its start.
            (tmp_path / "out/last.safetensors").unlink(missing_ok=True)
        child = start(second)
        wait_for_writing(child, tmp_path)
        time.sleep(chance.uniform(0, 0.7) * seconds)
        child.send_signal(number)
        assert finished(child)[0] in (0, 128 + number, -number)
        assert_whole(name, tmp_path)
    limit = chance.randrange(500, 5000)
    status, errors = finished(
        start(second, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    )
    assert (status in (1, 2), "error: " in errors) == (True, True), errors
    assert_whole(name, tmp_path)
    for status, errors in [finished(child) for child in [start(first), start(second)]]:
        # `slim` times its result, which a busy machine can show as no faster.
        assert status == 0 or (status == 1 and "ran no faster here" in errors), errors
    assert_whole(name, tmp_path)
    assert not list(tmp_path.rglob("*yolotiny-[dl]*"))
    if name == "predict":
        assert (tmp_path / "out/detections.jsonl").read_text().count("\n") == 12 + 20


@pytest.mark.parametrize(
    "where",
    [
        "type('Doomed', (), {'__del__': lambda _: stop()})()",
        "try: stop()\n  except KeyboardInterrupt: raise ImportError",
    ],
    ids=["in a finalizer", "in a library that reports its own error"],
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_is_not_lost(where, number):
    code = f"""
import signal, time
from yolotiny.cli.stopping import stopping_on_signals
signal.signal(signal.SIGINT, signal.default_int_handler)
def stop(): signal.raise_signal({int(number)})
with stopping_on_signals():
  {where}
  for _ in range(1000): time.sleep(0.01)
"""
    assert finished(start([sys.executable, "-c", code])) == (128 + number, "")


def test_a_signal_during_an_import_is_not_taken_for_a_broken_install(stopping_signal, tmp_path, monkeypatch):
    code = f"""
import signal
try: signal.raise_signal({int(stopping_signal)})
except KeyboardInterrupt: raise ImportError("initialization failed")
"""
    name = f"library_{stopping_signal.name}"
    (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        require(name)


@pytest.mark.parametrize("step", ["save_classes", "save_tables"], ids=["before the first row", "after the last"])
def test_a_signal_leaves_the_new_results_whole_and_no_old_one(
    step, stopping_signal, cli, bundle, tmp_path, monkeypatch
):
    def predict(image, out):
        return cli("predict", bundle, image, "--out", out, "--format", "coco,csv,yolo", "--backend", "onnxruntime")

    def interrupted(*arguments):
        signal.raise_signal(stopping_signal)
        whole_step(*arguments)

    assert predict(IMAGES[1], tmp_path / "clean").status == 0
    assert predict(IMAGES[0], tmp_path / "stopped").status == 0
    whole_step = getattr(ResultFiles, step)
    monkeypatch.setattr(ResultFiles, step, interrupted)
    assert predict(IMAGES[1], tmp_path / "stopped").status == 128 + stopping_signal
    assert snapshot(tmp_path / "stopped") == snapshot(tmp_path / "clean")


def test_a_signal_while_the_training_workers_start_leaves_no_traceback(stopping_signal, monkeypatch):
    def interrupted(workers):
        signal.raise_signal(stopping_signal)
        start_workers(workers)

    loader = require("paddle").io.dataloader.dataloader_iter._DataLoaderIterMultiProcess
    start_workers = loader._init_workers
    monkeypatch.setattr(loader, "_init_workers", interrupted)
    errors_in_finalizers = []
    monkeypatch.setattr(sys, "unraisablehook", errors_in_finalizers.append)
    with pytest.raises(KeyboardInterrupt):
        next(load_batches(lambda index, _: (np.zeros(1), np.array(index)), [[0, 1]], epoch=0, workers=1))
    gc.collect()
    assert errors_in_finalizers == []
