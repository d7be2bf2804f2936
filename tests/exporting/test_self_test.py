"""An export's `check/`, under `run.py`. tests/platforms holds the other runners and devices to the same."""

import json
import shutil

import pytest
from PIL import Image

import yolotiny
from tests.exporting.faults import STAGES, assert_names_each_stage, assert_passes, edited
from tests.helpers import DATA, IMAGES, python
from yolotiny.files.disk import packaged


def check(folder):
    return python(folder / "run.py", "--check")


@pytest.fixture(scope="module")
def exported(letterboxed, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "a folder"
    yolotiny.export_model(letterboxed, "onnx", out, runner=["cpp", "web"])
    return out


def with_edited_script(exported, scratch, old, new):
    copy = shutil.copytree(exported, scratch / "copy")
    script = (copy / "run.py").read_text()
    assert old in script
    (copy / "run.py").write_text(script.replace(old, new))
    return copy


@pytest.mark.parametrize("fault", STAGES)
def test_a_fault_is_named_by_its_stage(exported, tmp_path, fault):
    assert_names_each_stage(check, exported, tmp_path, [fault])


@pytest.mark.parametrize(
    ("old", "new", "stage"),
    [
        ("cv2.cvtColor(canvas, cv2.COLOR_BGR2RGB)", "canvas", "preprocessing"),
        ("(full[1] - size[1]) // 2", "0", "preprocessing"),
        ("(boxes - corner) * sides / size", "boxes * sides / size", "post-processing"),
        ("np.array([column, line]).T", "np.array([line, column]).T", "post-processing"),
    ],
    ids=["bgr", "not centred", "padding forgotten", "x for y"],
)
def test_a_slip_in_a_port_is_named_by_its_stage(exported, tmp_path, old, new, stage):
    child = check(with_edited_script(exported, tmp_path, old, new))
    assert (child.returncode, f"fail in {stage}" in child.stdout) == (1, True), child.stdout


def test_a_resize_that_rounds_otherwise_passes(exported, tmp_path):
    """On Arm, 22% of OpenCV's values are one level off x86's."""
    line = "    canvas = np.full("
    rounding = "    resized = cv2.add(resized, np.uint8(np.random.RandomState(7).rand(*resized.shape) < 0.22))\n"
    assert_passes(check(with_edited_script(exported, tmp_path, line, rounding + line)))


def test_without_the_users_images_it_holds_ours(exported):
    ours = {path.read_bytes() for path in packaged("demo").glob("*.jpg")}
    assert {path.read_bytes() for path in exported.glob("check/image-*")} == ours


def test_grey_images_of_the_users_go_in_and_a_channel_order_still_shows(letterboxed, tmp_path):
    (tmp_path / "mine").mkdir()
    for image in IMAGES[:4]:
        Image.open(image).convert("L").save(tmp_path / "mine" / image.name)
    yolotiny.export_model(letterboxed, "onnx", tmp_path / "e", images=tmp_path / "mine", include_images=True)
    with edited(tmp_path / "e/export.json") as record:
        record["input"]["channels"] = "bgr"
    assert "fail in preprocessing: the input for check/scene.jpg" in check(tmp_path / "e").stdout


def test_a_model_that_finds_nothing_is_tested_at_a_lower_threshold(tmp_path):
    yolotiny.freeze(DATA / "format-3/distances", tmp_path / "b", onnx_only=True, score=0.9999)
    yolotiny.export_model(tmp_path / "b", "onnx", tmp_path / "e")
    images = json.loads((tmp_path / "e/check/expected.json").read_text())["images"]
    assert not any(len(yolotiny.Predictor(tmp_path / "b")(tmp_path / "e" / image["file"])) for image in images)
    assert sum(len(image["detections"]) for image in images) >= 5


def test_an_unreadable_image_gets_its_own_line(exported, tmp_path):
    child = python(exported / "run.py", tmp_path / "none.jpg", IMAGES[0])
    missing, found = map(json.loads, child.stdout.splitlines())
    assert (child.returncode, "none.jpg is missing" in missing["error"], len(found["detections"]) > 0) == (
        2,
        True,
        True,
    )


def test_exporting_again_replaces_our_files_and_never_the_users(cli, exported, letterboxed, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "e")
    assert {"cpp/yolotiny.hpp", "web/yolotiny.mjs"} < set(json.loads((copy / "export.json").read_text())["files"])
    export = ("export", letterboxed, "--to", "onnx", "--out", copy)
    (copy / "cpp/mine.cpp").write_text("int main() {}")
    cli(*export).refused("cpp/mine.cpp")
    (copy / "cpp/mine.cpp").unlink()
    assert (cli(*export).status, (copy / "cpp").exists()) == (0, False)


def test_a_runner_that_the_target_lacks_is_refused(cli, letterboxed, tmp_path):
    export = ("export", letterboxed, "--out", tmp_path / "e", "--to")
    cli(*export, "ncnn", "--runner", "web").refused("no web runner for ncnn", "--to onnx")
    cli(*export, "onnx", "--runner", "rust").refused("rust", "cpp")
