"""A layout is read rightly or refused, by `freeze` and by `verify --candidate`. The answers are Paddle 1.8's."""

import itertools

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import REAL, SHAPES, matched_share, needs_real_data
from tests.importing.from_onnx.spellings import save
from tests.importing.from_onnx.tables import INPUT, Table, demo_graph
from yolotiny.formats.onnx.nodes import OnnxNodes

USUAL_BOXES = ["x1 y1 x2 y2", "cx cy w h", "x1 y1 w h", "y1 x1 y2 x2", "cy cx h w", "y1 x1 h w"]
SCORES = ["plain", "background first", "background last", "objectness", "logits", "best and class", "class and best"]


def share_found(bundle):
    predictor = yolotiny.Predictor(bundle, "onnxruntime")
    found = matched_share(
        lambda path: predictor(path).to_json()["detections"], SHAPES / "expected-detections.json", 0.3
    )
    return found, sum(map(len, predictor.batch(SHAPES / "images")))


def drawn(seed, boxes, scores=SCORES):
    random = np.random.default_rng(seed)
    shares, box_last, apart, transposed = (random.random(4) < 0.5).tolist()
    return Table(boxes[seed % len(boxes)], shares, scores[seed % len(scores)], box_last, apart, transposed)


def frozen(table, folder):
    yolotiny.freeze(save(table.of(demo_graph()), folder / "m.onnx"), folder / "b", **INPUT)
    return folder / "b"


@pytest.mark.parametrize("seed", range(14))
def test_each_layout_that_exporters_write_is_found(tmp_path, seed):
    share, count = share_found(frozen(drawn(seed, USUAL_BOXES), tmp_path))
    assert share > 0.95
    assert count < 50


# The demo's boxes are square, so these are no fault in it. A real model's are tested below.
SIDES_EXCHANGED = ["cx cy h w", "cy cx w h", "x1 y1 h w", "y1 x1 w h"]
EXCHANGED = [
    " ".join(order)
    for usual in USUAL_BOXES[:3]
    for order in itertools.permutations(usual.split())
    if " ".join(order) not in [*USUAL_BOXES, *SIDES_EXCHANGED]
]


@pytest.mark.parametrize(
    "box", [pytest.param(box, marks=[pytest.mark.slow] * bool(place % 6)) for place, box in enumerate(EXCHANGED)]
)
def test_exchanged_columns_are_refused(tmp_path, box):
    with pytest.raises(yolotiny.YolotinyError, match="Nor can its outputs"):
        frozen(drawn(EXCHANGED.index(box), [box]), tmp_path)


@pytest.mark.parametrize("table", [Table("cx cy x2 y2"), Table(scores="objectness last")], ids=str)
def test_other_layouts_that_only_look_usual_are_refused(tmp_path, table):
    with pytest.raises(yolotiny.YolotinyError, match="Nor can its outputs"):
        frozen(table, tmp_path)


def test_a_list_of_labels_may_name_the_background_too(tmp_path):
    path = save(Table(scores="background first").of(demo_graph()), tmp_path / "m.onnx")
    labels = ["BACKGROUND", "circle", "square", "triangle"]
    assert yolotiny.freeze(path, tmp_path / "b", **INPUT | {"labels": labels})["labels"] == labels[1:]


@pytest.fixture(scope="module", params=["with a network", "without"])
def reference(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    if request.param == "without":
        return frozen(Table(), folder)
    yolotiny.freeze("demo", folder / "b", onnx_only=True)
    return folder / "b"


def candidate_check(bundle, table, folder):
    return yolotiny.verify(bundle, candidate=save(table.of(demo_graph()), folder / "c.onnx")).checks[-1]


@pytest.mark.parametrize("table", [Table(), Table("x1 y1 x2 y2", shares=True, apart=True, transposed=True)], ids=str)
def test_a_candidate_in_a_usual_layout_passes(reference, tmp_path, table):
    check = candidate_check(reference, table, tmp_path)
    assert check.status == "pass", check


@pytest.mark.parametrize(
    "table",
    [
        *map(Table, ["cy cx h w", "x1 y1 w h", "x1 x2 y1 y2", "cx cy x2 y2"]),
        Table(scores="background first"),
        Table(scores="background last"),
        Table(scores="logits"),
    ],
    ids=str,
)
def test_a_candidate_that_a_decoder_would_misread_fails(reference, tmp_path, table):
    check = candidate_check(reference, table, tmp_path)
    assert (check.status, "is not this model" in check.detail) == ("fail", True), check


@needs_real_data
@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 3, 2), (1, 0, 2, 3)])
def test_a_real_models_widths_and_heights_may_not_be_exchanged(tmp_path, order):
    model = onnx.load(REAL / "onnx/yolov8n.onnx")
    nodes = OnnxNodes("mixed_")
    (output,) = model.graph.output
    mixed = nodes.node("Gather", output.name, nodes.integers(*order, *range(4, 84)), axis=1)
    output.name = mixed
    model.graph.node.extend(nodes.nodes)
    model.graph.initializer.extend(nodes.constants)
    with pytest.raises(yolotiny.YolotinyError, match="under no layout"):
        yolotiny.freeze(save(model, tmp_path / "m.onnx"), tmp_path / "b", onnx_only=True)
