"""`run.py` as a program and as a module."""

import ast
import re
import shutil
from functools import partial

import cv2
import numpy as np
import pytest

import yolotiny
from tests.exporting.sources import DEMANDS, VIDEO
from tests.helpers import IMAGES, python
from tests.platforms.models import lines_of, succeeded
from yolotiny.exporting.targets.one_script import one_script, without_annotations
from yolotiny.exporting.targets.runner_files import run_script
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.formats.cfg.presets import built_in


@pytest.fixture(scope="module")
def export(bundle, tmp_path_factory):
    out = tmp_path_factory.mktemp("script") / "the-export"
    yolotiny.export_model(bundle, "onnx", out)
    return out


@pytest.fixture
def detect(export):
    return partial(python, "-B", export / "run.py")


@pytest.mark.parametrize("holds", DEMANDS)
def test_it_takes_what_predict_takes(detect, export, tmp_path, holds):
    holds(detect, export, tmp_path)


def test_it_draws_what_predict_would_and_replaces_no_file(detect, export, tmp_path):
    mine = tmp_path / IMAGES[0].name
    mine.write_text("mine")
    succeeded(detect(IMAGES[0], VIDEO, "--draw", tmp_path, "--every", 2, "--max-frames", 5))
    assert mine.read_text() == "mine"
    expected = cv2.imencode(".jpg", yolotiny.Predictor(export)(IMAGES[0]).plot(IMAGES[0]))[1]
    drawn = cv2.imread(str(tmp_path / f"{mine.stem}-2.jpg"))
    assert np.abs(drawn.astype(int) - cv2.imdecode(expected, cv2.IMREAD_COLOR)).mean() < 0.1
    assert cv2.VideoCapture(str(tmp_path / VIDEO.name)).get(cv2.CAP_PROP_FRAME_COUNT) == 5


def test_a_pattern_is_expanded_and_an_empty_folder_is_named(detect, tmp_path):
    assert [line["source"] for line in lines_of(detect(IMAGES[0].parent / "0[12].jpg"))] == [
        str(IMAGES[0].with_name(name)) for name in ("01.jpg", "02.jpg")
    ]
    child = detect(tmp_path)
    assert (child.returncode, child.stderr) == (2, f"error: {tmp_path} holds or matches no images. Check the path.\n")


def test_the_readmes_five_lines_import_it(export):
    (example,) = re.findall(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)
    shutil.copy(IMAGES[0], export.parent / "photo.jpg")
    more = f"print(len(list(detector.stream({str(VIDEO)!r}))))"
    found, frames = map(
        ast.literal_eval, succeeded(python("-B", "-c", example + more, cwd=export.parent)).stdout.splitlines()
    )
    predictor = yolotiny.Predictor(export)
    assert (len(example.splitlines()), frames) == (5, len(list(predictor.video(VIDEO))))
    assert [one["label"] for one in found] == predictor(IMAGES[0]).labels.tolist()


def test_pixels_are_not_held_unless_they_are_drawn(export):
    code = "import sys, run; print(*(one.pixels for one in run.Detector().results(sys.argv[1:], [])))"
    assert succeeded(python("-B", "-c", code, *IMAGES[:2], cwd=export)).stdout.split() == ["None", "None"]


def test_openvino_names_its_devices_where_one_is_missing(bundle, tmp_path):
    yolotiny.export_model(bundle, "openvino", tmp_path / "e")
    child = python("-B", tmp_path / "e/run.py", "--device", "npu.7", IMAGES[0])
    assert (child.returncode, "no device NPU.7, only CPU" in child.stderr) == (2, True)


@pytest.mark.parametrize("target", TARGETS)
def test_each_script_is_python_3_6_and_has_every_name_that_it_uses(target, tmp_path):
    for number, head in enumerate([built_in("yolov3-tiny").layout.first_head, None]):
        script = run_script(TARGETS[target], head)
        ast.parse(script, feature_version=(3, 6))
        assert not re.search(r"^\s*(from|import) yolotiny|strict=|removes", script, re.MULTILINE)
        (tmp_path / f"run_{number}.py").write_text(script)
    pytest.importorskip("ruff")
    succeeded(python("-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path))


def test_annotations_go_and_all_else_stays():
    source = "def f(a: list[int], b: int = 1) -> dict[str, int]:\n    # Why.\n    c: int = 2\n    return {'a: b': c}\n"
    assert without_annotations(source) == "def f(a, b=1):\n    # Why.\n    c = 2\n    return {'a: b': c}\n"


def test_two_definitions_of_one_name_cannot_be_joined():
    main = '"""Main."""\nfrom yolotiny.a import one\nfrom yolotiny.b import two\nif True:\n    one(two)\n'
    sources = {f"yolotiny.{home}": f'"""A."""\n_N = 1\n{name} = _N\n' for home, name in [("a", "one"), ("b", "two")]}
    with pytest.raises(AssertionError, match="both define _N"):
        one_script({"main": main}, "main", sources.get)
