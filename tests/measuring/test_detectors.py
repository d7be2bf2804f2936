"""`eval` and `predict` on export folders, and `eval` and `verify` on stored detections."""

import dataclasses
import json
import shlex
import shutil

import cv2
import pytest

import yolotiny
from tests.helpers import (
    DATA,
    IMAGES,
    LABELS,
    PICODET,
    REPORTED,
    SHAPES,
    check_named,
    coco_results,
    edited_shapes,
    flip_bit,
    matched_share,
    pycocotools_ap,
)

COCO = SHAPES / "instances.json"


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    """A model that makes mistakes, its detections as COCO results, and pycocotools' AP and AP50 for them."""
    out = tmp_path_factory.mktemp("poor") / "bundle"
    yolotiny.freeze("demo", out, onnx_only=True, normalize="imagenet", masks="3,4,5;1,2,3", channels="bgr")
    results = coco_results(out, IMAGES)
    return out, results, pytest.approx(pycocotools_ap(COCO, [dict(one) for one in results]), abs=1e-3)


def figures(cli, detector, *data):
    outcome = cli("eval", detector, *(data or ("--data", COCO)), "--json")
    assert outcome.status == 0, outcome.err
    return [outcome.json["ap"], outcome.json["ap50"]]


def as_lines(results, folder="/mnt/device", names=LABELS, scale=1):
    rows = []
    for path in IMAGES:
        height, width = cv2.imread(str(path)).shape[:2]
        found = [
            {
                "label": names[one["category_id"] - 1],
                "class_id": one["category_id"] - 1,
                "score": one["score"],
                "box": box,
            }
            for one in results
            if one["image_id"] == int(path.stem)
            for x, y, w, h in [one["bbox"]]
            for box in [[scale * side for side in (x, y, x + w, y + h)]]
        ]
        rows.append(
            {"source": f"{folder}/{path.name}", "width": width * scale, "height": height * scale, "detections": found}
        )
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_yolo(results, folder, order=(0, 1, 2)):
    folder.mkdir(parents=True)
    for one in results:
        height, width = cv2.imread(str(IMAGES[one["image_id"]])).shape[:2]
        x, y, w, h = one["bbox"]
        values = (order.index(one["category_id"] - 1), (x + w / 2) / width, (y + h / 2) / height, w / width, h / height)
        with (folder / f"{one['image_id']:02}.txt").open("a") as file:
            print(*values, one["score"], file=file)


@pytest.mark.parametrize(
    ("options", "encoding"),
    [
        ({}, "utf-8"),
        ({"folder": "C:\\Users\\Me\\val set"}, "utf-16"),
        ({"names": ("Circle", "SQUARE", "triangle"), "scale": 2}, "utf-8-sig"),
        ({"names": ("0", "1", "2")}, "utf-8"),
    ],
)
def test_json_lines_as_devices_and_shells_save_them(cli, poor, tmp_path, options, encoding):
    (tmp_path / "out.txt").write_text("\n" + as_lines(poor[1], **options), encoding, newline="\r\n")
    assert figures(cli, tmp_path / "out.txt") == poor[2]


def test_what_predict_writes_scores_as_the_bundle_does(cli, poor, tmp_path):
    flags = ("--score", 0.005, "--max-boxes", 100, "--format", "coco,yolo")
    cli("predict", poor[0], SHAPES / "images", "--out", tmp_path / "r", *flags)

    def shift_ids(content):
        for entry in content["images"]:
            entry["id"] += 1
        for entry in content["annotations"]:
            entry["image_id"] += 1

    for name in ("", "detections.jsonl", "detections.coco.json"):
        assert figures(cli, tmp_path / "r" / name) == poor[2]
    # Its image_id is the file's name, which here is also the id of the image before.
    assert figures(cli, tmp_path / "r/detections.coco.json", *edited_shapes(tmp_path, shift_ids)) == poor[2]
    cli("eval", tmp_path / "r/labels", "--data", COCO).refused("no score", "line 1")


@pytest.mark.parametrize("first_id", [0, 1])
def test_coco_results_need_no_images(cli, poor, tmp_path, first_id):
    results = [{**one, "category_id": one["category_id"] - 1 + first_id} for one in poor[1]]
    (tmp_path / "r.json").write_text(json.dumps(results, indent=1), "utf-16")
    assert figures(cli, tmp_path / "r.json", "--data", shutil.copy(COCO, tmp_path)) == poor[2]


def test_yolo_files_go_by_number_or_by_their_own_class_list(cli, poor, tmp_path):
    write_yolo(poor[1], tmp_path / "plain")
    write_yolo(poor[1], tmp_path / "run/labels", order=(2, 0, 1))
    assert "another order" in cli("eval", tmp_path / "run", "--data", COCO).err
    (tmp_path / "run/classes.txt").write_text("triangle\ncircle\nsquare\n")
    for name in ("plain", "run", "run/labels"):
        assert figures(cli, tmp_path / name) == poor[2]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[:-40], ["line 24"]),
        (lambda text: text + text, ["two results"]),
        (lambda text: text.replace("device/", "device/other-"), ["about other images"]),
        (lambda text: text.replace('"score": 0.', '"score": 9', 1), ["line 1", "from 0 to 1"]),
        (lambda text: "", ["empty"]),
        (lambda text: '[{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}]', ["entry 1", "'score' is missing"]),
        (lambda text: '[{"image_id": 1, "category_id": 9, "bbox": [1, 2, 3, 4], "score": 1}]', ["category ids 9"]),
        (lambda text: '[{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, NaN], "score": 1}]', ["entry 1"]),
        (lambda text: '[{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1}, {"im', ["entry 2"]),
    ],
)
def test_unusable_detections_are_refused_with_the_cause(cli, poor, tmp_path, edit, words):
    (tmp_path / "d.jsonl").write_text(edit(as_lines(poor[1])))
    cli("eval", tmp_path / "d.jsonl", "--data", COCO).refused("d.jsonl", *words)


def test_images_without_a_result_and_results_without_an_image_are_named(cli, poor, tmp_path):
    (tmp_path / "d.jsonl").write_text(as_lines(poor[1]).replace(IMAGES[3].name, "stranger.jpg"))
    cli("eval", tmp_path / "d.jsonl", "--data", COCO).refused("stranger.jpg", "no result for 1 of", IMAGES[3].name)


def test_stored_detections_can_be_gated(cli, poor, bundle, tmp_path):
    (stored := tmp_path / "r.json").write_text(json.dumps(poor[1]))
    outcome = cli("verify", stored, "--data", COCO, "--min-ap50", 0.05, "--min-ap", 0.9, "--baseline", bundle, "--json")
    statuses = {check["name"]: check["status"] for check in outcome.json["checks"]}
    assert statuses == {"model": "skip", "accuracy": "pass", "ap": "fail", "classes": "pass", "baseline": "fail"}
    assert [check_named(outcome, "baseline")["values"][name] for name in ("ap", "ap50")] == poor[2]
    assert cli("verify", poor[0], "--data", COCO, "--baseline", stored).status == 0
    assert check_named(cli("verify", stored, "--data", COCO, "--json"), "accuracy")["status"] == "skip"
    cli("eval", stored, "--data", COCO, "--precision", "int8").refused("nothing is run")
    cli("predict", stored, IMAGES[0]).refused("r.json")


@pytest.mark.parametrize(("target", "outputs"), [("litert", "heads"), ("onnx", "decoded")])
def test_an_export_scores_as_its_bundle_does_and_its_script_is_never_run(cli, poor, tmp_path, target, outputs):
    yolotiny.export_model(poor[0], target, tmp_path / "e", outputs=outputs)
    (tmp_path / "e/run.py").write_text("raise SystemExit(9)")
    assert figures(cli, tmp_path / "e") == poor[2]
    for backend in ("paddle", "opencv"):
        cli("eval", tmp_path / "e", "--data", COCO, "--backend", backend).refused("runs as it is")
    flip_bit(next((tmp_path / "e").glob("model.*")))
    cli("predict", tmp_path / "e", IMAGES[0]).refused("changed since the export")


def test_an_export_with_nms_is_compared_above_its_own_threshold(cli, letterboxed, tmp_path):
    yolotiny.export_model(letterboxed, "onnx", tmp_path / "e", outputs="boxes")
    outcome = cli("compare", letterboxed, tmp_path / "e", "--data", COCO, "--json")
    assert (outcome.json["verdict"], outcome.json["ap"]["change"]) == ("unclear", pytest.approx(0, abs=1e-3))
    assert "at or below 0.5" in cli("predict", tmp_path / "e", IMAGES[0], "--score", 0.1).err
    for images in ((), ("--images", SHAPES / "images")):
        assert cli("verify", letterboxed, "--candidate", tmp_path / "e", *images).status == 0


@pytest.mark.slow
def test_predict_finds_paddledetections_boxes_with_an_anchor_free_export(cli, tmp_path):
    yolotiny.freeze(PICODET / "export", tmp_path / "b", onnx_only=True)
    yolotiny.export_model(tmp_path / "b", "ncnn", tmp_path / "e")
    flags = ("predict", tmp_path / "e", SHAPES / "images", "--score", 0.3, "--out", tmp_path / "r", "--json")
    found = {row["source"]: row["detections"] for row in cli(*flags).lines}
    assert matched_share(lambda path: found[str(path)], PICODET / "expected-detections.json", 0.31) >= 0.95
    assert "24 sources are done" in cli(*flags, "--resume").err


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_export_runs(cli, version):
    outcome = cli("predict", DATA / f"format-{version}/export", IMAGES[0], "--score", 0.001, "--json")
    assert (outcome.status, bool(outcome.lines[0]["detections"])) == (0, True)


def test_thresholds_for_a_recall_are_the_highest_that_reach_it_once_frozen(cli, bundle, tmp_path):
    words = shlex.split(cli("eval", bundle, "--data", COCO, "--for-recall", 0.6).out.rpartition("freeze with:")[2])
    assert cli("freeze", "--weights", bundle, "--onnx-only", "--out", tmp_path / "b", *words).status == 0
    everything = coco_results(bundle, IMAGES)
    for label, figure in yolotiny.evaluate(tmp_path / "b", COCO).per_class.items():
        scores = sorted((one["score"] for one in everything if LABELS[one["category_id"] - 1] == label), reverse=True)
        needed = -(-figure["boxes"] * 6 // 10)
        assert figure["at_threshold"]["score"] == pytest.approx(scores[needed - 1], abs=0.002)
        assert figure["at_threshold"]["recall"] >= 0.6


def test_a_threshold_is_tried_for_every_class(cli, poor):
    outcome = cli("eval", poor[0], "--data", COCO, "--threshold", 0.7, "--json").json
    assert outcome["class_scores"] == ["circle=0.7", "square=0.7", "triangle=0.7"]
    assert sum(map(sum, (row[:3] for row in outcome["confusion"]["matrix"]))) == sum(
        one["score"] > 0.7 for one in poor[1]
    )
    assert "cannot reach a recall of 1" in cli("eval", poor[0], "--data", COCO, "--for-recall", 1).err
    cli("eval", poor[0], "--data", COCO, "--threshold", 0.7, "--for-recall", 0.5).refused("only one")


def test_an_evaluation_is_still_plain_data(bundle):
    assert json.loads(json.dumps(dataclasses.asdict(yolotiny.evaluate(bundle, COCO))))["images"] == 24


def test_a_keras_lists_own_classes_are_found_and_without_them_the_order_is_questioned(cli, bundle, tmp_path):
    folder = shutil.copytree(REPORTED / "keras-list", tmp_path / "k")
    assert figures(cli, bundle, "--data", folder / "_annotations.txt")[1] == 1
    (folder / "_classes.txt").unlink()
    assert (
        "would be 1.000 with the classes in another order"
        in cli("eval", bundle, "--data", folder / "_annotations.txt").err
    )


@pytest.mark.parametrize("labels", ["voc", "yolo"])
def test_a_folder_of_predictions_is_read_with_the_original_images(cli, bundle, tmp_path, labels):
    originals = shutil.copytree(SHAPES / "images", tmp_path / "originals")
    cli("predict", bundle, originals, "--out", tmp_path / "r", "--format", f"images,{labels}")
    assert figures(cli, bundle, "--data", tmp_path / "r")[0] > 0.99
    originals.rename(tmp_path / "moved")
    cli("eval", bundle, "--data", tmp_path / "r").refused("drew boxes on", "--images")
    assert figures(cli, bundle, "--data", tmp_path / "r", "--images", tmp_path / "moved")[0] > 0.99
