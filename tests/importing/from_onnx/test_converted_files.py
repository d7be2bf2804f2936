"""Files that a quantizer, a runtime or a vendor's script has changed are lifted like the plain one."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import yolotiny
from tests.helpers import IMAGES, REAL, SHAPES, needs_real_data
from tests.importing.from_onnx.families import ULTRALYTICS, activated, build, expectation, last, pyramid, ultralytics
from tests.importing.from_onnx.spellings import save
from tests.importing.from_onnx.tables import INPUT, Table, demo_graph, with_postprocessing
from yolotiny.extras import require
from yolotiny.formats.onnx.editing import add_constant, set_nodes
from yolotiny.formats.onnx.nodes import OnnxNodes
from yolotiny.images.loading import load_image
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.spec.preprocessing import NORMALIZATIONS, Preprocessing, Resize
from yolotiny.verifying.sources.comparing import source_case


def quantized(source, how, **options):
    tools = require("onnxruntime.quantization")
    out = source.with_name("quantized.onnx")
    if how == "dynamic":
        tools.quantize_dynamic(source, out, weight_type=tools.QuantType.QUInt8)
        return out
    (port,) = onnx.load(source).graph.input
    height, width = (side.dim_value for side in port.type.tensor_type.shape.dim[2:])
    steps = Preprocessing(width, height, Resize.STRETCH, NORMALIZATIONS["symmetric"])
    feeds = iter([{port.name: steps.to_input(steps.fit(load_image(path))[0][None])} for path in IMAGES[:6]])
    reader = type("Reader", (tools.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    tools.quantize_static(source, out, reader, quant_format=tools.QuantFormat[how], **options)
    return out


@pytest.mark.parametrize(("how", "options"), [("dynamic", {}), ("QDQ", {"per_channel": True}), ("QOperator", {})])
def test_a_quantized_file_is_restored_and_keeps_its_accuracy(cli, tmp_path, how, options):
    path = quantized(save(demo_graph("heads", liftable=True), tmp_path / "m.onnx"), how, **options)
    anchors = ",".join(map(str, np.ravel(load_model("demo", Choices()).model.spec.heads.anchors)))
    flags = (
        "--labels",
        "circle,square,triangle",
        "--normalize",
        "symmetric",
        "--resize",
        "stretch",
        "--anchors",
        anchors,
    )
    outcome = cli("freeze", "--weights", path, "--onnx-only", "--out", tmp_path / "b", *flags, "--json")
    assert "is quantized" in outcome.err
    assert outcome.json["layers"]
    assert yolotiny.evaluate(tmp_path / "b", SHAPES / "instances.json").ap50 > 0.98


def layers_in_any_order(manifest):
    return sorted(str(layer | {"sources": None}) for layer in manifest["layers"])


@pytest.mark.parametrize("how", ["dynamic", "QDQ"])
def test_swallowed_activations_and_a_rounded_decoding_come_back(tmp_path, how):
    model = build(ultralytics, metadata=ULTRALYTICS, blocks=[activated("relu")])
    again = yolotiny.freeze(quantized(save(model, tmp_path / "m.onnx"), how), tmp_path / "q", onnx_only=True)
    plain = yolotiny.freeze(tmp_path / "m.onnx", tmp_path / "plain", onnx_only=True)
    # The quantizer puts parallel branches in another order.
    assert layers_in_any_order(again) == layers_in_any_order(plain)


def test_a_file_whose_scores_share_a_range_with_its_boxes_is_said_to_find_nothing(tmp_path, caplog):
    source = save(Table().of(demo_graph(liftable=True)), tmp_path / "m.onnx")
    # As for a model of 640 pixels: one step is then 2.5, and every score rounds to 0.
    wide = {onnx.load(source).graph.output[0].name: [{"rmin": np.float32(0), "rmax": np.float32(640)}]}
    lost = quantized(source, "QDQ", extra_options={"TensorQuantOverrides": wide})
    yolotiny.freeze(lost, tmp_path / "b", onnx_only=True, **INPUT)
    assert "itself finds nothing" in caplog.text
    assert yolotiny.evaluate(tmp_path / "b", SHAPES / "instances.json").ap50 > 0.95
    caplog.clear()
    yolotiny.freeze(quantized(source, "dynamic"), tmp_path / "b", onnx_only=True, **INPUT)
    assert "finds nothing" not in caplog.text


def assert_lifted_as_plain(changed, plain, folder, **thresholds):
    for name, path in {"changed": changed, "plain": plain}.items():
        assert yolotiny.freeze(path, folder / name, onnx_only=True, multilabel=False, normalize="unit")["layers"]
    found = yolotiny.Predictor(folder / "changed")(IMAGES[0])
    expected = yolotiny.Predictor(folder / "plain")(IMAGES[0], **thresholds)
    assert len(expected)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


def test_what_onnx_runtime_has_optimised(tmp_path):
    runtime = require("onnxruntime")
    plain = save(
        build(ultralytics, metadata=ULTRALYTICS, blocks=[activated("relu"), activated("leaky")]), tmp_path / "m.onnx"
    )
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    runtime.InferenceSession(plain, options)
    assert {"QuickGelu", "FusedConv"} <= {node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node}
    assert_lifted_as_plain(tmp_path / "optimised.onnx", plain, tmp_path)


def ended(change, folder):
    """Return the demo with another post-processing on its `boxes` and `scores`, and the plain file."""
    nodes = OnnxNodes("end_")
    outputs = map(helper.make_empty_tensor_value_info, change(nodes))
    model = with_postprocessing(demo_graph(liftable=True), nodes, outputs)
    return save(model, folder / "changed.onnx"), save(demo_graph(liftable=True), folder / "plain.onnx")


def test_a_tensorrt_plugin_gives_its_thresholds(tmp_path):
    def plugin(nodes):
        limits = {"score_threshold": 0.01, "iou_threshold": 0.65, "max_output_boxes": 100, "background_class": -1}
        nodes.nodes.append(
            helper.make_node("EfficientNMS_TRT", ["boxes", "scores"], list("abcd"), domain="TRT", **limits)
        )
        return "abcd"

    assert_lifted_as_plain(*ended(plugin, tmp_path), tmp_path, score=0.01, nms=0.65)


def test_boxes_beside_each_cells_best_score_and_class(tmp_path):
    def best(nodes):
        which = nodes.node("Cast", nodes.node("ArgMax", "scores", axis=2), to=TensorProto.FLOAT)
        return "boxes", nodes.node("ReduceMax", "scores", axes=[2]), which

    assert_lifted_as_plain(*ended(best, tmp_path), tmp_path)


def test_distances_beside_each_cells_best_score(tmp_path):
    def maps(b, for_oak):
        outputs = []
        for x in pyramid(b, []):
            logits, classes = last(b, x, 64), last(b, x, 3)
            scores = b.op("Sigmoid", classes)
            distances = b.to_grid(expectation(b, b.reshape(logits, 0, 64, -1), 16), 4, x)
            parts = (distances, b.op("ReduceMax", scores, axes=[1]), scores) if for_oak else (logits, classes)
            outputs.append(b.op("Concat", *parts, axis=1))
        return outputs

    oak, plain = (
        save(build(maps, metadata=ULTRALYTICS, for_oak=one), tmp_path / f"{one}.onnx") for one in (True, False)
    )
    assert_lifted_as_plain(oak, plain, tmp_path)


def with_cancelling_sums(offset, folder):
    """Add an offset before a head's last convolution and take it off again, which rounds its input to that's steps."""
    model = demo_graph(liftable=True)
    graph = model.graph
    place, conv = [(place, node) for place, node in enumerate(graph.node) if node.op_type == "Conv"][-1]
    width = next(tensor.dims[1] for tensor in graph.initializer if tensor.name == conv.input[1])
    nodes = OnnxNodes("noisy_")
    same = np.eye(width)[..., None, None]
    for sign in (1, -1):
        conv.input[0] = nodes.node("Conv", conv.input[0], nodes.constant(same), nodes.constant([sign * offset] * width))
    set_nodes(graph, [*graph.node[:place], *nodes.nodes, *graph.node[place:]])
    graph.initializer.extend(nodes.constants)
    return save(model, folder / "noisy.onnx")


def test_a_model_may_be_off_by_its_own_rounding_noise_but_not_without_limit(tmp_path):
    def source_check(offset):
        imported = load_model(with_cancelling_sums(offset, tmp_path), Choices(normalize="symmetric"))
        case = source_case(imported.model, IMAGES)
        spec = imported.model.spec
        return case.noise(), [
            case.fault(spec.heads.named([head + gap for head in case.heads]), spec) for gap in (0.002, 0.02)
        ]

    noise, faults = source_check(0)
    assert noise < 1e-4
    assert all(faults)
    noise, (within_noise, beyond) = source_check(1e5)
    assert noise > 1e-3
    assert not within_noise
    assert "0.02 off" in beyond
    yolotiny.freeze(with_cancelling_sums(3e4, tmp_path), tmp_path / "b", onnx_only=True, **INPUT)
    assert yolotiny.verify(tmp_path / "b")


def test_no_output_agrees_with_a_reference_that_holds_nan():
    model = load_model("demo", Choices()).model
    case = source_case(model, IMAGES[:1])
    outputs = model.spec.heads.named([head.copy() for head in case.heads])
    assert case.fault(outputs, model.spec) is None
    case.heads[0].flat[0] = np.nan
    assert "head0 is nan off" in case.fault(outputs, model.spec)


def test_a_graph_whose_nms_keeps_one_box_of_each_class(tmp_path):
    model = demo_graph("boxes", liftable=True)
    nms = next(node for node in model.graph.node if node.op_type == "NonMaxSuppression")
    nms.input[2] = add_constant(model.graph, "one", np.array([1]))
    yolotiny.freeze(save(model, tmp_path / "m.onnx"), tmp_path / "b", onnx_only=True, **INPUT)
    assert all(map(len, yolotiny.Predictor(tmp_path / "b").batch(IMAGES[:4])))


@needs_real_data
@pytest.mark.slow
def test_a_rounded_kernel_of_bins_is_no_cause_to_refuse(tmp_path):
    model = onnx.load(REAL / "onnx/yolo11n.onnx")
    (bins,) = (tensor for tensor in model.graph.initializer if tensor.dims == [1, 16, 1, 1])
    bins.raw_data = (np.round(np.arange(16) * 127 / 15) * 15 / 127).astype(np.float32).tobytes()
    yolotiny.freeze(save(model, tmp_path / "m.onnx"), tmp_path / "b", onnx_only=True)
    assert yolotiny.evaluate(tmp_path / "b", REAL / "coco/instances.json").ap50 == pytest.approx(0.555, abs=0.005)
