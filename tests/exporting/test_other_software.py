"""Files for other people's code: Ultralytics' layout, Frigate, and split heads, each read by its reader's rules."""

import ast
import json
import re
import shutil
import zipfile

import cv2
import numpy as np
import onnx
import pytest
import yaml

import yolotiny
from tests.helpers import (
    DATA,
    EVERYTHING,
    IMAGES,
    INT8,
    LABELS,
    NEWER_LAYERS,
    PICODET,
    REAL,
    SHAPES,
    check_named,
    needs_real_data,
    save_darknet,
    write_for,
)
from yolotiny.boxes import iou
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.extras import require
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.numpy_ops import NumpyOperations
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.table import open_session
from yolotiny.spec.preprocessing import Channels, Normalization, Preprocessing
from yolotiny.verifying.export_checks import check_decoding

ODD_LABELS = ["7 up", 'it\'s "猫": {x}', "no"]
SOURCES = {
    "anchors": ("demo", {}),
    "aligned distances, imagenet": (PICODET / "export", {}),
    "centre and size": (DATA / "format-3/centre-size", {}),
    "grey": (EVERYTHING, {}),
    "squared sizes, bgr": (NEWER_LAYERS, {"channels": "bgr"}),
}


def run_onnx(path, tensor):
    session = require("onnxruntime").InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {session.get_inputs()[0].name: tensor}), strict=True))


def drawn_boxes(image):
    """Return the corners and the class of each shape, from the data set's own file."""
    truth = json.loads((SHAPES / "instances.json").read_text())
    (image_id,) = (one["id"] for one in truth["images"] if one["file_name"].endswith(image.name))
    names = {one["id"]: one["name"] for one in truth["categories"]}
    own = (one for one in truth["annotations"] if one["image_id"] == image_id)
    return [(np.array([x, y, x + w, y + h]), names[one["category_id"]]) for one in own for x, y, w, h in [one["bbox"]]]


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_head_and_input_gives_the_references_boxes_in_each_target(tmp_path, source):
    weights, options = SOURCES[source]
    weights = save_darknet(tmp_path, weights) if "\n" in str(weights) else weights
    model = load_model(weights, Choices(**options)).model.folded()
    kinds = [(name, Outputs.ULTRALYTICS) for name in ("onnx", "openvino", "ncnn", "litert")]
    for name, outputs in [*kinds, ("onnx", Outputs.SPLIT)]:
        target = TARGETS[name]
        request = ExportRequest(model, Outputs.HEADS).postprocessing_at(outputs)
        target.write(request, tmp_path)
        assert check_decoding(target.runtimes[0], tmp_path / target.file, target, request)[0] > 0


@pytest.mark.parametrize("seed", range(12))
def test_the_graph_turns_rgb_from_0_to_1_into_any_models_input(seed):
    random = np.random.RandomState(seed)
    normalize = Normalization.of(*random.uniform(1, 200, (2, 1 + 2 * (seed % 2))))
    planes = 1 if seed % 3 == 2 else 3
    steps = Preprocessing(8, 4, normalize=normalize, channels=list(Channels)[seed % 3 % 2], planes=planes)
    bgr = random.randint(0, 256, (1, 4, 8, 3), np.uint8)
    found = ultralytics_layout.own_input(NumpyOperations({}), bgr[..., ::-1].transpose(0, 3, 1, 2) / 255, steps)
    # OpenCV rounds a grey to whole levels.
    np.testing.assert_allclose(found, steps.to_input(bgr), atol=(0.51 if planes == 1 else 0.001) / min(normalize.std))


def test_a_file_that_forgets_its_normalisation_is_refused(cli, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(ultralytics_layout, "own_input", lambda ops, rgb, steps: rgb)
    for number_format in ("fp32", "fp16"):
        flags = "--outputs", "ultralytics", "--number-format", number_format
        outcome = cli("export", bundle, "--to", "ncnn", *flags, "--out", tmp_path / "e")
        assert (outcome.status, (tmp_path / "e").exists()) == (1, False)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    out = tmp_path_factory.mktemp("odd") / "bundle"
    yolotiny.freeze("demo", out, onnx_only=True, labels=ODD_LABELS, size="288x256")
    return out


def test_the_loaders_get_their_metadata_and_folder_names(cli, odd, tmp_path):
    expected = {"names": dict(enumerate(ODD_LABELS)), "imgsz": [256, 288], "stride": 32}
    outcome = cli("export", odd, "--to", "ncnn", "--outputs", "ultralytics", "--out", tmp_path / "e")
    assert "trained on stretched images" in outcome.err
    loaded = tmp_path / "e/model_ncnn_model"
    assert expected.items() <= yaml.safe_load((loaded / "metadata.yaml").read_text()).items()
    assert (loaded / "model.bin").read_bytes() == (tmp_path / "e/model.bin").read_bytes()
    # In place, its first layer would write into an array that ncnn does not own.
    assert (loaded / "model.param").read_text().splitlines()[4].startswith("Crop")
    for candidate in (tmp_path / "e", loaded):
        assert yolotiny.verify(odd, candidate=candidate).passed

    model = load_model(odd, Choices()).model.folded()
    stated = {
        one.key: one.value for one in onnx.load(write_for("onnx", model, tmp_path, Outputs.ULTRALYTICS)).metadata_props
    }
    assert ({key: ast.literal_eval(stated[key]) for key in expected}, stated["task"]) == (expected, "detect")
    path = write_for("litert", model, tmp_path, Outputs.ULTRALYTICS)
    assert list(json.loads(zipfile.ZipFile(path).read("metadata.json"))["names"].values()) == ODD_LABELS
    table = open_session(Artifact(path, TARGETS["litert"].runtimes[0], model.spec)).run(
        np.zeros((1, 256, 288, 3), "f4")
    )
    assert 0.9 < table["output0"][0, :2].max() < 1


@pytest.mark.parametrize("target", ["onnx", pytest.param("litert", marks=pytest.mark.slow)])
def test_int8_decodes_in_float_and_is_gated_as_it_will_be_used(bundle, tmp_path, target):
    options = {"outputs": "ultralytics", "size": 256, **INT8, "max_drop": 0.3}
    exported = yolotiny.export_model(bundle, target, tmp_path / "e", **options)
    record = json.loads((tmp_path / "e/export.json").read_text())
    used = record["input"]["resize"], record["input"]["padding"], record["thresholds"]["nms"], record["multilabel"]
    assert (used, record["input"]["type"]) == (("letterbox", 114, 0.7, False), "float32")
    (gate,) = (check.values for check in exported.checks if check.name == "accuracy")
    predictor = yolotiny.Predictor(tmp_path / "e")
    lines = [json.dumps({"source": str(image), **predictor(image, score=0.005).to_json()}) for image in IMAGES]
    (tmp_path / "found.jsonl").write_text("\n".join(lines))
    assert yolotiny.evaluate(tmp_path / "found.jsonl", INT8["data"]).ap50 == pytest.approx(gate["ap50_on_all_images"])
    # In int8, boxes in pixels would have 256 values at most.
    table = predictor._engine.sessions[0].from_pixels(cv2.resize(cv2.imread(str(IMAGES[0])), (256, 256)))["output0"]
    assert len(np.unique(table[0, :4])) > 256


@needs_real_data
@pytest.mark.slow
def test_a_larger_input_makes_up_for_the_letterbox(tmp_path):
    """The model was trained on stretched images, and in a letterbox of its own size its AP50 falls by 0.09."""
    yolotiny.freeze(REAL / "bccd/yolo-v3-tiny", tmp_path / "b", onnx_only=True, labels=REAL / "bccd/labels.txt")
    options = {"outputs": "ultralytics", "data": REAL / "bccd", "split": "test", "max_drop": 0.02}
    with pytest.raises(yolotiny.YolotinyError, match="in a letterbox, with its own NMS"):
        yolotiny.export_model(tmp_path / "b", "onnx", tmp_path / "e", size=256, **options)
    exported = yolotiny.export_model(tmp_path / "b", "onnx", tmp_path / "e", **options)
    (chosen,) = (one for one in exported.candidates if one.chosen)
    assert (chosen.size[0] > 256, chosen.ap50 > 0.869 - 0.01) == (True, True)


def frigate_finds(folder, crop):
    """Frigate's rules for `yolo-generic`: its config, its label map, a square crop as x / 255, and one output."""
    config = yaml.safe_load((folder / "frigate.yml").read_text())["model"]
    assert (config["model_type"], config["input_tensor"], config["input_dtype"]) == ("yolo-generic", "nchw", "float")
    numbered = (
        line.split(" ", 1) for line in (folder / config["labelmap_path"].rpartition("/")[2]).read_text().splitlines()
    )
    labels = {int(number): label for number, label in numbered}
    side = config["width"]
    tensor = cv2.resize(crop, (side, config["height"]))[None, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255)
    (output,) = run_onnx(folder / config["path"].rpartition("/")[2], tensor).values()
    rows = output[0].T if output.shape[1] < output.shape[2] else output[0]
    rows = rows[rows[:, 4:].max(1) > 0.4]
    corner_and_size = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * len(crop) / side
    kept = cv2.dnn.NMSBoxes(corner_and_size.tolist(), rows[:, 4:].max(1).tolist(), 0.4, 0.4)
    corners = np.hstack([corner_and_size[:, :2], corner_and_size[:, :2] + corner_and_size[:, 2:]])
    return [(corners[place], labels[rows[place, 4:].argmax()]) for place in np.ravel(kept)]


def test_a_decoder_by_frigates_rules_finds_the_drawn_shapes(cli, odd, tmp_path):
    assert "Exporting at 288x288" in cli("export", odd, "--for", "frigate", "--out", tmp_path / "e").err
    assert yaml.safe_load((tmp_path / "e/frigate.yml").read_text())["objects"]["track"] == ODD_LABELS
    assert "Frigate itself was not run" in (tmp_path / "e/README.md").read_text()
    squares = [image for image in IMAGES if len(set(cv2.imread(str(image)).shape[:2])) == 1]
    assert len(squares) > 4
    for image in squares:
        found = frigate_finds(tmp_path / "e", cv2.imread(str(image)))
        assert len(found) == len(drawn_boxes(image))
        for box, shape in drawn_boxes(image):
            assert any(label == ODD_LABELS[LABELS.index(shape)] and iou(box, one) > 0.7 for one, label in found)


def test_what_such_code_would_misread_is_refused(cli, bundle, quick_freeze, tmp_path):
    out = "--out", tmp_path / "e"
    cli("export", bundle, "--for", "frigate", "--outputs", "heads", *out).refused("Frigate cannot read")
    cli("export", bundle, "--for", "frigate", "--batch", 2, *out).refused("one image at a time")
    cli("export", bundle, "--to", "ncnn", "--outputs", "split", *out).refused("cannot hold")
    cli("export", bundle, "--to", "onnx", "--outputs", "boxes", "--number-format", "fp16", *out).refused("Use fp32")
    with_background = quick_freeze(background="0")
    cli("export", with_background, "--to", "onnx", "--outputs", "ultralytics", *out).refused("--background none")


def test_a_model_without_a_network_gets_the_layout_too(tmp_path):
    source = shutil.copytree(DATA / "format-4/without-network", tmp_path / "b")
    yolotiny.export_model(source, out=tmp_path / "e", for_device="frigate")
    image = next(image for image in IMAGES if len(set(cv2.imread(str(image)).shape[:2])) == 1)
    assert len(frigate_finds(tmp_path / "e", cv2.imread(str(image)))) == len(drawn_boxes(image))


@needs_real_data
@pytest.mark.slow
def test_a_graph_that_selects_few_boxes_still_has_more_rows_than_columns(tmp_path):
    yolotiny.freeze(REAL / "onnx/yolov9-wholebody.onnx", tmp_path / "b", onnx_only=True)
    yolotiny.export_model(tmp_path / "b", "onnx", tmp_path / "e", outputs="ultralytics")
    (table,) = run_onnx(tmp_path / "e/model.onnx", np.zeros_like(np.load(tmp_path / "e/sample.npy"))).values()
    assert table.shape[2] > table.shape[1] == 4 + 25
    assert yolotiny.verify(tmp_path / "b", candidate=tmp_path / "e").passed


def test_a_model_keeps_the_layout_that_it_came_in_unless_that_is_slower(cli, bundle, tmp_path, monkeypatch):
    def kind(source, device, *flags):
        outcome = cli("export", source, "--for", device, *flags, "--out", tmp_path / "e")
        return json.loads((tmp_path / "e/export.json").read_text())["output_kind"], outcome.err

    model = load_model(bundle, Choices()).model.folded()
    came = write_for("onnx", model, tmp_path, Outputs.ULTRALYTICS)
    settings = {"resize": "letterbox", "padding": 114, "nms": 0.7, "multilabel": False, "normalize": "unit"}
    yolotiny.freeze(came, tmp_path / "first", onnx_only=True, **settings)
    yolotiny.freeze(tmp_path / "first", tmp_path / "b", onnx_only=True)
    assert kind(tmp_path / "b", "jetson")[0] == "ultralytics"
    yolotiny.freeze(tmp_path / "first", tmp_path / "own-nms", onnx_only=True, nms=0.3)
    postprocessing, said = kind(tmp_path / "own-nms", "jetson")
    assert (postprocessing, "another resize, NMS or class thresholds" in said) == ("heads", True)
    monkeypatch.setattr("yolotiny.optimizing.export_search.images_per_second", lambda *_: [94, 100])
    postprocessing, said = kind(tmp_path / "b", "raspberry-pi")
    assert (postprocessing, "94% of the speed" in said, "add --outputs ultralytics" in said) == ("heads", True, True)
    monkeypatch.setattr("yolotiny.optimizing.export_search.images_per_second", lambda *_: [96, 100])
    flags = "--number-format", "fp32", "--size", 256, "--data", SHAPES / "instances.json"
    assert kind(tmp_path / "b", "raspberry-pi", *flags)[0] == "ultralytics"


def test_hailo_gets_six_named_end_nodes_and_the_normalisation_in_its_terms(cli, tmp_path):
    yolotiny.freeze(DATA / "ppyoloe-plus/export", tmp_path / "b", onnx_only=True, normalize="imagenet", channels="bgr")
    yolotiny.export_model(tmp_path / "b", out=tmp_path / "e", for_device="hailo")
    readme = (tmp_path / "e/README.md").read_text()
    ends = ast.literal_eval(re.search(r"end_node_names=(\[.*\])", readme)[1])
    graph = onnx.load(tmp_path / "e/model.onnx").graph
    kinds = {node.name: node.op_type for node in graph.node}
    assert ([kinds[name] for name in ends], [one.name for one in graph.output]) == (["Conv", "Sigmoid"] * 3, ends)
    # Four sides of 17 bins and three classes, the finest grid first.
    shapes = [[side.dim_value for side in one.type.tensor_type.shape.dim][1:3] for one in graph.output]
    assert ([width for width, _ in shapes], shapes[0][1]) == ([68, 3] * 3, 4 * shapes[-1][1])
    assert "normalization([103.53, 116.28, 123.675], [57.375, 57.12, 58.395])" in readme
    outcome = cli("verify", tmp_path / "b", "--candidate", tmp_path / "e", "--json")
    assert check_named(outcome, "candidate")["status"] == "pass"


def test_rockchip_gets_split_heads_that_give_the_bundles_boxes(bundle, tmp_path):
    yolotiny.export_model(bundle, out=tmp_path / "e", for_device="rockchip")
    readme = (tmp_path / "e/README.md").read_text()
    assert "mean_values=[[127.5, 127.5, 127.5]], std_values=[[127.5, 127.5, 127.5]]" in readme
    assert onnx.load(tmp_path / "e/model.onnx").opset_import[0].version == 12
    found, expected = (yolotiny.Predictor(one)(IMAGES[0]) for one in (tmp_path / "e", bundle))
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
