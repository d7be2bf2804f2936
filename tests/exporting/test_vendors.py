"""What vendors' tools demand of a file. They are not run here: each demand is taken from the tool's source."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import yaml
from ai_edge_litert import schema_py_generated as schema
from onnx import numpy_helper

import yolotiny
from tests.helpers import DATA, IMAGES, INT8, PICODET, python, write_for
from yolotiny.bundle.reference import seeded_case
from yolotiny.exporting.end_to_end import build_end_to_end
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.composites.space_to_depth import BlockOrder, SpaceToDepth
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.table import open_session


def test_tensorrt_gets_signed_int8_with_zero_points_of_0_and_its_flag(letterboxed, tmp_path):
    exported = yolotiny.export_model(letterboxed, out=tmp_path / "e", for_device="jetson", **INT8)
    assert {check.name: check.status for check in exported.checks}["accuracy"] == "pass"
    graph = onnx.load(tmp_path / "e/model.onnx").graph
    stored = {one.name: numpy_helper.to_array(one) for one in graph.initializer}
    zero_points = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert {(one.dtype.name, bool(one.any())) for one in zero_points} == {("int8", False)}
    # TensorRT 8.2 reads no stored int8.
    assert not [node.name for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored]
    assert "trtexec --onnx=model.onnx --int8" in (tmp_path / "e/README.md").read_text()


def test_tensorrt_8_2_gets_no_mod(bundle):
    assert "Mod" not in {node.op_type for path in bundle.glob("*.onnx") for node in onnx.load(path).graph.node}


def test_tensorrt_gets_uint8_only_to_cast_it():
    graph = build_end_to_end(load_model("demo", Choices()).model).graph
    assert {node.op_type for node in graph.node if "image" in node.input} <= {"Cast", "Shape"}


@pytest.mark.parametrize("order", BlockOrder)
def test_a_coral_gets_space_to_depth_in_four_axes(tmp_path, order):
    model = load_model(DATA / "format-3/composites", Choices()).model.folded()
    layers = [replace(one, order=order) if isinstance(one, SpaceToDepth) else one for one in model.network.layers]
    assert any(isinstance(one, SpaceToDepth) for one in layers)
    model = model.with_network(replace(model.network, layers=tuple(layers)))
    path = write_for("litert", model, tmp_path)
    tensors = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0].tensors
    assert max(len(tensor.shape) for tensor in tensors) == 4
    case = seeded_case(model)
    found = open_session(Artifact(path, Runtime.LITERT, model.spec)).run_one(case.image)
    for name, head in zip(model.spec.heads.names, case.heads, strict=True):
        np.testing.assert_allclose(found[name].transpose(0, 3, 1, 2), head, atol=1e-3)


def test_paddledetection_gets_a_square_letterbox(cli, letterboxed, tmp_path):
    outcome = cli("export", letterboxed, "--to", "paddledetection", "--size", "256x160", "--out", tmp_path / "e")
    assert "Exporting at 256x256, not 256x160" in outcome.err
    steps = {step["type"]: step for step in yaml.safe_load((tmp_path / "e/infer_cfg.yml").read_text())["Preprocess"]}
    assert steps["Resize"]["target_size"] == steps["Pad"]["size"] == [256, 256]


@pytest.fixture(scope="module")
def int8_tflite(tmp_path_factory):
    """PicoDet has hard swishes, and more than 256 KB of weights."""
    folder = tmp_path_factory.mktemp("tflite")
    model = load_model(PICODET / "export", Choices()).model.folded()
    write_for("litert", model, folder, number_format=NumberFormat.INT8, images=IMAGES[:2])
    return schema.ModelT.InitFromPackedBuf((folder / "model.tflite").read_bytes(), 0)


def test_tflite_micro_gets_its_weights_inside_the_flatbuffer(int8_tflite):
    assert sum(len(buffer.data) for buffer in int8_tflite.buffers if buffer.data is not None) > 256 << 10
    assert not any(buffer.offset for buffer in int8_tflite.buffers)


def test_a_coral_gets_no_hard_swish(int8_tflite):
    codes = {one.builtinCode for one in int8_tflite.operatorCodes}
    assert (schema.BuiltinOperator.MUL in codes, schema.BuiltinOperator.HARD_SWISH in codes) == (True, False)


def test_a_file_compiled_for_a_coral_is_run_with_its_delegate(letterboxed, tmp_path):
    """There is no such library here, so asking for it fails."""
    yolotiny.export_model(letterboxed, "tflite", tmp_path / "e")
    (tmp_path / "e/model.tflite").rename(tmp_path / "e/model_edgetpu.tflite")
    child = python(tmp_path / "e/run.py", IMAGES[0])
    assert (child.returncode, "libedgetpu" in child.stderr) == (2, True)
