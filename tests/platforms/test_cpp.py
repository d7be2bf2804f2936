"""The C++ runner on this machine, under the address and undefined-behaviour sanitizers."""

import os
import shutil
import sys
from functools import cache, partial

import numpy as np
import pytest
from PIL import Image

from tests.exporting.faults import WORST, assert_names_each_stage, assert_passes, edited
from tests.exporting.sources import DEMANDS, VIDEO
from tests.helpers import IMAGES, INT8, TOOLS, needs_real_data
from tests.platforms.building import NATIVE, build_runner
from tests.platforms.models import (
    EVERY_MODEL,
    GRAPH_MODELS,
    MAIN_MODELS,
    OTHER_ENDS,
    assert_keeps_bccds_accuracy,
    assert_same_boxes,
    lines_of,
    named,
    run,
    succeeded,
)

# Under the sanitizers, GCC 12 sees uninitialised values in its own <regex>.
SANITIZED = "-fsanitize=address,undefined -fno-sanitize-recover=all -Wno-maybe-uninitialized"
each_target = pytest.mark.parametrize("target", ["onnx", "ncnn"])


@pytest.fixture(scope="module")
def detect(export_of, tmp_path_factory):
    """The sources are the same for every model, so one program serves all exports to a target."""
    known_leaks = tmp_path_factory.mktemp("leaks") / "known"
    # ONNX Runtime loses 32 bytes, once, as it looks at the processor.
    known_leaks.write_text("leak:cpuinfo_x86_linux_init\n")
    environment = {**os.environ, "LSAN_OPTIONS": f"suppressions={known_leaks}:print_suppressions=0"}
    # So does the library through which OpenCV looks for photo cameras.
    environment["OPENCV_VIDEOIO_PRIORITY_GPHOTO2"] = "0"

    @cache
    def program(target):
        return build_runner(export_of("shapes", target), tmp_path_factory.mktemp("build"), NATIVE, flags=SANITIZED)

    def call(target, *arguments):
        child = run(program(target), *arguments, errors="replace", env=environment)
        assert "Sanitizer" not in child.stderr and "runtime error" not in child.stderr, child.stderr[:6000]
        return child

    return call


def test_it_builds_and_passes_its_self_test(export_of, tmp_path):
    options = f"-DCMAKE_PREFIX_PATH={TOOLS / 'cpp-alone'}", "-DCMAKE_BUILD_TYPE=None"
    program = build_runner(export_of("shapes"), tmp_path, *options)
    assert_passes(run(program, export_of("shapes"), "--check"))
    assert len(lines_of(succeeded(run(program, export_of("shapes"), VIDEO, "--max-frames", 3)))) == 3


@each_target
@pytest.mark.parametrize("model", EVERY_MODEL)
def test_every_kind_of_head_passes(detect, export_of, target, model):
    assert_passes(detect(target, export_of(model, target), "--check"))


@pytest.mark.parametrize("model", GRAPH_MODELS)
def test_a_model_without_a_network_passes(detect, export_of, model):
    assert_passes(detect("onnx", export_of(model), "--check"))


@pytest.mark.parametrize("options", OTHER_ENDS, ids=lambda options: next(iter(options.values())))
def test_other_outputs_and_precisions_pass(detect, export_of, options):
    assert_passes(detect("onnx", export_of("class-scores", **options), "--check"))


@each_target
@pytest.mark.parametrize("options", [INT8, {"precision": "fp32+trim+reduced"}], ids=["int8", "shortcuts"])
def test_a_tuned_export_gives_the_lines_of_run_py(detect, export_of, tmp_path, target, options):
    export = export_of("class-scores", target, runner="cpp", **options)
    assert_passes(detect(target, export, "--check"))
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(IMAGES[1]).resize((1600, 1200)).save(tmp_path / "turned.jpg", exif=turned)
    images = [*IMAGES[:6], tmp_path / "turned.jpg"]
    ours, scripts = detect(target, export, *images), run(sys.executable, "-B", export / "run.py", *images)
    for line, wanted in zip(lines_of(succeeded(ours)), lines_of(succeeded(scripts)), strict=True):
        boxes = [[one["box"] for one in either["detections"]] for either in (line, wanted)]
        np.testing.assert_allclose(*boxes, atol=0.01 * wanted["width"])


@each_target
def test_each_fault_is_named(detect, export_of, tmp_path, target):
    assert_names_each_stage(lambda folder: detect(target, folder, "--check"), export_of("shapes", target), tmp_path)


@each_target
@pytest.mark.parametrize("model", MAIN_MODELS)
def test_the_worst_faults_are_named_for_each_model(detect, export_of, tmp_path, target, model):
    assert_names_each_stage(lambda folder: detect(target, folder, "--check"), export_of(model, target), tmp_path, WORST)


@each_target
def test_its_lines_are_the_predictors_whatever_the_labels(detect, export_of, bundle_of, target):
    child = succeeded(detect(target, export_of("odd-labels", target), "--score", 0.25, *IMAGES))
    assert_same_boxes(lines_of(child), bundle_of("odd-labels"), score_gap=0.002, pixels=0.1)


@needs_real_data
@each_target
def test_it_keeps_bccds_accuracy(detect, export_of, bundle_of, tmp_path, target):
    assert_keeps_bccds_accuracy(partial(detect, target, export_of("bccd", target)), bundle_of("bccd"), tmp_path)


def test_odd_and_bad_images(detect, export_of, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "dot.png")
    Image.new("RGBA", (3000, 2)).save(tmp_path / "line.png")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("no image")
    images = [tmp_path / name for name in ("dot.png", "line.png", "empty.jpg", "text.jpg", "none.jpg")]
    child = detect("onnx", export_of("class-scores"), *images)
    assert (child.returncode, ["error" in line for line in lines_of(child)]) == (2, [False] * 2 + [True] * 3)


@pytest.mark.parametrize("model", named("picodet", "centre-size", "squared-sizes", "one-class"))
@pytest.mark.parametrize(("target", "outputs"), [("onnx", "split"), ("ncnn", "ultralytics")])
def test_outputs_for_other_software_pass(detect, export_of, model, target, outputs):
    assert_passes(detect(target, export_of(model, target, outputs=outputs), "--check"))


@pytest.mark.parametrize("holds", DEMANDS)
def test_it_takes_what_predict_takes(detect, export_of, tmp_path, holds):
    holds(partial(detect, "onnx", export_of("shapes")), export_of("shapes"), tmp_path)


def test_a_wrong_folder_or_flag_gets_one_message(detect, export_of, tmp_path):
    copy = shutil.copytree(export_of("shapes"), tmp_path / "copy")
    with edited(copy / "export.json") as record:
        record["outputs"][0]["channels"]["classes"] = [900, 903]
    for arguments, words in [
        ((tmp_path, IMAGES[0]), "export.json is missing"),
        ((export_of("shapes", "ncnn"), IMAGES[0]), "no export to onnx"),
        ((copy, IMAGES[0]), "no output head0 like"),
        ((copy, "--score", "high", IMAGES[0]), "usage"),
        ((), "usage"),
    ]:
        child = detect("onnx", *arguments)
        assert (child.returncode, words in child.stderr) == (2, True), child
