"""`verify --candidate`, on files that carry none of our metadata."""

import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import yolotiny
from tests.helpers import IMAGES, SHAPES, random_arrays, write_for
from tests.importing.from_onnx.spellings import save
from tests.importing.from_onnx.tables import demo_graph, with_postprocessing
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.preprocessing import NORMALIZATIONS
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.candidates.candidate_checks import check_candidate


def stripped(bundle):
    model = onnx.load(bundle / "model.onnx")
    del model.metadata_props[:]
    return model


def with_front(model, dtype, shape, *steps):
    """Put operators before the input, as converters do. Each step is a kind, a constant or None, and attributes."""
    name = "given"
    for place, (kind, constant, attributes) in enumerate(steps):
        inputs = [name] if constant is None else [name, f"front{place}"]
        if constant is not None:
            model.graph.initializer.append(numpy_helper.from_array(constant, inputs[1]))
        name = "image" if place == len(steps) - 1 else f"step{place}"
        model.graph.node.insert(place, helper.make_node(kind, inputs, [name], **attributes))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("given", dtype, shape))
    return model


def checked(bundle, model, folder):
    onnx.save(model, folder / "theirs.onnx")
    (check,) = check_candidate(open_bundle(bundle), folder / "theirs.onnx", None, Limits(0))
    return check


def test_our_own_file_passes_with_both_aps_and_one_changed_activation_fails(cli, letterboxed, tmp_path):
    onnx.save(model := stripped(letterboxed), tmp_path / "a.onnx")
    outcome = cli(
        "verify", letterboxed, "--candidate", tmp_path / "a.onnx", "--data", SHAPES / "instances.json", "--json"
    )
    assert outcome.status == 0
    assert "AP50 stayed at 0.9" in outcome.json["checks"][-1]["detail"]
    [node for node in model.graph.node if node.op_type == "Relu"][2].op_type = "LeakyRelu"
    onnx.save(model, tmp_path / "a.onnx")
    outcome = cli("verify", letterboxed, "--candidate", tmp_path / "a.onnx")
    assert (outcome.status, "first layer that diverges is conv2d_3" in outcome.out) == (1, True)


def test_the_layout_the_input_and_the_order_of_outputs_are_worked_out(letterboxed, tmp_path):
    half = np.float32([127.5])
    steps = [
        ("Cast", None, {"to": 1}),
        ("Transpose", None, {"perm": [0, 3, 1, 2]}),
        ("Sub", half, {}),
        ("Div", half, {}),
    ]
    model = with_front(stripped(letterboxed), onnx.TensorProto.UINT8, [1, 96, 128, 3], *steps)
    model.graph.output.reverse()
    check = checked(letterboxed, model, tmp_path)
    assert (check.status, "uint8 NHWC at 128x96, in rgb with pixel values" in check.detail) == ("pass", True)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([("Gather", np.int64([2, 1, 0]), {"axis": 1})], "exchanged channels (bgr, not rgb)"),
        ([("Mul", np.float32([2]), {}), ("Sub", np.float32([1]), {})], "another normalisation (unit, not symmetric)"),
    ],
)
def test_the_cause_is_named(letterboxed, tmp_path, steps, words):
    check = checked(letterboxed, with_front(stripped(letterboxed), 1, [1, 3, 64, 64], *steps), tmp_path)
    assert (check.status, words in check.detail) == ("fail", True)


@pytest.mark.usefixtures("real_children")
@pytest.mark.parametrize("target", ["ncnn", "litert", "openvino"])
def test_bare_files_of_this_model_of_another_and_cut_short(letterboxed, tmp_path, target):
    bundle = open_bundle(letterboxed)
    model = bundle.read_model()
    fewer = model.with_network(model.network.resized({}, 2))
    cases = {
        "is this model": model,
        "other weights": replace(model, weights=random_arrays(model.network)),
        "2 classes, where the bundle has 3": replace(fewer, weights=random_arrays(fewer.network)),
    }
    path = tmp_path / TARGETS[target].file
    for words, written in cases.items():
        TARGETS[target].write(ExportRequest(written.folded(), Outputs.HEADS), tmp_path)
        (check,) = check_candidate(bundle, path, None, Limits(0))
        assert (check.status == "pass", words in check.detail) == (written is model, True), check
    for file in tmp_path.iterdir():
        os.truncate(file, file.stat().st_size // 2)
    assert check_candidate(bundle, path, None, Limits(0))[0].status == "fail"


def test_an_export_with_other_anchors_or_a_changed_file_fails(letterboxed, quick_freeze, tmp_path):
    yolotiny.export_model(quick_freeze(masks="3,4,5;1,2,3", resize="letterbox"), "ncnn", tmp_path / "e")
    (tmp_path / "e/labels.txt").write_text("mine")
    checks = check_candidate(open_bundle(letterboxed), tmp_path / "e", None, Limits(0))
    assert [check.status for check in checks] == ["fail", "fail", "pass"]


@pytest.mark.parametrize("content", [None, b"", b"junk", b"\x08\x07\x12junk"])
def test_an_unreadable_candidate_fails(letterboxed, tmp_path, content):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    (check,) = check_candidate(open_bundle(letterboxed), tmp_path / "m.onnx", None, Limits(0))
    assert (check.status, "m.onnx" in check.detail) == ("fail", True)


def with_changed_heads(change, path):
    model = demo_graph("heads", liftable=True)
    nodes = OnnxNodes("changed_")
    outputs = [declare(change(nodes, output.name), None) for output in model.graph.output]
    return save(with_postprocessing(model, nodes, outputs), path)


def test_raw_heads_that_are_only_reshaped_to_rows_are_read(bundle, tmp_path):
    def as_rows(nodes, head):
        return nodes.node("Transpose", nodes.node("Reshape", head, nodes.integers(1, 3, 8, -1)), perm=[0, 1, 3, 2])

    assert yolotiny.verify(bundle, candidate=with_changed_heads(as_rows, tmp_path / "c.onnx"))


def test_a_sigmoid_over_each_whole_head_is_named(bundle, tmp_path):
    path = with_changed_heads(lambda nodes, head: nodes.node("Sigmoid", head), tmp_path / "c.onnx")
    check = yolotiny.verify(bundle, candidate=path).checks[-1]
    assert (check.status, "applies a sigmoid to size too" in check.detail) == ("fail", True), check


def test_int8_that_was_calibrated_on_0_to_1_for_a_model_that_takes_minus_1_to_1_fails(bundle, tmp_path):
    model = open_bundle(bundle).read_model().folded()
    wrong = replace(model, spec=model.spec.with_preprocessing(normalize=NORMALIZATIONS["unit"]))
    path = write_for("onnx", wrong, tmp_path, number_format=NumberFormat.INT8, images=IMAGES[:8])
    check = yolotiny.verify(bundle, candidate=path).checks[-1]
    assert (check.status, "Its calibration is wrong" in check.detail) == ("fail", True), check
