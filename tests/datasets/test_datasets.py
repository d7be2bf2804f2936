import json
import shutil

import pytest

from tests.helpers import LABELS, SHAPES
from yolotiny import YolotinyError, evaluate
from yolotiny.datasets.dataset import Dataset, Sample
from yolotiny.datasets.formats import read_dataset


def write_forms(root, encoding="utf-8", newline="\n"):
    """The shapes in all four forms, under a path with a space."""

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding, newline=newline)

    root, coco, lines = root / "my data", json.loads((SHAPES / "instances.json").read_text()), []
    for folder in ("voc/JPEGImages", "yolo/images/val", "images"):
        shutil.copytree(SHAPES / "images", root / folder)
    for image in coco["images"]:
        stem, width, height = image["file_name"][:-4], image["width"], image["height"]
        boxes = [(*a["bbox"], a["category_id"] - 1) for a in coco["annotations"] if a["image_id"] == image["id"]]
        objects = "".join(
            f"<object><name>{LABELS[c]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
            for x, y, w, h, c in boxes
        )
        write(
            root / f"voc/Annotations/{stem}.xml",
            f'<?xml version="1.0" encoding="UTF-8"?>\n<annotation>{objects}</annotation>',
        )
        write(
            root / f"yolo/labels/val/{stem}.txt",
            "".join(
                f"{c} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n\n"
                for x, y, w, h, c in boxes
            ),
        )
        lines.append(f"{root}/images/{stem}.jpg " + " ".join(f"{x},{y},{x + w},{y + h},{c}" for x, y, w, h, c in boxes))
    write(root / "voc/ImageSets/Main/few.txt", "00\n\n03 \n")
    write(root / "yolo/data.yaml", "names:\n  0: circle\n  1: Square\n  2: triangle\n")
    write(root / "list.txt", "\n\n".join(lines))
    write(root / "coco.json", json.dumps(coco, indent=1))
    return root


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_all_four_forms_give_the_ap_of_pycocotools(bundle, tmp_path, encoding, newline):
    root = write_forms(tmp_path, encoding, newline)
    results = [evaluate(bundle, root / name) for name in ("coco.json", "voc", "yolo", "list.txt")]
    assert [result.ap for result in results] == pytest.approx([results[0].ap] * 4, abs=1e-9)
    assert (results[0].ap, results[0].ap50) == pytest.approx((0.896, 1.0), abs=0.005)


def test_splits(tmp_path):
    root = write_forms(tmp_path)
    assert [sample.path.name for sample in read_dataset(root / "voc", split="few").samples] == ["00.jpg", "03.jpg"]
    assert len(read_dataset(root / "yolo", split="val").samples) == 24
    for form in ("voc", "yolo", "coco.json"):
        with pytest.raises(YolotinyError, match="split"):
            read_dataset(root / form, split="test")


@pytest.mark.parametrize(
    ("form", "folder"),
    [("coco.json", "images"), ("list.txt", "images"), ("voc", "voc/JPEGImages"), ("yolo", "yolo/images/val")],
)
def test_missing_images_are_named(tmp_path, form, folder):
    root = write_forms(tmp_path)
    (root / folder / "07.jpg").unlink()
    with pytest.raises(YolotinyError, match=r"missing: .*07\."):
        read_dataset(root / form)


@pytest.mark.parametrize(
    ("form", "file", "text", "words"),
    [
        ("yolo", "yolo/labels/val/00.txt", "\n0 120 80 30 30", "00.txt, line 2"),
        ("yolo", "yolo/labels/val/00.txt", "7 .5 .5 .1 .1", "class 7"),
        ("list.txt", "list.txt", "images/00.jpg 1,2,3,4", "line 1"),
        ("voc", "voc/Annotations/00.xml", "<annotation><object>", "00.xml"),
        ("voc", "voc/Annotations/00.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "00.xml"),
        ("coco.json", "coco.json", '{"images": []}', "categories"),
        ("coco.json", "coco.json", '{"images": [], "categories": [{"id": 1, "name": null}]}', "no name"),
    ],
)
def test_bad_annotations_name_their_place(tmp_path, form, file, text, words):
    root = write_forms(tmp_path)
    (root / file).write_text(text)
    with pytest.raises(YolotinyError, match=words):
        read_dataset(root / form)


def test_boxes_with_no_area_are_counted_and_swapped_corners_put_in_order(tmp_path):
    (tmp_path / "l.txt").write_text("00.jpg 1,1,9,9,0 5,5,5,9,0 9,8,1,2,0")
    dataset = read_dataset(tmp_path / "l.txt", SHAPES / "images")
    assert (dataset.skipped_boxes, dataset.samples[0].boxes.tolist()) == (1, [[1, 1, 9, 9], [1, 2, 9, 8]])


@pytest.mark.parametrize(
    ("names", "expected", "warns"),
    [
        ("cab", [2, 0, 1], False),
        ("C", [2], False),
        ("123", [0, 1, 2], True),
        (["10", "2", "class_0"], [2, 1, 0], True),
        ("axbc", [0, 1, 2], True),
    ],
)
def test_classes_match_by_name_then_by_order(caplog, names, expected, warns):
    sample = Sample.of(SHAPES, [(0, 0, 1, 1, class_id, 0) for class_id in range(len(names))])
    assert Dataset("d", tuple(names), (sample,)).matched("abc").samples[0].class_ids.tolist() == expected
    assert bool(caplog.text) == warns


def test_darknets_spellings_are_cocos():
    samples = (Sample.of(SHAPES, [(0, 0, 1, 1, class_id, 0) for class_id in range(3)]),)
    dataset = Dataset("d", ("tv", "dining table", "motorcycle"), samples)
    assert dataset.matched(["motorbike", "diningtable", "tvmonitor"]).places == (2, 1, 0)


@pytest.mark.parametrize("names", ["ax", "yxz", "bxa"])
def test_other_classes_are_refused(names):
    with pytest.raises(YolotinyError, match="knows no x"):
        Dataset("d", tuple(names), (Sample.of(SHAPES, [(0, 0, 1, 1, 1, 0)]),)).matched("abc")
