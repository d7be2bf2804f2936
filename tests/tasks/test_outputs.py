"""The one rule for every `--out`."""

import os
import shutil
import time

import cv2
import pytest
from pycocotools.coco import COCO

import yolotiny
from tests.helpers import AS_SAVED, FLUID, IMAGES, SHAPES, snapshot
from yolotiny.files.labels import coco_classes
from yolotiny.predicting.results import result_files
from yolotiny.tasks import export

FOLDER = SHAPES / "images"
DATA = ("--data", SHAPES / "instances.json")


def commands(bundle):
    """Each command's arguments, the name of its --out, and a file that it writes there."""
    return {
        "freeze": (("freeze", "--weights", "demo", "--onnx-only"), "out", "model.onnx"),
        "export": (("export", bundle, "--to", "onnx"), "out", "run.py"),
        "predict": (("predict", bundle, *IMAGES[:2], "--format", "voc"), "out", "Annotations/00.xml"),
        "docker": (("deploy", bundle, "--target", "docker"), "out", "Dockerfile"),
        "workflow": (("deploy", bundle, "--target", "github-actions"), "out", ".github/workflows/yolotiny-verify.yml"),
        "convert": (("convert", FLUID / "single-bare"), "out.safetensors", ""),
        "features": (("features", bundle, IMAGES[0]), "out.png", ""),
        "slim": (("slim", bundle, *DATA), "out", "model.onnx"),
        "train": (("train", "--weights", "demo", *DATA), "out", "last.safetensors"),
    }


@pytest.fixture(scope="module", autouse=True)
def _deploy_without_verifying():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolotiny.tasks.deploy.require_verified", lambda *_: None)
        yield


@pytest.mark.parametrize("name", list(commands(None))[:-2])
def test_our_files_are_replaced_and_a_changed_one_only_when_asked(cli, letterboxed, tmp_path, name):
    arguments, out, inner = commands(letterboxed)[name]
    run = (*arguments, "--out", tmp_path / out)
    assert [cli(*run).status for _ in range(2)] == [0, 0]
    file = tmp_path / out / inner
    file.write_bytes(file.read_bytes() + b"mine")
    before = snapshot(tmp_path)
    cli(*run).refused(file.name, "--overwrite")
    assert snapshot(tmp_path) == before
    assert (cli(*run, "--overwrite").status, file.read_bytes().endswith(b"mine")) == (0, False)


@pytest.mark.parametrize("name", commands(None))
def test_a_place_that_cannot_be_written_is_refused_before_the_work(cli, letterboxed, tmp_path, name):
    arguments, out, _ = commands(letterboxed)[name]
    # No permission stops root, but a file in the way does.
    (tmp_path / "file").touch()
    outcome = cli(*arguments, "--out", tmp_path / "file" / out)
    outcome.refused("could not be written")
    assert not any(word in outcome.err for word in ("Using", "Fitting", "epoch"))


@pytest.mark.parametrize("name", ["freeze", "export", "predict", "docker", "slim", "train"])
def test_a_strangers_folder_is_left_alone_even_with_the_flag(cli, letterboxed, tmp_path, name):
    (tmp_path / "mine.txt").write_text("mine")
    outcome = cli(*commands(letterboxed)[name][0], "--out", tmp_path, *(["--overwrite"] if name != "train" else []))
    outcome.refused("left alone")
    assert (os.listdir(tmp_path), "Remove" in outcome.err) == (["mine.txt"], False)


def test_a_workflow_goes_straight_into_a_repository(cli, letterboxed, tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".github/workflows/mine.yml").write_text("mine")
    monkeypatch.chdir(tmp_path)
    assert "Next: commit .github" in cli("deploy", letterboxed, "--target", "github-actions", "--out", ".").out
    assert sorted(os.listdir(".github/workflows")) == ["mine.yml", "yolotiny-verify.yml"]


def test_a_file_that_arrives_during_an_export_is_kept(letterboxed, tmp_path, monkeypatch):
    out = tmp_path / "out"
    yolotiny.export_model(letterboxed, "onnx", out)
    monkeypatch.setattr(export, "require_passed", lambda *_: (out / "check/notes.txt").write_text("mine"))
    with pytest.raises(yolotiny.YolotinyError, match=r"check/notes\.txt would be lost"):
        yolotiny.export_model(letterboxed, "onnx", out)
    yolotiny.export_model(letterboxed, "onnx", out, overwrite=True)
    assert (out / "check/notes.txt").read_text() == "mine"


def visible(folder):
    return sorted(name for name in (path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*")))


def test_no_stale_result_stays_and_the_users_own_files_do(cli, bundle, tmp_path):
    cli("predict", bundle, *IMAGES[:3], "--out", tmp_path, "--format", "images,csv,coco,voc,crops")
    (tmp_path / "Annotations/notes.txt").write_text("mine")
    assert cli("predict", bundle, IMAGES[0], "--out", tmp_path).status == 0
    assert visible(tmp_path) == ["00.jpg", "Annotations", "Annotations/notes.txt", "detections.jsonl"]
    (tmp_path / "01.jpg").write_text("mine")
    cli("predict", bundle, IMAGES[1], "--out", tmp_path).refused("01.jpg would be lost")


def test_shards_share_a_folder_and_replace_a_whole_run(cli, bundle, tmp_path):
    run = ("predict", bundle, FOLDER, "--out", tmp_path, "--format", "yolo")
    for shard in ((), ("--shard", "0/2"), ("--shard", "1/2"), ("--shard", "0/2")):
        assert cli(*run, *shard).status == 0
    assert sorted(path.name for path in tmp_path.glob("det*")) == ["detections-0-of-2.jsonl", "detections-1-of-2.jsonl"]
    assert len(list((tmp_path / "labels").iterdir())) == len(IMAGES)
    cli(*run)
    assert [path.name for path in tmp_path.glob("det*")] == ["detections.jsonl"]


def test_a_failed_run_keeps_the_earlier_lines_and_resumes_past_a_corrected_file(cli, bundle, tmp_path, monkeypatch):
    run = ("predict", bundle, *IMAGES[:4], "--out", tmp_path, "--format", "yolo,csv")
    cli(*run)
    earlier = (tmp_path / "detections.jsonl").read_text()
    yolo_text = result_files.yolo_text

    def failing(row):
        if row["source"].endswith(IMAGES[2].name):
            raise yolotiny.YolotinyError("The disk is full.")
        return yolo_text(row)

    with monkeypatch.context() as patch:
        patch.setattr(result_files, "yolo_text", failing)
        cli(*run, "--score", 0.99).refused("detections.jsonl.partial", "--resume")
    assert (tmp_path / "detections.jsonl").read_text() == earlier
    (tmp_path / "detections.partial/labels/00.txt").write_text("mine")
    resumed = cli(*run, "--score", 0.99, "--resume", "--json")
    assert (resumed.status, len(resumed.lines), (tmp_path / "labels/00.txt").read_text()) == (0, 2, "mine")
    lines = (tmp_path / "detections.jsonl").read_text()
    assert (lines.count("\n"), lines != earlier, list(tmp_path.glob("*.partial"))) == (4, True, [])


def test_a_folder_from_before_the_ledger_is_replaced_unless_a_label_was_corrected(cli, bundle, tmp_path):
    run = ("predict", bundle, *IMAGES[:2], "--out", tmp_path / "old", "--format")
    cli(*run, "images,voc,csv")
    (tmp_path / "old/.yolotiny-written-detections").unlink()
    corrected = shutil.copytree(tmp_path / "old", tmp_path / "corrected")
    assert (cli(*run, "jsonl").status, visible(tmp_path / "old")) == (0, ["detections.jsonl"])
    os.utime(corrected / "Annotations/01.xml", (time.time() + 5,) * 2)
    cli("predict", bundle, IMAGES[0], "--out", corrected).refused("Annotations/01.xml would be lost")


def test_pre_labelling_makes_a_data_set_that_pycocotools_and_eval_read(cli, bundle, tmp_path):
    sources = (*IMAGES[:8], AS_SAVED / "video/trimmed.mp4", "--every", 10)
    rows = cli("predict", bundle, *sources, "--out", tmp_path, "--format", "coco-dataset,images", "--json").lines
    coco = COCO(tmp_path / "dataset/annotations/instances_default.json")
    assert [one["name"] for one in coco.cats.values()] == ["circle", "square", "triangle"]
    for image, row in zip(coco.imgs.values(), rows, strict=True):
        pixels = cv2.imread(str(tmp_path / "dataset/images/default" / image["file_name"]))
        assert pixels.shape[:2] == (image["height"], image["width"]) == (row["height"], row["width"])
        assert [coco.cats[one["category_id"]]["name"] for one in coco.imgToAnns[image["id"]]] == [
            one["label"] for one in row["detections"]
        ]
    assert (tmp_path / "dataset/images/default/00.jpg").read_bytes() == IMAGES[0].read_bytes()
    for data in (tmp_path / "dataset", tmp_path / "dataset/annotations/instances_default.json", tmp_path):
        result = yolotiny.evaluate(bundle, data)
        assert (result.images, result.ap50) == (10, pytest.approx(1))


def test_each_category_is_looked_at_a_few_times_however_many_there_are():
    looks = []

    class Category(dict):
        def get(self, *arguments):
            looks.append(1)
            return super().get(*arguments)

    categories = [Category(id=number, name=f"c{number}", supercategory="c0") for number in range(500)]
    assert coco_classes({"categories": categories}) == categories[1:]
    assert len(looks) < 5 * len(categories)
