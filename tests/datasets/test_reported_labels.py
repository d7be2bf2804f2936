"""Label files from public bug reports, each of which once gave other boxes or images than it holds."""

import json
import shutil

import pytest

from tests.helpers import IMAGES
from yolotiny.datasets.formats import read_dataset

# In an image of 320 by 320, this is the box from 80, 40 to 240, 120.
BOX = "0 0.5 0.25 0.5 0.25"


def yolo_set(root, line, description=""):
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    shutil.copy(IMAGES[0], root / "images")
    (root / "labels/00.txt").write_text(line)
    (root / "data.yaml").write_text(f"names: [circle]\nval: images\n{description}")
    return root


@pytest.mark.parametrize("given", ["", "data.yaml"])
@pytest.mark.parametrize(
    ("line", "description"),
    [
        (f"{BOX} 0.1 0.1 2 0.9 0.9 1", "kpt_shape: [2, 3]"),
        (f"{BOX} 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
        (f"{BOX} 0.1 0.1 2 0.9 0.9 2", ""),
        (f"{BOX} 17", ""),
        (f"{BOX} 0.1 0.1 2 17", "kpt_shape: [1, 3]"),
        ("0 0.25 0.125 0.75 0.125 0.75 0.375 17", ""),
        ("0 0.25 0.125 0.75 0.125 0.75 0.375 0.25 0.375", "# kpt_shape: [2, 2]"),
    ],
    ids=["keypoints", "without visibility", "undeclared", "track", "tracked pose", "tracked polygon", "polygon"],
)
def test_what_follows_a_yolo_box_does_not_change_it(tmp_path, line, description, given):
    (sample,) = read_dataset(yolo_set(tmp_path, line, description) / given).samples
    assert sample.boxes.tolist() == [[80, 40, 240, 120]]


def test_tasks_that_were_skipped_or_never_opened_are_left_out_and_counted(tmp_path, caplog):
    box = {"value": {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["circle"]}}
    answers = [[{"result": [box]}], [{"result": []}], [{"result": [], "was_cancelled": True}], []]
    tasks = [{"data": {"image": str(image)}, "annotations": one} for image, one in zip(IMAGES, answers, strict=False)]
    (tmp_path / "project.json").write_text(json.dumps(tasks))
    assert [len(sample.boxes) for sample in read_dataset(tmp_path / "project.json").samples] == [1, 0]
    assert "left out 2 tasks" in caplog.text


@pytest.mark.parametrize("line", ['"best" shot.jpg 1,1,9,9,0', '""best" shot.jpg" 1,1,9,9,0'])
def test_a_file_name_may_start_with_a_quote(tmp_path, line):
    shutil.copy(IMAGES[0], tmp_path / '"best" shot.jpg')
    (tmp_path / "list.txt").write_text(line)
    assert read_dataset(tmp_path / "list.txt").samples[0].path.name == '"best" shot.jpg'
