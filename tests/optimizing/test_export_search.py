"""`export --for`: what the search tries and chooses, its one budget, and the files that it writes."""

import json
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import yolotiny
from tests.helpers import IMAGES, PICODET, SHAPES, check_named, pycocotools_ap, python, reseal
from tests.platforms.models import assert_same_boxes, lines_of, succeeded
from yolotiny.optimizing.export_search import fastest
from yolotiny.runtimes.choices import NumberFormat

COCO = SHAPES / "instances.json"
LIMITS = ("--max-drop", 0.1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The shapes as large JPEGs on a wide ground, so that trimming and reduced decoding both pay."""
    folder = tmp_path_factory.mktemp("wide")
    content = json.loads(COCO.read_text())
    for entry in content["images"]:
        pixels = cv2.resize(cv2.imread(str(SHAPES / "images" / entry["file_name"])), None, fx=2, fy=2)
        height, width = pixels.shape[:2]
        entry.update(width=height * 3 // 2 + 256, height=height)
        widened = cv2.copyMakeBorder(pixels, 0, 0, 0, entry["width"] - width, cv2.BORDER_CONSTANT, value=[128] * 3)
        cv2.imwrite(str(folder / entry["file_name"]), widened)
    for entry in content["annotations"]:
        entry.update(bbox=[2 * side for side in entry["bbox"]], area=4 * entry["area"])
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json"


def chosen_of(report):
    (chosen,) = (one for one in report["candidates"] if one["chosen"])
    return chosen


def model_files(export):
    return {file.name: file.read_bytes() for file in export.glob("model.*")}


@pytest.mark.parametrize(("device", "target"), [("pc", "openvino"), ("raspberry-pi", "ncnn")])
def test_the_choice_is_cheaper_and_passes_verify_and_its_script_scores_alike(
    cli, letterboxed, wide, tmp_path, device, target
):
    out = tmp_path / "e"
    outcome = cli("export", letterboxed, "--for", device, "--data", wide, *LIMITS, "--out", out, "--json")
    original = outcome.json["candidates"][0]
    chosen = chosen_of(outcome.json)
    assert (outcome.json["target"], original["number_format"], original["drop"]) == (target, "fp32", 0)
    assert (chosen["flops"] < 0.75 * original["flops"], "reduced" in chosen["shortcuts"]) == (True, True)
    assert chosen["megabytes"] == pytest.approx(sum(map(len, model_files(out).values())) / 1e6, abs=0.001)
    assert outcome.err.count("images/s, expected drop") == len(outcome.json["candidates"])
    assert ("not the device's" in outcome.json["method"]) == (device != "pc")
    assert cli("verify", out, "--baseline", letterboxed, "--data", wide, *LIMITS).status == 0
    assert cli("verify", letterboxed, "--candidate", out, "--data", wide, *LIMITS).status == 0

    lines = lines_of(succeeded(python("-B", out / "run.py", "--score", 0.005, *sorted(wide.parent.glob("*.jpg")))))
    results = [
        {"image_id": image, "category_id": one["class_id"] + 1, "score": one["score"], "bbox": [x, y, r - x, b - y]}
        for image, line in enumerate(lines)
        for one in line["detections"]
        for x, y, r, b in [one["box"]]
    ]
    assert pycocotools_ap(wide, results)[1] == pytest.approx(yolotiny.evaluate(out, wide).ap50, abs=0.005)

    assert (out / "README.md").read_text().count(" chosen |") == 1
    points = ElementTree.parse(out / "candidates.svg").findall(".//{*}circle")
    assert len(points) == len(outcome.json["candidates"])


def test_a_model_that_stretches_takes_the_images_own_aspect(cli, bundle, wide, tmp_path):
    flags = ("--for", "pc", "--to", "onnx", "--number-format", "fp32", "--data", wide, "--max-drop", 0.2, "--json")
    width, height = chosen_of(cli("export", bundle, *flags, "--out", tmp_path / "e").json)["size"]
    assert width > 1.4 * height


def test_the_same_seed_gives_the_same_file_and_it_computes_in_integers(cli, letterboxed, tmp_path):
    flags = ("--to", "onnx", "--number-format", "int8", "--data", COCO, *LIMITS, "--json")
    files = []
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        outcome = cli("export", letterboxed, *flags, "--seed", seed, "--out", tmp_path / name)
        files.append(model_files(tmp_path / name))
    assert files[0] == files[1] != files[2]
    # Those of the two heads put out floats.
    assert "11 of its 13 convolutions in integers" in check_named(outcome, "integers")["detail"]
    (image,) = onnx.load(tmp_path / "first/model.onnx").graph.input
    assert image.type.tensor_type.elem_type == onnx.TensorProto.UINT8


def test_int8_that_would_run_in_float_is_refused(cli, tmp_path, monkeypatch):
    """Its hard swishes lie between each convolution and the next quantizer."""
    monkeypatch.setattr("yolotiny.optimizing.quantization.recipe.with_quantized_results", lambda graph, _: graph)
    flags = ("--to", "onnx", "--number-format", "int8", "--size", 160, "--data", COCO, "--max-drop", 1)
    outcome = cli("export", PICODET / "export", *flags, "--out", tmp_path / "e")
    assert (outcome.status, "convolutions in integers" in outcome.err, (tmp_path / "e").exists()) == (1, True, False)


@pytest.mark.parametrize("target", ["onnx", "openvino", "ncnn"])
def test_a_trimmed_file_takes_images_of_any_shape_and_any_orientation(letterboxed, tmp_path, target):
    yolotiny.export_model(letterboxed, target, tmp_path / "e", precision="fp32+trim+reduced")
    upright = Image.open(IMAGES[1]).resize((1600, 1200))
    turned = Image.Exif()
    turned[0x0112] = 6
    upright.save(tmp_path / "wide.jpg", quality=95)
    upright.rotate(90, expand=True).save(tmp_path / "turned.jpg", quality=95, exif=turned)
    upright.resize((900, 1200)).save(tmp_path / "tall.png")
    images = [IMAGES[0], tmp_path / "wide.jpg", tmp_path / "turned.jpg", tmp_path / "tall.png"]
    lines = lines_of(succeeded(python("-B", tmp_path / "e/run.py", "--score", 0.1, *images)))
    assert_same_boxes(lines[:1], letterboxed, images[:1], score_gap=0.002, pixels=0.1)
    assert_same_boxes(lines, letterboxed, images, score=0.9, score_gap=0.3, pixels=40)
    for line, found in zip(lines, yolotiny.Predictor(tmp_path / "e").stream(images, 0.1), strict=True):
        np.testing.assert_allclose([one["box"] for one in line["detections"]], found.boxes, atol=1)


def test_auto_takes_what_optimize_chose(letterboxed, tmp_path):
    def choose_int8(content):
        for variant in content["variants"]:
            variant["chosen"] = variant["precision"] == "int8+trim"

    copy = shutil.copytree(letterboxed, tmp_path / "b")
    yolotiny.optimize(copy, data=COCO, max_drop=0.1)
    reseal(copy, choose_int8)
    for target in ("onnx", "openvino"):
        yolotiny.export_model(copy, target, tmp_path / target, precision="auto")
        record = json.loads((tmp_path / target / "export.json").read_text())
        assert (record["precision"], "canvases" in record["input"]) == ("int8", True)
    with pytest.raises(yolotiny.YolotinyError, match="needs images"):
        yolotiny.export_model(copy, "ncnn", tmp_path / "ncnn", precision="auto")


def test_pruning_and_int8_share_one_budget_against_the_original(cli, bundle, tmp_path):
    flags = ("--data", COCO, "--max-drop", 0.2)
    outcome = cli("export", bundle, "--for", "raspberry-pi", *flags, "--minutes", 0, "--out", tmp_path / "e", "--json")
    chosen = chosen_of(outcome.json)
    assert ("pruned" in chosen["shortcuts"], chosen["drop"] <= 0.2) == (True, True)
    assert cli("verify", tmp_path / "e", "--baseline", bundle, *flags).status == 0


def test_a_bundle_remembers_what_is_spent(cli, tmp_path):
    def spending(drop):
        return lambda content: content["slimmed"].update(max_drop=0.1, spent={"ap50": drop, "ap": 0, "f1": 0})

    yolotiny.freeze("demo", tmp_path / "b", onnx_only=True)
    slimmed = tmp_path / "slimmed"
    yolotiny.slim(tmp_path / "b", slimmed, data=COCO, max_drop=0.1, minutes=0)
    assert json.loads((slimmed / "manifest.json").read_text())["slimmed"]["spent"]["ap50"] > 0
    smaller = ("export", slimmed, "--to", "onnx", "--size", 128, "--data", COCO, "--out", tmp_path / "e", "--json")
    reseal(slimmed, spending(0))
    cost = chosen_of(cli(*smaller, "--max-drop", 1).json)["drop"]
    limit = ("--max-drop", cost + 0.01, "--max-ap-drop", 1)
    reseal(slimmed, spending(0.05))
    assert chosen_of(cli(*smaller, "--max-drop", 1).json)["drop"] == pytest.approx(cost + 0.05)
    outcome = cli(*smaller, *limit)
    assert (outcome.status, "Pruning has spent 0.0500" in outcome.err) == (1, True)
    cli("optimize", slimmed, "--data", COCO, "--max-drop", 0.04).refused("all steps together")


class Finalist(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.mark.parametrize(
    ("speeds", "by_time", "wanted"),
    [
        ({"int8": 99, "fp32": 100}, False, "fp32"),
        ({"int8": 103, "fp32": 100}, False, "int8"),
        ({"int8": 103, "fp32": 100}, True, "fp32"),
        ({"int8": 150, "bf16": 200, "fp32": 100}, True, "bf16"),
        ({"int8": 150, "bf16": 200, "fp32": 100}, False, "int8"),
        ({"int8": 196, "bf16": 200, "fp32": 100}, True, "int8"),
        ({"fp16": 50}, False, "fp16"),
    ],
)
def test_no_format_that_measures_slower_than_fp32_is_chosen(speeds, by_time, wanted):
    timed = {Finalist(number_format=NumberFormat(name)): speed for name, speed in speeds.items()}
    assert fastest(list(timed), timed, by_time=by_time).number_format == wanted


@pytest.mark.parametrize(
    ("device", "wanted"),
    [
        ("android", {"model.param", "cpp/main.cpp"}),
        ("browser", {"model.onnx", "web/index.html"}),
        ("jetson", {"model.onnx"}),
        ("rockchip", {"model.onnx"}),
    ],
)
def test_without_images_a_device_gets_its_target_and_runner_at_the_bundles_size(bundle, tmp_path, device, wanted):
    exported = yolotiny.export_model(bundle, out=tmp_path / "e", for_device=device)
    record = json.loads((tmp_path / "e/export.json").read_text())
    assert (wanted <= set(exported.files), exported.candidates, record["input"]["width"]) == (True, [], 256)
    assert record["precision"] == ("fp16" if device == "jetson" else "fp32")


def test_wishes_that_cannot_be_met_are_refused(cli, letterboxed, tmp_path):
    export = ("export", letterboxed, "--out", tmp_path / "e")
    cli(*export).refused("--for", "--to")
    cli(*export, "--for", "toaster").refused("raspberry-pi")
    cli(*export, "--for", "coral").refused("--data")
    cli(*export, "--for", "coral", "--to", "ncnn").refused("litert")
    cli(*export, "--for", "pc", "--minutes", 1).refused("--minutes", "--data")
    cli(*export, "--for", "pc", "--on", "camera").refused("--on", "--data")
    cli(*export, "--to", "litert", "--number-format", "fp32+trim").refused("--number-format fp32")
    cli(*export, "--to", "onnx", "--number-format", "fp32+trim", "--batch", 2).refused("--batch")
    assert not (tmp_path / "e").exists()
