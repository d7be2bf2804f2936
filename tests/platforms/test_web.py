"""The web runner: its modules under Node. test_browser.py has its page."""

import json
import shutil
from functools import partial

import cv2
import numpy as np
import pytest

import yolotiny
from tests.exporting.faults import WORST, assert_names_each_stage, assert_passes
from tests.helpers import IMAGES, ROOT, needs_real_data
from tests.platforms.building import installed_in
from tests.platforms.models import (
    EVERY_MODEL,
    GRAPH_MODELS,
    MAIN_MODELS,
    OTHER_ENDS,
    assert_keeps_bccds_accuracy,
    assert_same_boxes,
    lines_of,
    run,
    succeeded,
)

IN_NODE = """
import { readFile } from "node:fs/promises";
import { Detector } from "./yolotiny.mjs";
const [file, width, height] = JSON.parse(process.argv[1]);
const detector = await Detector.load((name) => readFile(`../${name}`));
const found = await detector.detect({ data: await readFile(file), width, height });
console.log(JSON.stringify(found.map((one) => one.label)));
"""
RESIZE = """
import { readFileSync, writeFileSync } from "node:fs";
import { resize } from "./resize.mjs";
const [file, from, to, method] = JSON.parse(process.argv[1]);
writeFileSync(file, resize({ data: readFileSync(file), width: from[0], height: from[1] }, ...to, method));
"""


def node(folder, *arguments):
    return run("node", installed_in(folder) / "check.mjs", *arguments)


@pytest.mark.parametrize("model", [*EVERY_MODEL, *GRAPH_MODELS])
def test_every_kind_of_head_passes(export_of, model):
    assert_passes(node(export_of(model)))


@pytest.mark.parametrize("options", OTHER_ENDS, ids=lambda options: next(iter(options.values())))
def test_other_outputs_and_precisions_pass(export_of, options):
    assert_passes(node(export_of("class-scores", **options), "--check"))


@pytest.mark.parametrize("model", ["picodet", "centre-size", "squared-sizes"])
def test_each_kind_of_split_head_passes(export_of, model):
    assert_passes(node(export_of(model, outputs="split")))


def test_each_fault_is_named(export_of, tmp_path):
    assert_names_each_stage(node, export_of("shapes"), tmp_path)


@pytest.mark.parametrize("model", MAIN_MODELS)
def test_the_worst_faults_are_named_for_each_model(export_of, tmp_path, model):
    assert_names_each_stage(node, export_of(model), tmp_path, WORST)


def test_its_lines_are_the_predictors_and_a_bad_image_gets_its_own(export_of, bundle_of, tmp_path):
    child = node(export_of("odd-labels"), "--score", 0.25, tmp_path / "none.jpg", *IMAGES)
    missing, *lines = lines_of(child)
    assert (child.returncode, "none.jpg is missing" in missing["error"]) == (2, True)
    assert_same_boxes(lines, bundle_of("odd-labels"))


@needs_real_data
def test_it_keeps_bccds_accuracy(export_of, bundle_of, tmp_path):
    assert_keeps_bccds_accuracy(partial(node, export_of("bccd")), bundle_of("bccd"), tmp_path)


@pytest.mark.parametrize(("code", "method"), list(enumerate(["nearest", "linear", "cubic", "area", "lanczos"])))
@pytest.mark.parametrize("size", [(37, 23), (48, 32), (200, 131), (50, 90), (96, 64), (1, 1)])
def test_its_resize_is_within_one_level_of_opencvs(export_of, tmp_path, code, method, size):
    pixels = np.random.RandomState(0).randint(0, 256, (64, 96, 4), np.uint8)
    pixels.tofile(file := tmp_path / "pixels")
    job = json.dumps([str(file), [96, 64], size, method])
    succeeded(run("node", "--input-type=module", "--eval", RESIZE, job, cwd=installed_in(export_of("shapes"))))
    expected = cv2.resize(pixels[..., :3], size, interpolation=code).astype(int)
    assert np.abs(np.fromfile(file, np.uint8) - expected.ravel()).max() <= 1


def test_eslint_finds_nothing(export_of, tmp_path):
    web = installed_in(shutil.copytree(export_of("shapes"), tmp_path / "copy", symlinks=True))
    shutil.copy(ROOT / "tests/platforms/eslint.config.mjs", web)
    assert not succeeded(run(web / "node_modules/.bin/eslint", ".", cwd=web)).stdout


def test_the_module_runs_under_node_too(export_of, tmp_path):
    pixels = cv2.cvtColor(cv2.imread(str(IMAGES[0])), cv2.COLOR_BGR2RGBA)
    pixels.tofile(tmp_path / "pixels")
    job = json.dumps([str(tmp_path / "pixels"), *pixels.shape[1::-1]])
    child = run("node", "--input-type=module", "--eval", IN_NODE, job, cwd=installed_in(export_of("shapes")))
    assert json.loads(succeeded(child).stdout) == yolotiny.Predictor(export_of("shapes"))(IMAGES[0]).labels.tolist()


def test_a_12_bit_image_is_refused_by_name(export_of, tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), cv2.imread(str(IMAGES[0])).astype(np.uint16) * 16)
    (line,) = lines_of(node(export_of("shapes"), tmp_path / "deep.png"))
    assert "deep.png is a 16-bit image" in line["error"]
