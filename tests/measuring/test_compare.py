"""`compare`, and the labels that `eval` finds suspect."""

import json

import numpy as np
import pytest

import yolotiny
from benchmarks.spoiled_labels import faults_found, measured
from tests.helpers import IMAGES, REAL, SHAPES, coco_results, edited_shapes, needs_real_data, pycocotools_ap

COCO = SHAPES / "instances.json"


def test_a_model_against_itself_is_unclear(cli, bundle):
    result = cli("compare", bundle, bundle, "--data", COCO, "--json").json
    assert (result["verdict"], result["ap50"]["interval"], result["images"]) == ("unclear", [0, 0], [])
    assert "Verdict: unclear" in cli("compare", bundle, bundle, "--data", COCO).out


def test_looser_boxes_are_worse_though_ap50_is_the_same(bundle, quick_freeze):
    anchors = np.array([10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319])
    loose = quick_freeze(anchors=0.88 * anchors)
    result = yolotiny.compare(bundle, loose, COCO)
    expected = [pycocotools_ap(COCO, coco_results(one, IMAGES))[0] for one in (bundle, loose)]
    assert [result.ap["old"], result.ap["new"]] == pytest.approx(expected, abs=1e-3)
    assert (result.verdict, result.ap50["change"], result.ap["interval"][1] < 0) == ("worse", 0, True)
    assert yolotiny.compare(loose, bundle, COCO).verdict == "better"


def test_the_images_and_the_class_that_changed_are_named(bundle, quick_freeze, tmp_path):
    """The new detector has its classes in another order, and misses the circles of some images."""
    results = [one for one in coco_results(bundle, IMAGES) if one["category_id"] != 1 or one["image_id"] >= 12]
    (tmp_path / "new.json").write_text(json.dumps(results))
    flags = edited_shapes(tmp_path, lambda content: content["categories"].append({"id": 0, "name": "unused"}))
    result = yolotiny.compare(bundle, tmp_path / "new.json", flags[1], images=flags[3])
    truth = json.loads(COCO.read_text())["annotations"]
    hurt = {IMAGES[one["image_id"]] for one in truth if one["category_id"] == 1 and one["image_id"] < 12}
    assert {one["image"] for one in result.images} == set(map(str, hurt))
    assert all(one["new"]["misses"] > one["old"]["misses"] and one["change"] < 0 for one in result.images)
    assert [label for label, one in result.per_class.items() if one["interval"][1] < 0] == ["circle"]


def test_data_that_fits_neither_is_refused(cli, bundle, tmp_path):
    def elsewhere(content):
        for entry in content["annotations"]:
            entry["bbox"] = [0, 0, 9, 9]

    cli("compare", bundle, bundle, *edited_shapes(tmp_path, elsewhere)).refused("fits neither")


def test_each_kind_of_spoiled_label_is_named(cli, bundle, tmp_path):
    expected = {}

    def spoil(content):
        entries = content["annotations"]
        firsts = {entry["image_id"]: entry for entry in entries[::-1]}
        crowded = [image for image in firsts if sum(entry["image_id"] == image for entry in entries) > 1]
        wrong, missing, doubled, moved, emptied = (firsts[image] for image in crowded[:5])
        wrong["category_id"] = wrong["category_id"] % 3 + 1
        entries.remove(missing)
        entries.append({**doubled, "id": 999, "bbox": [side + 1 for side in doubled["bbox"]]})
        moved["bbox"][0] += moved["bbox"][2] / 2
        entries[:] = [entry for entry in entries if entry["image_id"] != emptied["image_id"]]
        kinds = ("wrong class", "missing box", "duplicate", "badly placed box", "emptied file")
        expected.update({str(IMAGES[image]): kind for image, kind in zip(crowded, kinds, strict=False)})

    suspects = cli("eval", bundle, *edited_shapes(tmp_path, spoil), "--json").json["suspect_labels"]
    assert {one["image"]: one["kind"] for one in suspects[:5]} == expected
    assert all(one["score"] < 0.5 for one in suspects[5:])
    assert all(one["score"] < 0.5 for one in yolotiny.evaluate(bundle, COCO).suspect_labels)


@needs_real_data
def test_most_of_eight_spoiled_labels_of_bccd_are_among_the_first_25(tmp_path):
    yolotiny.freeze(REAL / "bccd/yolo-v3-tiny", tmp_path / "b", labels=REAL / "bccd/labels.txt", onnx_only=True)
    outcomes = measured(tmp_path / "b", REAL / "bccd").for_suspects
    assert np.median([len(faults_found(outcomes, seed)) for seed in range(31)]) >= 6
