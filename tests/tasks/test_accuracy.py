import json
import shlex

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yolotiny
from tests.helpers import SHAPES

DATA = SHAPES / "instances.json"


def test_eval_equals_pycocotools_on_a_poor_model(cli, quick_freeze, tmp_path):
    poor = quick_freeze(normalize="imagenet", masks="3,4,5;1,2,3")
    cli(
        "predict",
        poor,
        SHAPES / "images",
        "--score",
        0.005,
        "--max-boxes",
        100,
        "--out",
        tmp_path / "o",
        "--format",
        "coco",
    )
    truth = COCO(DATA)
    evaluator = COCOeval(truth, truth.loadRes(str(tmp_path / "o/detections.coco.json")), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    result = cli("eval", poor, "--data", DATA, "--json").json
    assert 0.05 < result["ap50"] < 0.99
    assert [result["ap"], result["ap50"]] == pytest.approx(evaluator.stats[:2], abs=1e-3)
    assert result["per_class"]["square"]["ap50"] == pytest.approx(
        evaluator.eval["precision"][0, :, 1, 0, 2].mean(), abs=1e-3
    )


def test_no_detections_score_zero(bundle):
    assert yolotiny.evaluate(bundle, DATA, score=1).ap == 0


@pytest.mark.parametrize(
    ("wrong", "suggested"),
    [
        ({}, {}),
        ({"normalize": "none"}, {"normalize": "symmetric"}),
        ({"masks": "0,1,2;3,4,5"}, {"masks": "3,4,5;0,1,2"}),
        ({"labels": "square,triangle,circle"}, {"labels": "circle,square,triangle"}),
        (
            {"anchors": "5,7,11.5,13.5,18.5,29,40.5,41,67.5,84.5,172,159.5"},
            {"anchors": "10,14,23,27,37,58,81,82,135,169,344,319"},
        ),
    ],
)
def test_diagnose_finds_the_wrong_setting_and_its_command_mends_it(cli, quick_freeze, wrong, suggested):
    result = cli("diagnose", quick_freeze(**wrong), "--data", DATA, "--json").json
    assert result["suggested"] == suggested
    if suggested:
        words = shlex.split(result["command"])
        assert cli("freeze", *words[1:]).status == 0
        assert yolotiny.evaluate(words[words.index("--out") + 1], DATA).ap == pytest.approx(0.896, abs=0.005)


def test_diagnose_from_unlabelled_images_says_what_is_not_clear(quick_freeze):
    result = yolotiny.diagnose(quick_freeze(normalize="imagenet"), images=SHAPES / "images")
    assert result.suggested == {"normalize": "symmetric"}
    # The shapes have random colours, so nothing tells red from blue.
    assert "RGB against BGR is not clear" in " ".join(result.notes)


def test_no_suggestion_from_two_images(quick_freeze, tmp_path):
    coco = json.loads(DATA.read_text())
    few = {**coco, "images": coco["images"][:2], "annotations": [a for a in coco["annotations"] if a["image_id"] < 2]}
    (tmp_path / "few.json").write_text(json.dumps(few))
    assert (
        yolotiny.diagnose(
            quick_freeze(masks="3,4,5;1,2,3"), data=tmp_path / "few.json", images=SHAPES / "images"
        ).suggested
        == {}
    )
