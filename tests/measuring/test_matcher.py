"""The matcher and what is read from its outcomes, against pycocotools and arithmetic."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given, settings, strategies

import yolotiny
from benchmarks.interval_coverage import coverage, drawn
from tests.helpers import SHAPES, pycocotools_ap, pycocotools_evaluator, write_coco
from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.accuracy import Accuracy, Thresholds
from yolotiny.measuring.operating_points import confusion_matrix
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import average_precisions
from yolotiny.measuring.tables import FoundBoxes

HERE, THERE, NOWHERE = [0, 0, 10, 10], [20, 20, 10, 10], [50, 50, 10, 10]


@settings(max_examples=40)
@given(strategies.integers(0, 10**6))
def test_ap_equals_pycocotools_among_crowds_and_ties(tmp_path_factory, seed):
    """Boxes on a coarse grid tie in IoU and land exactly on its levels, and scores of one digit tie too."""
    random = np.random.default_rng(seed)
    images = random.permutation(6).tolist()

    def rows(count, last):
        boxes = (2 * random.integers([0, 0, 3, 3], [3, 3, 7, 7], (count, 4))).tolist()
        return list(
            zip(
                random.choice(images, count).tolist(), random.integers(3, size=count).tolist(), boxes, last, strict=True
            )
        )

    truth = rows(30, [0, *(random.random(29) < 0.2).astype(int).tolist()])
    found, data = write_coco(
        tmp_path_factory.mktemp("coco"), truth, rows(90, (random.integers(1, 10, 90) / 10).tolist()), images
    )
    result = yolotiny.evaluate(found, data)
    assert [result.ap, result.ap50] == pytest.approx(pycocotools_ap(data, str(found)), abs=1e-12)


def random_case(seed):
    """Boxes of all three sizes with jittered copies, among crowds. Every fourth case has one dense image."""
    random = np.random.default_rng(seed)
    is_dense = seed % 4 == 0
    images = [1] if is_dense else [1, 2, 3]
    count = random.integers(150, 260) if is_dense else random.integers(3, 30)
    sides = np.exp(random.uniform(2, 5.2, (count, 1)) + random.normal(0, 0.2, (count, 2)))
    sides[random.random(count) < 0.1] = random.choice([32, 96])
    boxes = np.hstack([random.uniform(0, 900 if is_dense else 120, (count, 2)), sides]).round(2)
    owners = np.column_stack([random.choice(images, count), random.choice(3, count, p=[0.7, 0.2, 0.1])]).tolist()
    crowds = [0, *(random.random(count - 1) < 0.06).astype(int).tolist()]
    truth = [(*owner, box, crowd) for owner, box, crowd in zip(owners, boxes.tolist(), crowds, strict=True)]
    found = []
    for row in random.integers(count, size=int(1.3 * count)):
        box = boxes[row] + random.normal(0, 0.08, 4) * np.tile(sides[row], 2) * random.choice([0, 1, 1, 2])
        found.append((*owners[row], np.abs(box).round(2).tolist(), round(random.random(), 2)))
    return truth, found, images


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_figure_equals_pycocotools_on_dense_images_and_crowds(tmp_path, first):
    for seed in range(first, first + 50):
        found, data = write_coco(tmp_path, *random_case(seed))
        content = json.loads(data.read_text())
        for entry in content["annotations"][:: 1 + seed % 3]:
            # COCO's area is the outline's, which is smaller than the box.
            entry["area"] *= 0.6 if seed % 2 else 1
        data.write_text(json.dumps(content))
        result = yolotiny.evaluate(found, data)
        expected = pycocotools_evaluator(data, str(found))
        ours = [result.ap, result.ap50, result.ap_small, result.ap_medium, result.ap_large]
        ours += [figures[name] for name in ("ap", "ap50") for figures in result.per_class.values()]
        by_class = expected.eval["precision"][..., 0, -1]
        theirs = [*expected.stats[[0, 1, 3, 4, 5]], *by_class.mean((0, 1)), *by_class[0].mean(0)]
        assert [-1 if one is None else one for one in ours] == pytest.approx(theirs, abs=1e-3), seed


@pytest.mark.parametrize(("area", "is_small"), [(800, True), ("800.5", True), (0, False), (None, False), ("", False)])
def test_a_stated_area_decides_the_size_and_a_placeholder_does_not(tmp_path, area, is_small):
    box = (1, 0, [0, 0, 40, 40])
    found, data = write_coco(tmp_path, [(*box, 0)], [(*box, 0.9)], [1])
    content = json.loads(data.read_text())
    content["annotations"][0]["area"] = area
    data.write_text(json.dumps(content))
    result = yolotiny.evaluate(found, data)
    assert (result.ap_small, result.ap_medium) == ((1, None) if is_small else (None, 1))


def test_a_perfect_file_of_150_boxes_in_three_classes_scores_1(tmp_path):
    boxes = [(1, place % 3, [12 * place, 0, 10, 10]) for place in range(150)]
    files = write_coco(tmp_path, [(*box, 0) for box in boxes], [(*box, 0.9) for box in boxes], [1])
    assert yolotiny.evaluate(*files).ap == 1
    assert yolotiny.evaluate(*files, max_boxes=25).ap == pytest.approx(51 / 101)


def test_a_model_may_give_the_limit_for_each_class(bundle):
    """Without NMS the demo has more than two boxes for each shape, so a limit for the image would show."""
    table = yolotiny.evaluate(bundle, SHAPES / "instances.json", max_boxes=2, nms=1).outcomes.to_pandas()
    found = table[table.kind == "detection"]
    assert (found.groupby(["image", "label"]).size().max(), found.groupby("image").size().max()) == (2, 6)


@pytest.fixture
def small(tmp_path):
    truth = [(1, 0, HERE, 0), (1, 1, THERE, 0), (2, 0, [0, 0, 40, 40], 1)]
    found = [(1, 0, [0, 0, 10, 8], 0.9), (1, 0, THERE, 0.6), (1, 0, NOWHERE, 0.2), (2, 0, HERE, 0.7)]
    return write_coco(tmp_path, truth, found, [1, 2], names=("=a", "b", "c"))


def test_precision_recall_and_confusion_by_arithmetic(small):
    result = yolotiny.evaluate(*small, threshold=0.5)
    assert result.at_threshold == {"score": 0.5, "precision": 0.5, "recall": 0.5, "f1": 0.5}
    assert result.best_threshold == pytest.approx({"score": 0.75, "precision": 1, "recall": 0.5, "f1": 2 / 3})
    assert yolotiny.evaluate(*small, threshold=0.1).confusion["matrix"] == [
        [1, 0, 0, 0],
        [1, 0, 0, 0],
        [0] * 4,
        [1, 0, 0, 0],
    ]


def test_the_table_has_a_row_for_each_true_box_and_each_detection(small, tmp_path):
    table = yolotiny.evaluate(*small, outcomes=tmp_path / "o.csv").outcomes.to_pandas()
    assert table.kind.tolist() == ["truth"] * 3 + ["detection"] * 4
    assert table.outcome.tolist() == ["hit", "miss", "ignored", "hit", "false", "false", "ignored"]
    assert table["match"].tolist() == [3, -1, -1, 0, -1, -1, 2]
    assert table.above_threshold.tolist() == [True, False, False, True, True, False, True]
    assert table.loc[0, ["image", "score", "iou", "x2"]].tolist() == ["im1.jpg", 0.9, 0.8, 10]
    written = pandas.read_csv(tmp_path / "o.csv")
    assert written.label[0] == "'=a"
    pandas.testing.assert_frame_equal(written.drop(columns="label"), table.drop(columns="label"), check_dtype=False)


def world(skill, seed):
    """A detector's result on 1,500 images that differ in how hard they are. The labels do not depend on the seed."""
    common = np.random.default_rng(0)
    counts = common.integers(1, 6, 1500)
    images = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    boxes = np.array([0, 0, 40, 40]) + 50.0 * (np.arange(len(images)) % 7)[:, None]
    class_ids = common.integers(2, size=len(images))
    hardness = common.uniform(0.5, 2, len(counts))[images]
    parts = (np.split(column, counts.cumsum()[:-1]) for column in (boxes, class_ids, np.zeros(len(images), bool)))
    samples = [Sample(Path(), *columns) for columns in zip(*parts, strict=True)]
    random = np.random.default_rng(seed)
    errors = random.normal(0, 1, boxes.shape) * hardness[:, None] / skill
    scores = np.float32(np.exp(-np.abs(errors).mean(1) / 20) * random.uniform(0.7, 1, len(images)))
    found = FoundBoxes(images, class_ids, np.float32(boxes + errors), scores)[np.lexsort((-scores, images))]
    return Accuracy(Outcomes.of(samples, "ab", found), found, Thresholds.same(0.5, 2))


def test_a_weight_counts_as_that_many_copies_of_an_image():
    small = drawn(world(0.2, 1), range(12))
    weights = np.random.default_rng(0).integers(4, size=(1, 12), dtype=np.uint8)
    copies = drawn(small, np.repeat(np.arange(12), weights[0]))
    np.testing.assert_allclose(average_precisions(small.outcomes, weights)[0].mean(1), copies.scores.class_ap)
    assert confusion_matrix(copies.thresholded)[:2].sum() == len(copies.outcomes.truth)


@pytest.mark.slow
def test_95_percent_intervals_cover_the_truth_about_that_often():
    """Of 150 sets, a true 95% gives 90% to 99.5% in all but one case in 200."""
    assert all(0.9 <= share <= 0.995 for share in coverage(world(0.2, 1), world(0.25, 2), size=50, sets=150))
