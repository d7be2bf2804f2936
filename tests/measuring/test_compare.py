"""`compare`, and the labels that `eval` finds suspect."""

import json
import shutil

import numpy as np
import pytest

import yolotiny
from benchmarks.spoiled_labels import faults_found, measured
from tests.helpers import IMAGES, REAL, SHAPES, coco_results, edited_shapes, needs_real_data, pycocotools_ap, write_coco
from yolotiny.datasets.formats import read_dataset
from yolotiny.verifying.stress_gate import STRESSES, Copies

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


def test_a_threshold_that_loses_recall_is_worse_though_ap_is_the_same(bundle, quick_freeze):
    result = yolotiny.compare(bundle, quick_freeze(score=0.97), COCO)
    assert (result.verdict, result.ap["change"], result.at_threshold["recall"]["new"] < 0.9) == ("worse", 0, True)
    assert "recall fell from 1.000" in result.reasons[0]
    assert all(one["change"] < 0 for one in result.images)


def test_tighter_boxes_do_not_make_up_for_a_loss_at_the_threshold(quick_freeze):
    loose = quick_freeze(anchors=0.88 * np.array([10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319]))
    timid = quick_freeze(name="timid", score=0.99)
    result = yolotiny.compare(loose, timid, COCO)
    assert (result.ap["interval"][0] > 0, result.verdict, result.images[0]["change"] < 0) == (True, "worse", True)
    other_way = yolotiny.compare(timid, loose, COCO)
    assert (other_way.verdict, "better" in other_way.summary, "worse" in other_way.summary) == ("unclear", True, True)


def test_compare_and_the_gate_see_the_loss_of_the_few_small_objects(tmp_path):
    """One object in 50 is small, so that AP50 falls by only 0.02 without them."""
    large = [(image, 0, [200 * place, 0, 150, 150]) for image in range(30) for place in range(49)]
    small = [(image, 0, [0, 300, 20, 20]) for image in range(30)]
    truth = [(*box, 0) for box in large + small]
    old, data = write_coco(tmp_path, truth, [(*box, 0.9) for box in large + small], range(30))
    old = old.rename(tmp_path / "old.json")
    new, _ = write_coco(tmp_path, truth, [(*box, 0.9) for box in large], range(30))
    result = yolotiny.compare(old, new, data)
    assert (result.ap_small["change"], result.ap_medium, result.ap_large["change"]) == (-1, None, 0)
    (failed,) = (
        one for one in yolotiny.verify(new, data=data, baseline=old, max_drop=0.05).checks if one.status == "fail"
    )
    assert "AP50 on small objects fell from 1.000 to 0.000" in failed.detail
    assert yolotiny.verify(old, data=data, baseline=new, max_drop=0.05).passed


def test_stress_scores_the_copies_that_the_gate_uses(cli, bundle, tmp_path):
    """The expected values are pycocotools', on the gate's own files."""
    stress = cli("eval", bundle, "--data", COCO, "--stress", "--report", tmp_path / "r.html", "--json").json["stress"]
    assert [one["name"] for one in stress] == ["darker", "brighter", "blurred", "noisy", "compressed"]
    copies = Copies(read_dataset(COCO).samples, STRESSES)
    for one in stress:
        folder = tmp_path / one["name"]
        folder.mkdir()
        paths = [
            shutil.copy(copy.path, folder / own.name)
            for copy, own in zip(copies.by_kind[one["name"]], IMAGES, strict=True)
        ]
        assert one["ap50"] == pytest.approx(pycocotools_ap(COCO, coco_results(bundle, paths))[1], abs=1e-3)
        assert f"<th>{one['name']}<td>{one['ap50']:.3f}" in (tmp_path / "r.html").read_text()
    assert min(one["ap50"] for one in stress) < 1
    (tmp_path / "found.json").write_text(json.dumps(coco_results(bundle, IMAGES)))
    cli("eval", tmp_path / "found.json", "--data", COCO, "--stress").refused("--stress needs a model")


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
