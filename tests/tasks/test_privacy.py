"""Nothing that we write gives away the user's images, or the folders above the working folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import yolotiny
from tests.exporting.faults import assert_passes
from tests.helpers import FLUID, IMAGES, SHAPES, flip_bit, python, snapshot

NAME = "Ada Lovelace"
GPS_TAGS = 0x8825


@pytest.fixture
def home(tmp_path, monkeypatch, letterboxed):
    """A home folder with a data set and a bundle. The working folder is another one in it."""
    home = tmp_path / NAME
    shutil.copytree(SHAPES / "images", home / "data/images")
    shutil.copy(SHAPES / "instances.json", home / "data")
    shutil.copytree(letterboxed, home / "bundle")
    (home / "work").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "work")
    return home


@pytest.mark.parametrize("spelled", ["absolute", "upward", "inside"])
def test_no_file_names_a_folder_above_the_working_folder(cli, home, spelled, monkeypatch):
    if spelled == "inside":
        monkeypatch.chdir(home)
    top = Path("../..", NAME) if spelled == "upward" else home
    bundle, images, data = top / "bundle", top / "data/images", ("--data", top / "data/instances.json")
    damaged = shutil.copytree(bundle, top / "damaged")
    flip_bit(damaged / "model.onnx")
    checkpoint = shutil.copytree(FLUID / "folder", top / "checkpoint")
    reports = ("--junit", "out/verify.xml", "--markdown", "out/verify.md")
    for status, *line in [
        (0, "eval", bundle, *data, "--report", "out/eval.html", "--outcomes", "out/outcomes.csv"),
        (0, "compare", bundle, bundle, *data, "--report", "out/compare.html"),
        (1, "verify", damaged, *data, "--baseline", bundle, "--weights", checkpoint, *reports),
        (0, "inspect", checkpoint, "--log", "out/listing.txt"),
        (0, "freeze", "--weights", checkpoint, "--labels", data[1], "--onnx-only", "--out", "out/frozen"),
        (2, "predict", bundle, images, top / "absent.jpg", "--format", "csv,voc,coco", "--out", "out/results"),
    ]:
        assert cli(*line).status == status
    written = snapshot(Path("out"))
    assert [name for name, content in written.items() if b"Lovelace" in content] == []
    assert b"instances.json" in written[Path("eval.html")]
    assert cli("eval", "out/results", *data, "--json").json["ap50"] > 0.9
    assert cli("eval", bundle, "--data", "out/results", "--json").json["images"] == len(IMAGES)


def test_a_run_names_no_such_folder_and_still_resumes_from_anywhere(cli, home, monkeypatch):
    data = ("--data", home / "data/instances.json")
    start = ("train", "--size", 64, "--epochs", 1, "--workers", 0, "--out", home / "work/run")
    assert cli(*start, *data, "--weights", home / "bundle").status == 0
    assert not any(b"Lovelace" in content for content in snapshot(Path("run")).values())
    monkeypatch.chdir(home / "data")
    monkeypatch.setattr("yolotiny.files.private_paths._STOOD_IN_FOR", {})
    assert cli(*start, "--resume").status == 0


@pytest.fixture
def photos(tmp_path):
    """Photos that say where they were taken."""
    (tmp_path / "photos").mkdir()
    for path in IMAGES[6:10]:
        exif = Image.Exif()
        exif.get_ifd(GPS_TAGS)[27] = b"our back garden"
        Image.open(path).save(tmp_path / "photos" / path.name, exif=exif, comment="our back garden")
    return tmp_path / "photos"


def test_an_export_is_the_same_whichever_images_it_was_checked_on(letterboxed, photos, tmp_path):
    yolotiny.export_model(letterboxed, "onnx", tmp_path / "checked", images=photos)
    yolotiny.export_model(letterboxed, "onnx", tmp_path / "plain")
    checked, plain = (snapshot(tmp_path / name) for name in ("checked", "plain"))
    # An archive holds the time at which it was written.
    assert {name.name for name in plain if checked[name] != plain[name]} <= {"expected.npz", "export.json"}
    assert checked.keys() == plain.keys()
    outputs = [np.load(tmp_path / name / "expected.npz")["head0"] for name in ("checked", "plain")]
    np.testing.assert_array_equal(*outputs)


def test_images_that_are_asked_for_go_in_without_their_metadata(cli, letterboxed, photos, tmp_path):
    export = ("export", letterboxed, "--to", "onnx", "--out", tmp_path / "e", "--include-images")
    cli(*export).refused("--images or --data")
    assert cli(*export, "--images", photos).status == 0
    assert not any(b"garden" in content for content in snapshot(tmp_path / "e").values())
    first = json.loads((tmp_path / "e/check/expected.json").read_text())["images"][0]["file"]
    stored, taken = (np.array(Image.open(path), int) for path in (tmp_path / "e" / first, photos / IMAGES[6].name))
    assert np.abs(stored - taken).mean() < 3
    assert_passes(python(tmp_path / "e/run.py", "--check"))
