"""The web runner: its module under Node, and its page in Chromium."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from functools import partial

import cv2
import numpy as np
import psutil
import pytest

import yolotiny
from tests.cluster.scenarios import wait_until
from tests.exporting.faults import WORST, assert_names_each_stage, assert_passes
from tests.helpers import IMAGES, ROOT, TOOLS, needs_real_data
from tests.platforms.models import (
    EVERY_MODEL,
    GRAPH_MODELS,
    MAIN_MODELS,
    MARKUP,
    OTHER_ENDS,
    assert_keeps_bccds_accuracy,
    assert_same_boxes,
    lines_of,
    run,
    succeeded,
)

HERE = ROOT / "tests/platforms"
# Where `npm start` serves.
ADDRESS = ("127.0.0.1", 8000)
RESIZE = """
import { readFileSync, writeFileSync } from "node:fs";
import { resize } from "./yolotiny.mjs";
const [file, from, to, method] = JSON.parse(process.argv[1]);
writeFileSync(file, resize({ data: readFileSync(file), width: from[0], height: from[1] }, ...to, method));
"""


def installed_in(folder):
    """Return an export's `web/`, as it is after `npm install`."""
    with suppress(FileExistsError):
        (folder / "web/node_modules").symlink_to(TOOLS / "web/node_modules")
    return folder / "web"


def node(folder, *arguments):
    return run("node", installed_in(folder) / "check.mjs", *arguments)


@pytest.mark.parametrize("model", [*EVERY_MODEL, *GRAPH_MODELS])
def test_every_kind_of_head_passes(export_of, model):
    assert_passes(node(export_of(model)))


@pytest.mark.parametrize("options", OTHER_ENDS, ids=lambda options: next(iter(options.values())))
def test_other_outputs_and_precisions_pass(export_of, options):
    assert_passes(node(export_of("class-scores", **options), "--check"))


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
    script = (web / "index.html").read_text().partition('<script type="module">')[2].partition("</script>")[0]
    (web / "script-of-the-page.mjs").write_text(script)
    shutil.copy(HERE / "eslint.config.mjs", web)
    assert not succeeded(run(web / "node_modules/.bin/eslint", ".", cwd=web)).stdout


def is_serving():
    with socket.socket() as probe:
        return probe.connect_ex(ADDRESS) == 0


def use_the_page(export, scratch, image):
    web = installed_in(shutil.copytree(export, scratch / "copy", symlinks=True))
    shutil.copy(HERE / "page.mjs", web)
    (scratch / "webcam.mjpeg").write_bytes(image.read_bytes() * 2)
    (ROOT / "build").mkdir(exist_ok=True)
    files = (image, export / "labels.txt", scratch / "webcam.mjpeg", ROOT / f"build/{export.parent.name}.png")
    environment = {**os.environ, "CHROMIUM": shutil.which("chromium"), "BROWSER": "true"}
    server = psutil.Popen(["npm", "start"], cwd=web, env=environment, stdout=subprocess.DEVNULL)
    try:
        wait_until(is_serving, 60)
        url = "http://{}:{}/web/".format(*ADDRESS)
        return json.loads(succeeded(run("node", web / "page.mjs", url, *files, env=environment)).stdout)
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
        server.wait()


def test_the_page_shows_a_dropped_image_and_a_webcam_with_labels_as_text(export_of, bundle_of, tmp_path):
    predictor = yolotiny.Predictor(bundle_of("odd-labels"))
    image = next(image for image in IMAGES if len(set(predictor(image, score=0.25).labels)) == 3)
    seen = use_the_page(export_of("odd-labels"), tmp_path, image)
    expected = sorted(predictor(image, score=0.25).labels)
    assert MARKUP in expected
    for captions in (seen["dropped"], seen["webcam"]):
        assert sorted(caption.rpartition(" ")[0] for caption in captions) == expected
    assert (seen["title"], seen["errors"]) == ("Detect objects", [])
    assert "labels.txt is not an image" in seen["refusal"]
    assert seen["check"].startswith("pass")
    assert all(url.startswith(("http://127.0.0.1:8000/", "blob:", "data:")) for url in seen["requests"])


@pytest.mark.parametrize("model", MAIN_MODELS)
def test_the_browser_passes_the_self_test(export_of, tmp_path, model):
    assert use_the_page(export_of(model), tmp_path, IMAGES[0])["check"].startswith("pass: every stage is right, and")
