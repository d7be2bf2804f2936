"""The one accuracy gate, through each command that has it, on models and data that are really wrong."""

import shutil

import numpy as np
import pytest

import yolotiny
from benchmarks.damages import class_shifted
from tests.helpers import REAL, SHAPES, check_named, edited_shapes, needs_real_data, rotate_names, snapshot
from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.dataset import Sample
from yolotiny.exporting.onnx_writer import float_graph
from yolotiny.measuring.accuracy import Accuracy, Thresholds
from yolotiny.measuring.data_fit import other_class_order
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.optimizing.quantization import recipe
from yolotiny.predicting.detections import Detections
from yolotiny.verifying.accuracy_gate import Gate, Limits

DATA = ("--data", SHAPES / "instances.json")
ANCHORS = np.array([10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319])


def as_shares(content):
    for entry in content["annotations"]:
        entry["bbox"] = [side / 320 for side in entry["bbox"]]


def exchange_two_names(content):
    first, second, _ = content["categories"]
    first["name"], second["name"] = second["name"], first["name"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(as_shares, "fractions of the image"), (rotate_names, "another order"), (exchange_two_names, "another order")],
)
def test_no_command_validates_on_data_that_does_not_fit(cli, letterboxed, quick_freeze, tmp_path, spoil, cause):
    data = edited_shapes(tmp_path, spoil)
    broken = quick_freeze(normalize="none")
    baseline = check_named(cli("verify", broken, "--baseline", letterboxed, *data, "--json"), "baseline")
    assert (baseline["status"], cause in baseline["detail"]) == ("fail", True)
    outcome = cli("verify", letterboxed, "--candidate", letterboxed / "model.onnx", *data, "--json")
    assert check_named(outcome, "candidate accuracy")["status"] == "fail"
    copy = shutil.copytree(letterboxed, tmp_path / "copy")
    out = ("--out", tmp_path / "out")
    for command in (("optimize",), ("slim", *out), ("export", "--to", "litert", "--precision", "int8", *out)):
        cli(command[0], copy, *command[1:], *data).refused("does not fit", cause)
    assert (snapshot(copy), (tmp_path / "out").exists()) == (snapshot(letterboxed), False)


@pytest.mark.parametrize(("images", "is_named"), [(2, False), (6, True)])
def test_two_of_many_classes_are_called_exchanged_only_if_enough_images_show_it(images, is_named):
    boxes = np.array([0.0, 0, 9, 9]) + 10 * np.arange(10)[:, None]
    shown = [np.arange(0 if image < images else 2, 10) for image in range(12)]
    samples = [Sample(SHAPES, boxes[one], one, np.zeros(len(one), bool)) for one in shown]
    exchanged = np.array([1, 0, *range(2, 10)])
    found = [Detections(boxes[one], np.ones(len(one)), exchanged[one], one, 99, 99) for one in shown]
    cause = other_class_order(Outcomes.of(samples, "abcdefghij", FoundBoxes.of(found)), "data")
    assert ("0.800, and would be 1.000" in (cause or "")) == is_named


def test_labels_in_another_order_fail_without_any_floor(cli, quick_freeze):
    outcome = cli("verify", quick_freeze(labels="square,circle,triangle"), *DATA, "--json")
    assert (outcome.status, "square on circle" in check_named(outcome, "accuracy")["detail"]) == (1, True)


@pytest.mark.parametrize("outputs", ["heads", "boxes"])
def test_an_export_is_held_to_the_bundle_at_its_own_size(cli, letterboxed, tmp_path, outputs):
    export = ("export", letterboxed, "--to", "onnx", "--outputs", outputs, "--out", tmp_path / "e")
    outcome = cli(*export, "--size", 64, *DATA)
    assert (outcome.status, ", from 0.9" in outcome.err, (tmp_path / "e").exists()) == (1, True, False)
    cli(*export, "--data", tmp_path / "absent.json").refused("absent.json")


def test_int8_that_loses_a_class_is_not_kept_whatever_the_mean_allows(cli, letterboxed, tmp_path, monkeypatch):
    attempts = recipe.int8_attempts
    wrong = float_graph(class_shifted(open_bundle(letterboxed).read_model().folded(), 0, -30))
    monkeypatch.setattr(recipe, "int8_attempts", lambda _, *rest: [next(attempts(wrong, *rest))])
    flags = (*DATA, "--max-drop", 0.45)
    rows = cli(
        "optimize", shutil.copytree(letterboxed, tmp_path / "b"), *flags, "--backend", "onnxruntime", "--json"
    ).json
    (int8,) = (row for row in rows if row["precision"] == "int8")
    assert (int8["drop"] < 0.45, int8["kept"], "circle fell" in int8["detail"]) == (True, False, True)
    outcome = cli("export", letterboxed, "--to", "onnx", "--precision", "int8", *flags, "--out", tmp_path / "e")
    assert (outcome.status, "These classes lost too much: circle" in outcome.err) == (1, True)


def test_looser_boxes_fail_by_ap_though_ap50_holds(cli, bundle, quick_freeze):
    gate = ("verify", quick_freeze(anchors=0.9 * ANCHORS), "--baseline", bundle, *DATA, "--json")
    outcome = cli(*gate, "--min-ap50", 0.99, "--min-ap", 0.85)
    assert [one["name"] for one in outcome.json["checks"] if one["status"] == "fail"] == ["ap", "baseline"]
    values = check_named(outcome, "baseline")["values"]
    assert (values["ap50_drop"], values["max_ap_drop"], values["baseline_ap"]) == pytest.approx(
        (0, 0.05, 0.896), abs=1e-3
    )
    assert cli(*gate, "--max-ap-drop", 0.5).status == 0


def test_the_defaults_of_the_limits():
    assert [Limits(drop).ap for drop in (0, 0.01, 0.04)] == [0.05, 0.05, 0.08]
    counts = np.array([0, 2, 10, 100])
    assert Limits(0.01).of_classes(counts, counts).tolist() == [2, 1, 0.2, 0.1]


@pytest.mark.parametrize(
    ("images", "missed_in", "is_lost"),
    [(5, 1, False), (5, 3, True), (1, 1, True), (40, 2, False), (40, 8, True)],
)
def test_a_herd_that_is_missed_counts_as_one_image(images, missed_in, is_lost):
    boxes = np.array([0.0, 0, 9, 9]) + 10 * np.arange(6)[:, None]
    classes = np.array([0, 1, 1, 1, 1, 1])
    samples = [Sample(SHAPES, boxes, classes, np.zeros(6, bool))] * images

    def finding(counts):
        found = [Detections(boxes[:n], np.ones(n), classes[:n], classes[:n], 99, 99) for n in counts]
        outcomes = Outcomes.of(samples, ["tree", "giraffe"], FoundBoxes.of(found))
        return Accuracy(outcomes, outcomes.found, Thresholds.same(0.5, 2))

    gate = Gate(finding([6] * images), Limits(0.01), "the model", "data")
    loss = gate.loss(finding([1] * missed_in + [6] * (images - missed_in)))
    assert list(loss.classes) == (["giraffe"] if is_lost else [])


@needs_real_data
@pytest.mark.slow
def test_on_bccd_smaller_anchors_and_one_weak_class_fail(cli, tmp_path):
    options = {"labels": REAL / "bccd/labels.txt", "onnx_only": True}
    yolotiny.freeze(REAL / "bccd/yolo-v3-tiny", tmp_path / "right", **options)
    yolotiny.freeze(tmp_path / "right", tmp_path / "small", anchors=0.9 * ANCHORS, **options)
    data = ("--data", REAL / "bccd", "--split", "test", "--json")
    baseline = check_named(cli("verify", tmp_path / "small", "--baseline", tmp_path / "right", *data), "baseline")
    assert baseline["status"] == "fail"
    assert [baseline["values"][name] for name in ("ap50", "ap")] == pytest.approx([0.888, 0.442], abs=2e-3)
    outcome = cli("verify", tmp_path / "right", "--min-recall", 0.7, "--min-class-recall", 0.7, *data)
    assert [check_named(outcome, name)["status"] for name in ("recall", "class recall")] == ["pass", "fail"]
    assert check_named(outcome, "class recall")["values"]["class_recall"] == pytest.approx(0.594, abs=1e-3)
