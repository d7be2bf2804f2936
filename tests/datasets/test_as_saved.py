"""Data sets, label lists, videos and images as other tools write them. The model is perfect on all of them."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import yolotiny
from tests.datasets import writers
from tests.helpers import AS_SAVED, IMAGES, LABELS
from yolotiny.datasets.formats import read_dataset
from yolotiny.files.labels import read_labels
from yolotiny.images.loading import load_image


@pytest.mark.parametrize(
    "data",
    [
        *("exif-unturned", "twice-the-size", "swapped-corners", "labelme", "ai-studio/eval.txt", "ai-studio"),
        *("roboflow-darknet", "roboflow-yolo/valid", "roboflow-yolo/valid/images", "roboflow-yolo/data.yaml"),
        *("roboflow-yolo", "roboflow-yolo --split train", "roboflow-coco --split valid", "roboflow-coco"),
        *("cvat/obj_train_data", "cvat/obj.data", "cvat/train.txt", "cvat", "label-studio/result.json", "label-studio"),
        *("paddledetection-voc/val.txt", "paddledetection-voc --split val", "paddledetection-voc/Annotations"),
    ],
)
def test_every_data_set_scores_as_it_should(cli, bundle, data):
    path, *flags = data.split()
    outcome = cli("eval", bundle, "--data", AS_SAVED / path, *flags, "--backend", "opencv", "--json")
    assert outcome.json["ap50"] == pytest.approx(1)
    assert "3 classes" in outcome.err


@pytest.mark.parametrize("writer", writers.WRITERS, ids=lambda writer: writer.__name__)
@pytest.mark.parametrize("seed", range(3))
def test_a_random_data_set_reads_back_from_every_format(tmp_path, writer, seed):
    rng = np.random.default_rng(seed)
    images = {}
    for number in range(5):
        width, height = rng.integers(40, 90, 2).tolist()
        starts = rng.integers(0, 20, (rng.integers(number == 0, 4), 2))
        boxes = np.column_stack([starts, starts + rng.integers(1, 20, starts.shape), rng.integers(3, size=len(starts))])
        images[f"shot {number}.v2"] = width, height, boxes.tolist()
    dataset = read_dataset(writer(tmp_path / "my set", images)).matched(writers.NAMES)
    found = {
        sample.path.stem: np.column_stack([sample.boxes, sample.class_ids]).round(6).tolist()
        for sample in dataset.samples
    }
    assert found == {stem: boxes for stem, (_, _, boxes) in images.items()}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("scale", [1, 3])
def test_boxes_follow_each_turn_as_pillow_turns_the_pixels(tmp_path, orientation, scale):
    stored = np.zeros((40, 60), np.uint8)
    stored[5:15, 30:55] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    writers.write(
        tmp_path / "a.xml",
        writers.xml_of("a", 60 * scale, 40 * scale, [[30 * scale, 5 * scale, 55 * scale, 15 * scale, 0]]),
    )
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).getbbox()
    np.testing.assert_allclose(read_dataset(tmp_path).samples[0].boxes, [expected])


def test_what_was_repaired_or_cannot_be_settled_is_named(tmp_path, caplog):
    read_dataset(AS_SAVED / "swapped-corners")
    assert "swapped corners of 4 boxes in order (01.xml)" in caplog.text
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (50, 50)).save(tmp_path / "square.jpg", exif=exif)
    writers.write(tmp_path / "square.xml", writers.xml_of("square", 50, 50, [[1, 1, 9, 9, 0]]))
    read_dataset(tmp_path)
    assert "before or after that: square.jpg" in caplog.text


def test_a_path_is_refused_only_when_its_end_is_ambiguous(tmp_path):
    for folder in ("day", "night"):
        writers.draw(tmp_path / folder, {"a": (20, 20, [])})
    listing = writers.write(tmp_path / "l.txt", "/mnt/night/a.jpg 1,1,9,9,0")
    assert read_dataset(listing).samples[0].path.parent.name == "night"
    with pytest.raises(yolotiny.YolotinyError, match="ambiguous"):
        read_dataset(writers.write(listing, "/mnt/dusk/a.jpg 1,1,9,9,0"))


def test_an_assumed_order_and_a_better_one_are_both_said(cli, bundle, tmp_path):
    folder = shutil.copytree(AS_SAVED / "roboflow-darknet", tmp_path / "deep/set")
    (folder / "_darknet.labels").unlink()
    err = cli("eval", bundle, "--data", folder).err
    assert "model's order is assumed" in err
    assert "would be 1.000 with the classes in another order" in err


@pytest.mark.parametrize("data", ["roboflow-coco", "roboflow-yolo/data.yaml"])
def test_training_ends_with_three_classes(cli, tmp_path, data):
    flags = ("--weights", "demo", "--epochs", 1, "--size", 64, "--workers", 0, "--out", tmp_path / "run", "--json")
    assert cli("train", "--data", AS_SAVED / data, *flags).json["validated_on"] == "held-out images"
    assert sorted(yolotiny.freeze(tmp_path / "run", tmp_path / "b", onnx_only=True)["labels"]) == list(LABELS)


@pytest.mark.parametrize(
    "file",
    [
        "labels/data.yaml",
        "labels/numbered.txt",
        "roboflow-coco/valid/_annotations.coco.json",
        "label-studio/result.json",
        "../mobilenet-v1-tiny-neck/export/infer_cfg.yml",
    ],
)
def test_label_files(file):
    assert read_labels(AS_SAVED / file) == LABELS


@pytest.mark.parametrize(
    "text",
    [
        "1: a\n2: b c\n",
        "0,a\n1,b c",
        "a,0\nb c,1",
        '{"1": "b c", "0": "a"}',
        '["a", "b c"]',
        "names:\n- a\n- b c",
        "{0: 'a',\n 1: 'b c'}",
    ],
)
def test_other_spellings_of_a_label_list(tmp_path, text):
    assert read_labels(writers.write(tmp_path / "labels.txt", text)) == ("a", "b c")


@pytest.mark.parametrize(
    "text", ["train: a\nval: b", '{"a": [1]}', "<annotation>\n</annotation>", "classes = 2\nnames = x"]
)
def test_a_structured_file_is_never_one_label_a_line(tmp_path, text):
    with pytest.raises(yolotiny.YolotinyError, match="structured"):
        read_labels(writers.write(tmp_path / "labels.txt", text))


def test_names_that_start_with_numbers_stay_whole(tmp_path):
    assert read_labels(writers.write(tmp_path / "l", "1 yuan\n5 yuan")) == ("1 yuan", "5 yuan")


@pytest.mark.parametrize(("name", "count"), [("trimmed.mp4", 20), ("vfr.webm", 24), ("clip.ts", 20)])
def test_videos_are_known_by_content_and_only_a_cut_one_is_damaged(cli, letterboxed, tmp_path, name, count):
    data = (AS_SAVED / "video" / name).read_bytes()
    (tmp_path / "clip.dat").write_bytes(data)
    outcome = cli("predict", letterboxed, tmp_path / "clip.dat", "--json", "--backend", "opencv")
    assert (outcome.status, [row["frame"] for row in outcome.lines]) == (0, list(range(count)))
    (tmp_path / "clip.dat").write_bytes(data[: len(data) * 2 // 3])
    cli("predict", letterboxed, tmp_path / "clip.dat", "--backend", "opencv").refused("clip.dat", "truncated")


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_jpeg_that_was_cut_and_closed(options, share):
    Image.open(IMAGES[1]).save(stream := io.BytesIO(), "JPEG", **options)
    data = stream.getvalue()
    assert load_image(data).any()
    with pytest.raises(yolotiny.YolotinyError, match="damaged"):
        load_image(data[: int(len(data) * share)] + b"\xff\xd9")


def test_grey_borders_are_not_damage(cli, letterboxed):
    Image.new("RGB", (64, 64), (128,) * 3).save(stream := io.BytesIO(), "JPEG")
    assert (load_image(stream.getvalue()) == 128).all()
    cli("predict", letterboxed, AS_SAVED / "cut-closed.jpg").refused("cut-closed.jpg", "damaged")
