"""Class rules, tiles, result formats, and the Predictor's life cycle."""

import csv
import multiprocessing
import pickle
import shutil

import cv2
import numpy as np
import pytest

import yolotiny
from tests.helpers import IMAGES, darknet_bytes, python
from yolotiny.datasets.formats import read_dataset


@pytest.fixture(scope="module")
def predictor(bundle):
    return yolotiny.Predictor(bundle)


def test_classes_are_chosen_before_the_limit_on_boxes(predictor):
    first, second = predictor(IMAGES[0]).labels
    assert list(predictor(IMAGES[0], max_boxes=1, classes=[second]).labels) == [second]
    assert list(predictor(IMAGES[0], class_score={first: 1.0}).labels) == [second]
    with pytest.raises(yolotiny.YolotinyError, match="triangle"):
        predictor(IMAGES[0], classes=["triangel"])


def test_agnostic_boxes_suppress_those_of_other_classes(predictor):
    def most_overlap(found):
        return np.triu(yolotiny.boxes.iou(found.boxes[:, None], found.boxes), 1).max()

    assert most_overlap(predictor(IMAGES[0], score=1e-4)) > 0.9
    assert most_overlap(predictor(IMAGES[0], score=1e-4, agnostic=True)) < 0.6


def test_a_mosaic_has_36_times_the_detections(predictor):
    mosaic = np.tile(cv2.imread(str(IMAGES[0])), (6, 6, 1))
    assert len(predictor(mosaic, tile=400)) == pytest.approx(36 * len(predictor(IMAGES[0])), rel=0.2)


@pytest.mark.parametrize("image", IMAGES[2:5], ids=lambda path: path.name)
def test_an_object_on_a_seam_is_found_once(predictor, image):
    # These mosaics have sharp corners that the model takes for squares, so only the real objects are counted.
    alone = predictor(image)
    found = predictor(np.tile(cv2.imread(str(image)), (6, 6, 1)), tile=400)
    for across, down in np.ndindex(6, 6):
        boxes = alone.boxes + [across * alone.width, down * alone.height] * 2
        hits = (yolotiny.boxes.iou(boxes[:, None], found.boxes) > 0.3) & (alone.labels[:, None] == found.labels)
        assert (hits.sum(1) == 1).all()


def test_plot_crops_and_pandas(predictor):
    pixels = cv2.imread(str(IMAGES[0]))
    found = predictor(pixels)
    drawn = found.plot(pixels)
    assert (drawn != pixels).any()
    assert np.array_equal(pixels, cv2.imread(str(IMAGES[0])))
    sizes = [crop.shape[1::-1] for crop in found.crops(IMAGES[0])]
    np.testing.assert_allclose(sizes, found.boxes[:, 2:] - found.boxes[:, :2], atol=2)
    assert list(found.to_pandas()["label"]) == list(found.labels)


def test_users_labels_stay_text_and_are_read_back(cli, quick_freeze, tmp_path):
    bundle = quick_freeze(labels=["=1+1", "b", "../<a&b>"])
    out = tmp_path / "out"
    assert cli("predict", bundle, IMAGES[0], "--out", out, "--format=csv", "--format=voc", "--format=crops").status == 0
    found = yolotiny.Predictor(bundle)(IMAGES[0])
    with (out / "detections.csv").open(encoding="utf-8-sig") as file:
        assert sorted(row["label"] for row in csv.DictReader(file)) == ["'=1+1", "../<a&b>"]
    assert len(list((out / "crops").rglob("*.jpg"))) == 2
    dataset = read_dataset(out, None, None)
    (sample,) = dataset.samples
    assert [dataset.names[class_id] for class_id in sample.class_ids] == list(found.labels)
    np.testing.assert_allclose(sample.boxes, found.boxes, atol=1)


def test_paths_need_not_be_ascii(cli, bundle, tmp_path):
    folder = tmp_path / "模型 и é"
    copy = shutil.copytree(bundle, folder / "b")
    image = shutil.copy(IMAGES[0], folder / "图.jpg")
    assert cli("verify", copy).status == 0
    assert cli("predict", copy, image, "--out", folder / "out").status == 0
    assert (folder / "out/图.jpg").is_file()


def test_a_closed_predictor_says_so(bundle):
    with yolotiny.Predictor(bundle) as predictor:
        assert len(predictor(IMAGES[0])) == 2
    with pytest.raises(yolotiny.YolotinyError, match="closed"):
        predictor(IMAGES[0])


def test_a_predictor_travels_to_other_processes(predictor):
    expected = predictor(IMAGES[0]).boxes
    np.testing.assert_allclose(pickle.loads(pickle.dumps(predictor))(IMAGES[0]).boxes, expected)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply_async(predictor, IMAGES[:1]).get(120).boxes, expected, atol=0.01)


def test_after_a_fork_it_raises_and_does_not_hang(bundle):
    code = """
import multiprocessing, sys, yolotiny
predictor = yolotiny.Predictor(sys.argv[1])
predictor(sys.argv[2])
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(predictor, sys.argv[2:]).get(60)
"""
    assert "YolotinyError: This process was forked" in python("-c", code, bundle, IMAGES[0]).stderr


def test_scale_x_y_moves_a_centre_away_from_its_cells_middle(tmp_path):
    cfg = "[net]|width=32|height=32|[convolutional]|filters=6|size=1|stride=32|activation=linear|"
    cfg += "[yolo]|classes=1|num=1|anchors=8,8|mask=0|scale_x_y=1.2"
    (tmp_path / "n.cfg").write_text(cfg.replace("|", "\n"))
    # sigmoid(log(3)) is 0.75, so the centre is (0.25 * 1.2 + 0.5) * 32.
    bias = np.float32([np.log(3), 0, 0, 0, 5, 5])
    (tmp_path / "n.weights").write_bytes(darknet_bytes({"bias": bias, "kernel": np.full(18, 1e-6, np.float32)}))
    yolotiny.freeze(tmp_path / "n.weights", tmp_path / "b", onnx_only=True)
    found = yolotiny.Predictor(tmp_path / "b")(np.zeros((32, 32, 3), np.uint8))
    np.testing.assert_allclose(found.boxes, [[21.6, 12, 29.6, 20]], atol=0.01)
