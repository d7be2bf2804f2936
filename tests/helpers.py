"""Paths and helpers that tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from yolotiny.bundle.manifest import seal
from yolotiny.support.extras import installed
from yolotiny.support.files import file_sha256

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
SHAPES = DATA / "shapes"
CHECKPOINTS = SHAPES / "checkpoints"
FLUID = CHECKPOINTS / "paddle-1.8"
IMAGES = sorted((SHAPES / "images").iterdir())
LABELS = ("circle", "square", "triangle")
REAL = Path(os.environ.get("YOLOTINY_TEST_DATA", ROOT.parent / "shared/data"))

needs_real_data = pytest.mark.skipif(not REAL.is_dir(), reason="no real weights and data sets: set YOLOTINY_TEST_DATA")
BACKENDS = [
    pytest.param(name, marks=pytest.mark.skipif(not installed(package), reason=f"{package} is not installed"))
    for name, package in {
        "paddle": "paddle",
        "onnxruntime": "onnxruntime",
        "openvino": "openvino",
        "opencv": "cv2",
    }.items()
]

# Every kind of layer, on one channel, with three heads.
EVERYTHING = """
[net]|width=64|height=32|channels=1
[convolutional]|batch_normalize=1|filters=8|size=3|stride=2|pad=1|activation=leaky
[route]|layers=-1|groups=2|group_id=1
[convolutional]|batch_normalize=1|filters=4|groups=4|size=5|pad=1|activation=linear
[shortcut]|from=0|activation=leaky
[convolutional]|filters=12|groups=2|size=3|pad=1|activation=relu
[shortcut]|from=0|activation=linear
[maxpool]|size=2|stride=2
[dropout]|probability=.3
[convolutional]|batch_normalize=1|filters=16|size=3|stride=2|pad=1|activation=linear
[maxpool]|size=2|stride=1
[maxpool]|size=5|stride=1
[route]|layers=-1,-2
[convolutional]|filters=14|size=1|activation=linear
[yolo]|classes=2|num=4|anchors=4,5,8,9,16.5,17,30,20|mask=2,3|scale_x_y=1.2
[route]|layers=-3
[upsample]|stride=2
[route]|layers=-1,6
[convolutional]|filters=7|size=1|activation=linear
[yolo]|classes=2|num=4|anchors=4,5,8,9,16.5,17,30,20|mask=1
[route]|layers=5
[convolutional]|filters=7|size=1|activation=linear
[yolo]|classes=2|num=4|anchors=4,5,8,9,16.5,17,30,20|mask=0
""".replace("|", "\n")


def random_arrays(network, seed=0):
    rng, arrays = np.random.default_rng(seed), {}
    for name, shape in network.shapes(unread=True).items():
        if len(shape) == 4:
            arrays[name] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        else:
            arrays[name] = rng.uniform(0.5, 1.5, shape) if name.endswith(("w_0", "w_2")) else rng.normal(0, 0.3, shape)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def darknet_bytes(arrays, header=(0, 2, 0, 12345, 0)):
    return np.array(header, "<i4").tobytes() + b"".join(array.tobytes() for array in arrays.values())


def assert_heads(run, expected_file):
    expected = np.load(expected_file)
    for number, head in enumerate(run(expected["image"])):
        np.testing.assert_allclose(head, expected[f"head{number}"], rtol=0, atol=1e-3)


def assert_detections(predictor, expected_file, folder):
    for name, expected in json.loads(expected_file.read_text()).items():
        found = predictor(folder / name, score=0.25)
        assert len(found) == len(expected), name
        for entry in expected:
            box = np.clip(entry["box"], 0, [found.width, found.height] * 2)
            near = (np.abs(found.boxes - box).max(1) <= 1.5) & (np.abs(found.scores - entry["score"]) <= 0.01)
            assert (near & (found.labels == entry["label"])).any(), (name, entry)


def reseal(bundle, change=lambda content: None):
    """Make the manifest agree with tampered files, so that only the deeper checks can notice."""
    content = json.loads((bundle / "manifest.json").read_text())
    for name in content["files"]:
        content["files"][name] = {"bytes": (bundle / name).stat().st_size, "sha256": file_sha256(bundle / name)}
    change(content)
    (bundle / "manifest.json").write_text(json.dumps({**content, "sha256": seal(content)}))


def flip_bit(path, share=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * share)] ^= 1
    path.write_bytes(data)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def without(*packages):
    """Code that runs the command line as if these packages were not installed."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages!r})); from yolotiny.cli.main import main; main()"
