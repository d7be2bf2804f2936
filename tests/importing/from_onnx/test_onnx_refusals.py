"""What cannot be read is refused by name, with the next step, and `inspect` still describes it."""

import io
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.importing.from_onnx.families import (
    CLASSES,
    PLAIN,
    ULTRALYTICS,
    build,
    columns,
    last,
    pyramid,
    rows,
    ultralytics,
)
from tests.importing.from_onnx.spellings import Grid, save


@pytest.fixture
def freeze(cli, tmp_path):
    def call(model, *flags):
        path = save(model, tmp_path / "m.onnx") if isinstance(model, onnx.ModelProto) else model
        outcome = cli("freeze", "--weights", path, "--onnx-only", "--out", tmp_path / "bundle", *flags)
        assert (tmp_path / "bundle").exists() == (outcome.status == 0)
        return outcome

    return call


def with_operator(kind, *more, **attributes):
    def block(b, x):
        return Grid(b.op(kind, x, *(b.constant(values) for values in more), **attributes), x.width, x.stride)

    return build(ultralytics, blocks=[block])


def classifier(b):
    pooled = b.op("Flatten", b.op("GlobalAveragePool", pyramid(b, [])[1]))
    return [b.op("Softmax", b.op("Gemm", pooled, b.constant(b.random(16, 10))))]


def segmenter(b):
    return [*ultralytics(b, extra=32), b.conv(b.conv(b.image(), 8, 3, 2), 32, 3, 2)]


def oriented(b):
    (output,) = ultralytics(b, extra=1)
    known, angle = b.parts(output, 1, 4 + CLASSES, 1)
    return [b.op("Concat", known, b.op("Cos", angle), b.op("Sin", angle), axis=1)]


def ssd(b):
    grids = [*pyramid(b, [])]
    grids.append(b.conv(grids[-1], 16, 3, 2))

    def table(width):
        return b.op(
            "Concat", *(b.reshape(rows(b, columns(b, [last(b, x, 6 * width)])), 0, -1, width) for x in grids), axis=1
        )

    return [b.op("Softmax", table(21), axis=2), table(4)]


def detr(b):
    tokens = rows(b, columns(b, pyramid(b, [])[1:]))

    def projected(x):
        return b.op("MatMul", x, b.constant(b.random(16, 16, spread=0.2)))

    for _ in range(2):
        likeness = b.op("MatMul", projected(tokens), rows(b, projected(tokens)))
        tokens = b.op("MatMul", b.op("Softmax", likeness, axis=2), projected(tokens))
    high_logits = b.op("Add", projected(tokens), b.constant(2))
    return [high_logits, b.op("Sigmoid", b.sliced(projected(tokens), 2, 0, 4))]


@pytest.mark.parametrize(
    ("family", "words"),
    [
        (classifier, "a classification model"),
        (segmenter, "a segmentation model"),
        (lambda b: ultralytics(b, extra=51), "a pose model"),
        (oriented, "oriented boxes"),
    ],
)
def test_another_kind_of_model_is_named_by_its_structure(freeze, family, words):
    freeze(build(family)).refused("m.onnx looks like", words)


@pytest.mark.parametrize(("family", "words"), [(ssd, "They may be undecoded"), (detr, "not clear which columns")])
def test_outputs_that_are_not_decoded_rows_are_refused(freeze, family, words):
    freeze(build(family)).refused("m.onnx cannot be read as a network", "Nor can its outputs", words)


def test_rows_without_a_batch_axis_are_not_called_a_classifiers(freeze):
    model = build(lambda b: [b.reshape(rows(b, columns(b, [last(b, x, 11) for x in pyramid(b, [])])), -1, 11)])
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(model.graph.output[0].name, 1, [120, 11]))
    outcome = freeze(model)
    assert (outcome.status, "classification" in outcome.err) == (2, False)


def test_a_graph_that_cannot_run_is_not_blamed_on_its_opset(freeze):
    outcome = freeze(with_operator("Transpose", perm=[0, 1, 3, 2]))
    outcome.refused("ONNX Runtime cannot run", "Concat", "faulty")
    assert "opset" not in outcome.err


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"task": "segment"}, "a segmentation model"),
        ({"task": "pose"}, "a pose model"),
        ({"task": "obb"}, "a model of oriented boxes"),
        ({"task": "classify"}, "a classification model"),
    ],
)
def test_another_kind_of_model_is_named_by_its_metadata(freeze, metadata, words):
    freeze(build(ultralytics, metadata=metadata)).refused(f"m.onnx is {words}")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: with_operator("Erf"), ("(Erf, which writes erf", "this operator is not supported")),
        (lambda: with_operator("Frobnicate"), ("(Frobnicate, which writes", "unknown")),
        (lambda: with_operator("Relu", domain="com.vendor"), ("(com.vendor.Relu, which writes", "unknown")),
        (lambda: with_operator("Transpose", perm=[0, 1, 3, 2]), ("(Transpose, which writes", "rearranged")),
        (lambda: with_operator("Conv", np.ones((16, 16, 3, 3)), dilations=[2, 2], pads=[2] * 4), ("dilation",)),
        (lambda: build(ultralytics, replace(PLAIN, opset=8), postprocessing="raw"), ("opset 8", "opset 9 or later")),
        (lambda: build(ultralytics, replace(PLAIN, batch=65)), ("the limits are a batch of 64",)),
    ],
)
def test_what_is_not_supported_is_refused_with_its_place(freeze, cli, tmp_path, model, words):
    freeze(model()).refused("m.onnx", *words)
    listing = cli("inspect", tmp_path / "m.onnx", "--json")
    assert listing.status == 0
    assert words[0] in listing.json["notes"][0]
    assert listing.json["onnx"]["operators"]["Conv"] >= 8


def test_a_huge_constant_is_refused_before_it_is_made(freeze):
    def block(b, x):
        return Grid(b.op("Add", x, b.op("ConstantOfShape", b.whole(10**6, 10**6))), x.width, x.stride)

    freeze(build(ultralytics, blocks=[block])).refused("ConstantOfShape", "the limit is")


def test_too_many_operators_are_refused(freeze, monkeypatch):
    monkeypatch.setattr("yolotiny.formats.programs.MAX_OPERATORS", 20)
    freeze(build(ultralytics)).refused("operators; the limit is 20")


def test_a_cycle_is_refused(freeze):
    model = build(ultralytics)
    model.graph.node[0].input[0] = model.graph.output[0].name
    freeze(model).refused("m.onnx has a cycle", "depends on its own result")


def test_a_missing_value_and_a_further_input_are_named(freeze):
    model = build(ultralytics)
    lost = model.graph.initializer.pop(0)
    freeze(model).refused("damaged", f"nothing writes {lost.name}")
    model.graph.input.append(helper.make_tensor_value_info(lost.name, lost.data_type, [5]))
    freeze(model).refused(f"takes {lost.name} float32 [5], whose meaning is not known")


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_cut_file_is_refused(freeze, tmp_path, share):
    data = build(ultralytics).SerializeToString()
    (tmp_path / "cut.onnx").write_bytes(data[: int(len(data) * share)])
    freeze(tmp_path / "cut.onnx").refused("cut.onnx is truncated")


def test_external_data_must_be_whole_and_in_the_models_own_folder(freeze, tmp_path):
    (tmp_path / "folder").mkdir()
    path = save(build(ultralytics), tmp_path / "folder/m.onnx", external=True)
    data = path.with_name("m.onnx.data")
    whole = data.read_bytes()
    data.write_bytes(whole[:-9])
    freeze(path).refused("m.onnx.data is truncated")
    data.unlink()
    freeze(path).refused("m.onnx.data, which is missing")
    (tmp_path / "outside.data").write_bytes(whole)
    data.symlink_to(tmp_path / "outside.data")
    freeze(path).refused("outside its own folder")
    for location in ("../outside.data", str(tmp_path / "outside.data")):
        model = onnx.load(path, load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        freeze(path).refused("outside its own folder")


def test_local_functions_are_followed(freeze):
    model = with_operator("Gate", domain="local")
    body = [helper.make_node("Sigmoid", ["x"], ["gate"]), helper.make_node("Mul", ["x", "gate"], ["y"])]
    model.functions.append(helper.make_function("local", "Gate", ["x"], ["y"], body, [helper.make_opsetid("", 13)]))
    assert "every box and score equals yolotiny's" in freeze(model).out


@pytest.mark.parametrize(
    ("module", "command"),
    [(b"ultralytics.nn.tasks", "yolo export model='{}' format=onnx"), (b"models.yolo", "export.py --weights '{}'")],
)
def test_a_pickled_model_gets_its_export_command(freeze, tmp_path, module, command):
    # Half-precision weights hold CR and LF bytes that never meet, as if line ends had been converted.
    weights = b"\r\x3c\n\x3c" * 5000
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("best/data.pkl", pickle.PROTO + b"\x02c" + module + b"\nModel\n)R.")
        writer.writestr("best/data/0", weights)
    (path := tmp_path / "my best.pt").write_bytes(archive.getvalue())
    freeze(path).refused("Nothing was run", command.format(path))


def test_an_onnx_file_is_not_an_arch_and_not_yet_a_bundle(freeze, cli, tmp_path):
    path = save(build(ultralytics), tmp_path / "a.onnx")
    freeze("demo", "--arch", path).refused("Give it as --weights")
    cli("bench", path).refused(f"yolotiny-freeze --weights {path}")


def changed(change, wanted=lambda array: array.shape == (16, 16, 3, 3)):
    """A detector with a change to each of some tensors."""
    model = build(ultralytics, metadata=ULTRALYTICS)
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor).copy()
        if array.dtype == np.float32 and wanted(array):
            change(array)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def setting(places, value):
    return lambda array: array.reshape(-1).__setitem__(places, value)


def hole_among_rounded_values(array):
    array[np.abs(array) < 0.01] = 0
    array.reshape(-1)[300:1324] = 0


def is_class_kernel(array):
    return array.shape == (CLASSES, 16, 1, 1)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: changed(setting(5, np.nan)), "NaN or infinity in w"),
        (lambda: changed(setting(slice(300, 1324), 0)), "1,024 zeros in a row"),
        (lambda: changed(hole_among_rounded_values), "zeros in a row"),
        (lambda: changed(setting(5, 3e30)), "an extreme value"),
        (lambda: changed(lambda array: array.__imul__(1e7)), "absurd"),
        (lambda: changed(lambda array: array.__imul__(1e-9), is_class_kernel), "scores do not depend on the image"),
        (lambda: changed(setting(slice(None), -90), lambda array: array.shape == (CLASSES,)), "do not depend on"),
    ],
)
def test_damaged_weights_are_refused_without_batch_norms(freeze, model, words):
    freeze(model()).refused(words)


def test_the_audit_of_healthy_folded_weights_is_shown_as_skipped(freeze):
    def pruned(array):
        array[np.abs(array) < 0.05] = 0
        array[3:9] = 0

    (line,) = [line for line in freeze(changed(pruned)).out.splitlines() if " audit " in line]
    assert line.startswith("skip")
    assert "folded" in line
