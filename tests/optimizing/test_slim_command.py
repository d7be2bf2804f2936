"""`yolotiny slim` as a whole: what it writes, and when it refuses."""

import json
from dataclasses import replace

import pytest

import yolotiny
from benchmarks.damages import box_zeroed
from tests.helpers import (
    MOBILENET,
    PICODET,
    SHAPES,
    coco_results,
    pycocotools_ap,
    snapshot,
)
from yolotiny.bundle.bundle import open_bundle
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.optimizing.pruning.material import image_sets
from yolotiny.optimizing.pruning.search import PruningSearch
from yolotiny.optimizing.pruning.validation import Validator

COCO = SHAPES / "instances.json"


def test_nothing_is_written_when_the_images_that_the_search_never_saw_object(cli, bundle, tmp_path, monkeypatch):
    def flattered(search, _):
        original = search._validator.original
        search.trials.append(replace(original, model=original.model.at_size((32, 32))))

    monkeypatch.setattr(PruningSearch, "run", flattered)
    monkeypatch.setattr("yolotiny.optimizing.pruning.pruner._finalists", lambda trials, *_: trials)
    outcome = cli("slim", bundle, "--out", tmp_path / "new", "--data", COCO, "--minutes", 0)
    assert (outcome.status, "search had not seen: AP50 fell" in outcome.err, list(tmp_path.iterdir())) == (1, True, [])


def test_an_accurate_model_that_is_no_faster_is_refused_for_its_speed(cli, letterboxed, tmp_path, monkeypatch):
    monkeypatch.setattr("yolotiny.optimizing.pruning.pruner.best_times", lambda models: [1.0] * len(models))
    outcome = cli("slim", letterboxed, "--data", COCO, "--out", tmp_path / "new", "--minutes", 0, "--max-drop", 0.3)
    assert (outcome.status, "ran no faster here" in outcome.err, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize(
    ("weights", "needed"),
    [("demo", 70), *(pytest.param(one / "export", None, marks=pytest.mark.slow) for one in (MOBILENET, PICODET))],
    ids=["demo", "mobilenet", "picodet"],
)
def test_the_result_is_an_ordinary_bundle(cli, tmp_path, weights, needed, monkeypatch):
    monkeypatch.setattr(Validator, "images_to_tell", lambda *_: needed)
    original, new = tmp_path / "original", tmp_path / "new"
    yolotiny.freeze(weights, original, onnx_only=True, size=256)
    before = snapshot(original)
    images = ("--data", COCO, "--images", SHAPES / "images")
    outcome = cli("slim", original, "--out", new, *images, "--max-drop", 0.3, "--minutes", 0, "--json")
    result = outcome.json
    assert ("above --max-drop 0.3. About 70 could tell" in outcome.err) == bool(needed)
    assert result["flops_after"] < result["flops_before"]
    assert result["ap50_before"] - result["ap50_after"] <= 0.3
    assert snapshot(original) == before
    assert json.loads((new / "manifest.json").read_text())["slimmed"]["flops_after"] == result["flops_after"]
    assert yolotiny.verify(new).passed
    validation = image_sets(ImageSet.read(open_bundle(new).spec.labels, COCO, SHAPES / "images", None, "")).report
    image_ids = [int(path.stem) for path in validation.paths]
    (ap_before, ap50_before), (ap_after, ap50_after) = (
        pycocotools_ap(COCO, coco_results(one, validation.paths), image_ids) for one in (original, new)
    )
    assert [result["ap50_before"], result["ap50_after"]] == pytest.approx([ap50_before, ap50_after], abs=1e-3)
    assert ap_before - ap_after <= 0.6
    again = yolotiny.freeze(new, tmp_path / "again", onnx_only=True)
    assert again["audit"] == json.loads((original / "manifest.json").read_text())["audit"]
    assert again["slimmed"]["flops_after"] == result["flops_after"]


def test_nothing_is_written_when_nothing_can_be_pruned(cli, letterboxed, tmp_path):
    """Every cut moves some box, and here none may."""
    flags = ("--images", SHAPES / "images", "--minutes", 0, "--max-drop", 0.2, "--max-ap-drop", 0)
    outcome = cli("slim", letterboxed, "--out", tmp_path / "new", *flags)
    assert (outcome.status, "No channels can be pruned" in outcome.err, list(tmp_path.iterdir())) == (1, True, [])
    assert "agreement with the original" in outcome.err
    assert "kept AP50, but AP fell by" in outcome.err


@pytest.mark.slow
def test_what_refitting_found_is_kept_when_distillation_ruins_every_model(tmp_path, monkeypatch):
    yolotiny.freeze("demo", tmp_path / "b", onnx_only=True)
    options = {"data": COCO, "max_drop": 0.2}
    plain = yolotiny.slim(tmp_path / "b", tmp_path / "plain", minutes=0, **options)
    monkeypatch.setattr("yolotiny.optimizing.pruning.search._ROUNDS", [(1, 1)])
    monkeypatch.setattr("yolotiny.optimizing.pruning.search.distil", lambda start, *_: box_zeroed(start, range(4)))
    ruined = yolotiny.slim(tmp_path / "b", tmp_path / "ruined", minutes=1, **options)
    assert (ruined.steps > 0, ruined.flops_after, ruined.ap50_after) == (True, plain.flops_after, plain.ap50_after)


def test_bad_requests_are_refused_before_any_work(cli, bundle, tmp_path):
    images = ("--images", SHAPES / "images")
    (tmp_path / "mine.txt").touch()
    cli("slim", bundle, "--out", bundle, *images).refused(bundle)
    cli("slim", bundle, "--out", tmp_path, *images).refused(tmp_path)
    cli("slim", bundle, "--out", tmp_path / "new").refused("--data", "--images")
    cli("slim", bundle, "--out", tmp_path / "new", *images, "--minutes", -1).refused("--minutes")
