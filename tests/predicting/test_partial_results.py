"""A run that has not ended replaces nothing, and whatever it leaves says that it is partial."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import IMAGES, SHAPES, snapshot
from yolotiny.predicting.results.result_files import ResultFiles

COCO = ("--data", SHAPES / "instances.json")
FORMATS = ("--format", "images,yolo,voc,csv,coco,crops,coco-dataset")


@pytest.fixture
def predict(cli, letterboxed, tmp_path, monkeypatch):
    """Run on the images in `photos`. With `stop_at`, Ctrl-C comes when that many rows are written."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for image in IMAGES[:6]:
        shutil.copy(image, "photos")

    def run(*flags, stop_at=None, out="out", source="photos"):
        written = []
        save_labels = ResultFiles.save_labels

        def counting(files, row):
            if len(written) == stop_at:
                raise KeyboardInterrupt
            written.append(row)
            save_labels(files, row)

        with monkeypatch.context() as patch:
            patch.setattr(ResultFiles, "save_labels", counting)
            return cli("predict", letterboxed, source, "--out", out, "--backend", "onnxruntime", *flags)

    return run


def results(folder):
    return {name: data for name, data in snapshot(Path(folder)).items() if not name.name.startswith(".")}


@pytest.mark.parametrize("stop_at", [0, 1, 5])
def test_ctrl_c_leaves_earlier_results_whole_and_resuming_equals_an_unbroken_run(predict, cli, letterboxed, stop_at):
    predict(*FORMATS)
    before = snapshot(Path("out"))
    assert predict(*FORMATS, "--score", 0.99, stop_at=stop_at).status == 130
    after = snapshot(Path("out"))
    assert before.items() <= after.items()
    assert all("partial" in str(name) for name in after.keys() - before.keys())
    assert cli("eval", letterboxed, "--data", "out", "--json").json["images"] == 6
    assert predict(*FORMATS, "--score", 0.99, "--resume").status == 0
    predict(*FORMATS, "--score", 0.99, out="unbroken")
    assert results("out") == results("unbroken")
    assert not Path("out/detections.partial").exists()


def test_a_first_run_that_was_stopped_is_refused_by_every_reader(predict, cli, letterboxed):
    outcome = predict(*FORMATS, stop_at=3)
    assert ("detections.jsonl.partial" in outcome.err, "--resume" in outcome.err) == (True, True)
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["detections.jsonl.partial", "detections.partial"]
    for stored in ("out", "out/detections.jsonl.partial", "out/detections.partial/detections.coco.json"):
        cli("eval", stored, *COCO).refused("partial results", "--resume")
    for data in ("out", "out/detections.partial", "out/detections.partial/dataset"):
        cli("eval", letterboxed, "--data", data).refused("partial results")


def test_adding_to_whole_results_is_partial_until_it_ends(predict):
    predict("--format", "yolo,csv", source="photos/0[0-2].jpg")
    before = results("out")
    assert predict("--resume", stop_at=1).status == 130
    assert before.items() < results("out").items()
    assert predict("--resume").status == 0
    predict("--format", "yolo,csv", out="unbroken")
    assert results("out") == results("unbroken")


def test_a_kill_while_results_are_moved_into_place_is_mended_by_resuming(predict, monkeypatch):
    predict(*FORMATS)
    replace = Path.replace

    def dying(path, target):
        if Path(target) == Path("out/labels/03.txt"):
            raise SystemExit(137)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        assert predict(*FORMATS, "--score", 0.99).status == 137
    assert predict(*FORMATS, "--score", 0.99, "--resume").status == 0
    predict(*FORMATS, "--score", 0.99, out="unbroken")
    assert results("out") == results("unbroken")


def test_a_run_that_cannot_read_its_sources_keeps_the_earlier_results(predict):
    predict("--format", "yolo")
    before = results("out")
    predict("--format", "yolo", source="photo.jpg").refused("none of its sources", "were kept")
    Path("photos/01.jpg").write_bytes(b"")
    predict("--format", "yolo").refused("01.jpg, which this run could not read", "--overwrite")
    assert before.items() < results("out").items()
    predict("--format", "yolo", "--resume", "--overwrite")
    assert len(list(Path("out/labels").iterdir())) == 5


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_a_users_folder_in_the_place_of_a_stale_result_stays(predict, flags):
    predict("--format", "csv")
    place = Path("out/detections.csv")
    place.unlink()
    place.mkdir()
    (place / "notes.txt").write_text("mine")
    assert predict("--format", "yolo", *flags).status == 0
    assert (place / "notes.txt").read_text() == "mine"


def test_one_shard_does_not_replace_a_whole_run(predict):
    predict("--format", "yolo")
    before = results("out")
    predict("--format", "yolo", "--shard", "0/2")
    predict("--format", "yolo", "--shard", "1/2", stop_at=1)
    assert before.items() < results("out").items()


def test_resuming_cannot_leave_a_format_for_only_some_images(predict):
    predict("--format", "yolo", stop_at=3)
    predict("--format", "voc", "--resume").refused("begun without --format voc")


def test_resuming_from_another_folder_does_not_repeat_the_images(predict, tmp_path, monkeypatch):
    predict("--format", "jsonl", stop_at=3, source=tmp_path / "photos")
    monkeypatch.chdir("photos")
    predict("--resume", source=tmp_path / "photos", out=tmp_path / "out").refused("Resume from there")


def test_images_of_one_name_keep_their_own_coco_ids(predict, cli):
    for number, name in enumerate(["gate/0001.jpg", "yard/0001.jpg", "yard/1.png", "yard/0002.jpg"]):
        Path("cameras", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(IMAGES[number], Path("cameras", name))
    predict("--format", "coco", source="cameras")
    ids = {entry["image_id"] for entry in json.loads(Path("out/detections.coco.json").read_text())}
    assert ids == {"cameras/gate/0001.jpg", "cameras/yard/0001.jpg", "cameras/yard/1.png", 2}
