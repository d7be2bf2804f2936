"""A model that is only a graph and a spec. Its answers are Paddle 1.8's for the same weights."""

import json
import shutil

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import IMAGES, INT8, REAL, SHAPES, assert_detections, needs_real_data, python, reseal
from tests.importing.from_onnx.spellings import save
from tests.importing.from_onnx.tables import INPUT, Table, demo_graph, with_unknown_layer
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.onnx_writer import save_onnx
from yolotiny.formats.onnx.nodes import OnnxNodes, declare

DATA = SHAPES / "instances.json"
EXPECTED = SHAPES / "expected-detections.json"


@pytest.fixture(scope="module", params=["decoded", "boxes"])
def source(request, tmp_path_factory):
    graph = demo_graph(request.param)
    return save(Table().of(graph) if request.param == "decoded" else graph, tmp_path_factory.mktemp("graph") / "m.onnx")


@pytest.fixture(scope="module")
def frozen(source):
    checks = yolotiny.freeze(source, source.parent / "b", **INPUT).checks
    statuses = {check.name: check.status for check in checks}
    assert [statuses[name] for name in ("audit", "network", "layout", "source graph")] == [
        "skip",
        "skip",
        "pass",
        "pass",
    ]
    return source.parent / "b"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_it_finds_paddles_boxes(frozen, backend):
    assert_detections(yolotiny.Predictor(frozen, backend), EXPECTED, SHAPES / "images")


def test_it_is_verified_evaluated_compared_and_diagnosed(frozen, source, bundle):
    verdict = yolotiny.verify(frozen, weights=source, data=DATA, min_ap50=0.99, require=["openvino"])
    assert verdict, verdict.checks
    assert yolotiny.compare(bundle, frozen, DATA).ap50["change"] == pytest.approx(0, abs=0.005)
    assert yolotiny.diagnose(frozen, data=DATA).suggested == {}


def test_it_is_frozen_again_with_other_settings_and_its_graph_stays(frozen, tmp_path):
    again = yolotiny.freeze(frozen, tmp_path / "again", labels=["a", "b", "c"], score=0.6)
    assert again["tensors"] == json.loads((frozen / "manifest.json").read_text())["tensors"]
    assert set(yolotiny.Predictor(tmp_path / "again/model.onnx")(IMAGES[0]).labels) == {"a", "c"}


def test_a_graph_that_computes_otherwise_fails_verify_though_its_hashes_are_right(frozen, tmp_path):
    copy = shutil.copytree(frozen, tmp_path / "b")
    model = onnx.load(copy / "model.onnx")
    next(node for node in model.graph.node if node.op_type == "Neg").op_type = "Abs"
    manifest = open_bundle(copy).manifest
    save_onnx(model, copy / "model.onnx", manifest.spec, manifest)
    reseal(copy)
    failed = [check.name for check in yolotiny.verify(copy).checks if check.status == "fail"]
    assert failed == ["outputs openvino", "outputs onnxruntime"]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("onnx", {}),
        ("openvino", {}),
        ("onnx", {"outputs": "boxes"}),
        ("onnx", INT8),
        ("onnx", INT8 | {"precision": "fp16"}),
    ],
    ids=["onnx", "openvino", "nms", "int8", "fp16"],
)
def test_its_export_runs_alone_and_is_its_candidate(frozen, tmp_path, target, options):
    yolotiny.export_model(frozen, target, tmp_path / "e", **options)
    (line,) = map(json.loads, python(tmp_path / "e/run.py", IMAGES[0]).stdout.splitlines())
    expected = json.loads(EXPECTED.read_text())[IMAGES[0].name]
    assert sorted(one["label"] for one in line["detections"]) == sorted(one["label"] for one in expected)
    verdict = yolotiny.verify(frozen, candidate=tmp_path / "e", data=options.get("data"), max_drop=0.1)
    assert verdict, verdict.checks


def test_it_is_quantized(frozen, tmp_path):
    copy = shutil.copytree(frozen, tmp_path / "b")
    assert "int8" in [row.precision for row in yolotiny.optimize(copy, data=DATA, max_drop=0.05) if row.kept]
    assert yolotiny.evaluate(copy, DATA, precision="int8").ap50 > 0.95


@pytest.mark.parametrize(
    "command",
    [
        "export {b} --to ncnn --out {out}",
        "export {b} --to onnx --size 128 --out {out}",
        "export {b} --to onnx --outputs heads --out {out}",
        "slim {b} --data {data} --out {out}",
        "train --weights {b} --data {data} --out {out}",
        "features {b} {image} --out {out}.png",
        "deploy {b} --target triton --out {out}",
        "convert {b} --out {out}.pdparams",
        "freeze --weights {b} --end-to-end --out {out}",
        "predict {b} {image} --backend paddle",
    ],
)
def test_what_needs_the_layers_names_the_operator(cli, frozen, tmp_path, command):
    words = [word.format(b=frozen, out=tmp_path / "out", data=DATA, image=IMAGES[0]) for word in command.split()]
    cli(*words).refused("(Neg, which writes")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("value", "places", "words"), [(np.nan, 5, "NaN"), (0, slice(300, 1324), "zeros in a row")])
def test_damaged_kernels_are_refused(tmp_path, value, places, words):
    model = Table().of(demo_graph())
    tensor = max(model.graph.initializer, key=lambda one: one.ByteSize())
    kernel = onnx.numpy_helper.to_array(tensor).copy()
    kernel.reshape(-1)[places] = value
    tensor.CopyFrom(onnx.numpy_helper.from_array(kernel, tensor.name))
    with pytest.raises(yolotiny.YolotinyError, match=words):
        yolotiny.freeze(save(model, tmp_path / "m.onnx"), tmp_path / "b", **INPUT)


@needs_real_data
@pytest.mark.slow
def test_a_real_detr_and_a_real_ssd(tmp_path):
    yolotiny.freeze(REAL / "onnx/deimv2-atto.onnx", tmp_path / "detr", labels=REAL / "darknet/coco.names")
    # The published figure is of each image's 100 best boxes.
    best = yolotiny.Predictor(tmp_path / "detr").stream(REAL / "coco/images", score=0.005, max_boxes=100)
    lines = (json.dumps({"source": str(one.source), **one.to_json()}) for one in best)
    (tmp_path / "best.jsonl").write_text("\n".join(lines))
    ap50 = yolotiny.evaluate(tmp_path / "best.jsonl", REAL / "coco/instances.json").ap50
    assert ap50 == pytest.approx(0.377, abs=0.002)
    yolotiny.freeze(REAL / "onnx/ultraface-rfb.onnx", tmp_path / "ssd", mean=127, std=128)
    predictor = yolotiny.Predictor(tmp_path / "ssd")
    for name, expected in json.loads((REAL / "onnx/ultraface-rfb.expected.json").read_text()).items():
        found = predictor(REAL / "coco/images" / name, score=0.3)
        np.testing.assert_allclose(found.boxes.ravel(), [side for one in expected for side in one["box"]], atol=1.5)


def test_a_mask_of_real_pixels_is_fed_ones(tmp_path):
    model = demo_graph()
    nodes = OnnxNodes("masked_")
    seen = nodes.node("ReduceMin", nodes.node("Cast", "pixel_mask", to=onnx.TensorProto.FLOAT), keepdims=0)
    model.graph.output[1].name = nodes.node("Mul", "scores", seen)
    model.graph.input.append(declare("pixel_mask", ["batch", 64, "width"], onnx.TensorProto.INT64))
    model.graph.node.extend(nodes.nodes)
    yolotiny.freeze(save(model, tmp_path / "m.onnx"), tmp_path / "b", **INPUT)
    assert_detections(yolotiny.Predictor(tmp_path / "b"), EXPECTED, SHAPES / "images")


@needs_real_data
@pytest.mark.slow
def test_a_real_top_k_whose_other_rows_lie_to_one_side(tmp_path):
    model = with_unknown_layer(onnx.load(REAL / "onnx/yolo26-shapes.onnx"))
    assert yolotiny.freeze(save(model, tmp_path / "m.onnx"), tmp_path / "b")["without_network"]
    assert_detections(yolotiny.Predictor(tmp_path / "b"), REAL / "onnx/yolo26-shapes.expected.json", SHAPES / "images")
