"""The web runner in Chromium: its page, its published folder, and its module in a page of one's own."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

import yolotiny
from tests.cluster.scenarios import wait_until
from tests.exporting.faults import cut_weights, damaged_weights
from tests.exporting.sources import odd_images
from tests.helpers import IMAGES, REAL, ROOT, TOOLS, needs_real_data
from tests.platforms.building import installed_in
from tests.platforms.models import MAIN_MODELS, MARKUP, run, succeeded

# Where `npm start` serves.
ADDRESS = ("127.0.0.1", 8000)


def in_chromium(scenario, url, scratch, *files, webcam=IMAGES[0], gpu=False):
    (scratch / "webcam.mjpeg").write_bytes(webcam.read_bytes() * 2)
    script = shutil.copy(ROOT / "tests/platforms/page.mjs", TOOLS / "web")
    environment = {**os.environ, "CHROMIUM": shutil.which("chromium"), "SOFTWARE_WEBGPU": "1" if gpu else ""}
    child = run("node", script, scenario, url, scratch / "webcam.mjpeg", *files, env=environment)
    return json.loads(succeeded(child).stdout)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def published(export, scratch):
    """Make the site with the README's command, and yield its URL on a plain static server."""
    copy = shutil.copytree(export, scratch / "host/export", symlinks=True)
    (command,) = re.findall(r"^    (npm run site .*)", (copy / "README.md").read_text(), re.MULTILINE)
    succeeded(run(*command.split(), cwd=installed_in(copy)))
    shutil.rmtree(copy)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=scratch / "host")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/detector/"
        server.shutdown()


@contextmanager
def started(export, scratch):
    def is_serving():
        with socket.socket() as probe:
            return probe.connect_ex(ADDRESS) == 0

    web = installed_in(shutil.copytree(export, scratch / "copy", symlinks=True))
    server = psutil.Popen(["npm", "start"], cwd=web, env={**os.environ, "BROWSER": "true"}, stdout=subprocess.DEVNULL)
    try:
        wait_until(is_serving, 60)
        yield "http://{}:{}/web/".format(*ADDRESS)
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
        server.wait()


def labels_in(captions):
    return sorted(caption.rpartition(" ")[0] for caption in captions)


def assert_same(found, expected, pixels=1.5):
    assert len(expected)
    assert sorted(one["label"] for one in found) == sorted(expected.labels)
    for label, box in zip(expected.labels, expected.boxes.tolist(), strict=True):
        assert any((one["label"], one["box"]) == (label, pytest.approx(box, abs=pixels)) for one in found), found


def test_the_page_shows_a_dropped_image_and_a_webcam_with_labels_as_text(export_of, bundle_of, tmp_path):
    export = export_of("odd-labels")
    predictor = yolotiny.Predictor(bundle_of("odd-labels"))
    image = next(image for image in IMAGES if len(set(predictor(image, score=0.25).labels)) == 3)
    (ROOT / "build").mkdir(exist_ok=True)
    with started(export, tmp_path) as url:
        seen = in_chromium("usual", url, tmp_path, image, export / "labels.txt", ROOT / "build/page.png", webcam=image)
    expected = sorted(predictor(image, score=0.25).labels)
    assert MARKUP in expected
    assert labels_in(seen["dropped"]) == labels_in(seen["webcam"]) == expected
    assert (seen["least"], labels_in(seen["atStored"])) == ("0.5", sorted(predictor(image).labels))
    assert len(seen["atLowest"]) > len(expected)
    assert (seen["title"], seen["errors"], seen["afterRefusal"], seen["chosen"]) == ("Detect objects", [], [], "")
    assert "labels.txt is not an image" in seen["refusal"]
    assert seen["check"].startswith("pass")
    assert all(url.startswith(("http://127.0.0.1:8000/", "blob:", "data:")) for url in seen["requests"])


@pytest.mark.parametrize("model", MAIN_MODELS)
def test_the_browser_passes_the_self_test(export_of, tmp_path, model):
    with published(export_of(model), tmp_path) as url:
        assert in_chromium("check", url, tmp_path)["check"].startswith("pass: every stage is right, and")


def test_transparent_and_rotated_images_give_predicts_boxes(export_of, tmp_path):
    (tmp_path / "in").mkdir()
    images = [one for one in odd_images(tmp_path / "in") if one.name.startswith(("t", "16"))]
    with published(export_of("shapes"), tmp_path) as url:
        seen = in_chromium("images", url, tmp_path, *images)
    predictor = yolotiny.Predictor(export_of("shapes"))
    for image, captions, found in zip(images, seen["captions"], seen["detections"], strict=True):
        assert labels_in(captions) == sorted(predictor(image).labels), image
        assert_same(found, predictor(image))


def test_detect_takes_what_a_page_holds_and_names_what_it_cannot(export_of, tmp_path):
    with published(export_of("shapes"), tmp_path) as url:
        seen = in_chromium("sources", url, tmp_path, IMAGES[0])
    assert set(seen["found"]) == {"img", "bitmap", "canvas", "video", "pixels"}
    for name, found in seen["found"].items():
        # The browser's fake webcam goes through YUV.
        assert_same(found, yolotiny.Predictor(export_of("shapes"))(IMAGES[0]), pixels=5 if name == "video" else 1.5)
    words = ["no frame yet", "not a.jpg", "no option treshold", "nowhere/export.json cannot be fetched (404)"]
    assert [one in message for one, message in zip(words, seen["messages"], strict=True)] == [True] * 4


def test_the_readmes_page_works_word_for_word_beside_a_small_site(export_of, tmp_path):
    export = export_of("shapes")
    (example,) = re.findall(r"```html\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)
    with published(export, tmp_path) as url:
        (tmp_path / "host/index.html").write_text(example)
        shutil.copy(IMAGES[0], tmp_path / "host/photo.jpg")
        seen = in_chromium("ownPage", url.removesuffix("detector/"), tmp_path)
    assert_same(seen["found"], yolotiny.Predictor(export)(IMAGES[0], score=0.3))
    # Without WebGPU, neither its build nor the self-test is fetched.
    assert not [url for url in seen["requests"] if re.search("webgpu|asyncify|check/", url)]
    assert sum(file.stat().st_size for file in (tmp_path / "host/detector").rglob("*")) < 50e6
    again = run("node", "site.mjs", tmp_path / "host/detector", cwd=installed_in(export))
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)


def test_a_cut_model_is_named_and_the_self_test_still_runs(export_of, tmp_path):
    with published(export_of("shapes"), tmp_path) as url:
        cut_weights(tmp_path / "host/detector/model")
        seen = in_chromium("check", url, tmp_path)
    assert seen["loaded"].startswith("Error: model.onnx is cut short: it has 5000 of its")
    assert seen["check"].startswith("fail in the network: model.onnx is cut short")


def test_it_recovers_from_a_lost_camera_and_shows_photos_while_one_is_asked_for(export_of, tmp_path):
    with published(export_of("shapes"), tmp_path) as url:
        seen = in_chromium("camera", url, tmp_path, IMAGES[1])
    predictor = yolotiny.Predictor(export_of("shapes"))
    assert labels_in(seen["whileAsked"]) == sorted(predictor(IMAGES[1]).labels)
    assert (seen["lost"][0].startswith("The webcam was lost"), *seen["lost"][1:]) == (True, "Start webcam", [])
    assert labels_in(seen["back"]) == sorted(predictor(IMAGES[0]).labels)
    assert ("webcam is not allowed" in seen["denied"], seen["errors"]) == (True, [])


@needs_real_data
def test_stop_is_answered_while_yolov8n_is_still_at_work(export_of, tmp_path):
    with published(export_of("yolov8n"), tmp_path) as url:
        seen = in_chromium("stop", url, tmp_path, webcam=next((REAL / "coco").rglob("*.jpg")))
    print(f"Stop was answered in {seen['milliseconds']:.0f} ms")
    assert (seen["stopped"], seen["busyAtStop"], seen["afterwards"]) == (["Start webcam", "ended"], 1, "Stopped.")


@pytest.mark.parametrize("options", [{}, {"outputs": "ultralytics"}], ids=["heads", "ultralytics"])
def test_webgpu_is_used_where_it_passes_on_a_software_adapter(export_of, tmp_path, options):
    export = export_of("shapes", **options)
    with published(export, tmp_path) as url:
        seen = in_chromium("images", url, tmp_path, IMAGES[0], gpu=True)
    assert seen["loaded"].strip() == "Ready, on WebGPU."
    assert_same(seen["detections"][0], yolotiny.Predictor(export)(IMAGES[0]))


def test_webgpu_is_left_where_its_self_test_fails(export_of, tmp_path):
    with published(export_of("shapes"), tmp_path) as url:
        damaged_weights(tmp_path / "host/detector/model")
        seen = in_chromium("check", url, tmp_path, gpu=True)
    assert seen["loaded"].startswith("Ready, on WebAssembly. WebGPU is not used, since its self-test gave: fail in")
