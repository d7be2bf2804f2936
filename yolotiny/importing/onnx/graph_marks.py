"""What an ONNX graph shows of its family and of its input, where its layers are not known."""

from dataclasses import replace

import numpy as np

from yolotiny.formats.onnx.graphs import OnnxGraph, Operator
from yolotiny.importing import families
from yolotiny.importing.families import Family
from yolotiny.importing.input_evidence import InputEvidence, OwnSteps, filter_norm
from yolotiny.importing.onnx.inputs import Inputs
from yolotiny.importing.onnx.onnx_runs import SourceModel
from yolotiny.importing.onnx.tracing import is_convolution, is_transformer
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels

_YOLOV8_BINS = 16
_NORM_EPSILON = 1e-5
# These leave a flat colour as it is.
_COLOUR_KEEPING = ("Cast", "Identity", "Transpose", "Pad", "Resize")


def _of_transformer(graph: OnnxGraph, inputs: Inputs) -> Family:
    # Hugging Face names its input so, and normalises it for all its DETRs but RT-DETR, which samples from grids.
    if inputs.image.name == "pixel_values" and "GridSample" not in graph.summary.operators:
        return replace(families.DETR, defaults=replace(families.DETR.defaults, normalize=NORMALIZATIONS["imagenet"]))
    # RT-DETR's line takes the image's size too, or comes from one of these libraries. Other DETRs take `imagenet`.
    is_marked = inputs.others or inputs.image.name == "pixel_values" or "stride" in graph.summary.metadata
    return replace(families.DETR, varies=not is_marked)


def graph_family(graph: OnnxGraph, inputs: Inputs) -> Family:
    """Return the family that a graph's operators and metadata mark it as."""
    if is_transformer(graph):
        return _of_transformer(graph, inputs)
    if named := families.named_by_ultralytics(graph.summary.metadata):
        return named
    last_weights = max((place for place, one in enumerate(graph.operators) if is_convolution(graph, one)), default=0)
    postprocessing = graph.operators[last_weights:]
    kinds = {one.kind for one in postprocessing}
    # An SSD scores its classes by a softmax, and a YOLO by sigmoids.
    if "Softmax" in kinds and "Sigmoid" not in kinds:
        return families.SSD
    constants = (graph.constants[name] for one in graph.operators for name in one.reads if name in graph.constants)
    bins = (one.ravel() for one in constants if one.size == _YOLOV8_BINS and one.dtype.kind == "f")
    if "Softmax" in graph.summary.operators and any((one == range(_YOLOV8_BINS)).all() for one in bins):
        return families.LIKE_YOLOV8
    # YOLOv6 enlarges its grids by transposed convolutions, and its exporter names the input as YOLOv5's does.
    is_yolov6 = {"ConvTranspose", "Relu"} <= graph.summary.operators.keys() and inputs.image.name == "images"
    return families.YOLOV6 if is_yolov6 else families.unmarked(graph.summary.metadata)


def declared_input(inputs: Inputs) -> PartialSettings:
    """Return what the type and the name of a graph's image say about it."""
    name = inputs.image.name.lower()
    return PartialSettings(
        normalize=NORMALIZATIONS["none"] if inputs.image.dtype == "uint8" else None,
        channels=next((order for order in Channels if order in name), None),
    )


def _folded_norm(graph: OnnxGraph, convolution: Operator, kernel: np.ndarray) -> float | None:
    """Return the size of a convolution's filters, if a batch norm follows it or was folded into it."""
    readers = [one for one in graph.operators if convolution.outputs[0] in one.reads]
    kinds = {one.kind for one in readers}
    if kinds == {"BatchNormalization"} and graph.constants.keys() >= set(readers[0].inputs[1:]):
        scale, _, _, variance = (graph.constants[name] for name in readers[0].inputs[1:])
        return filter_norm(kernel * (scale / np.sqrt(variance + _NORM_EPSILON))[:, None, None, None])
    is_activated = not kinds.isdisjoint(("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish"))
    return filter_norm(kernel) if len(convolution.inputs) > 2 and is_activated else None


def graph_evidence(source: SourceModel) -> InputEvidence:
    """Read a graph up to its first filters."""
    graph = source.graph
    planes = source.inputs.planes
    kernels = ((one, graph.constants.get(one.inputs[1])) for one in graph.operators if one.kind == "Conv")
    real = ((one, kernel) for one, kernel in kernels if kernel is None or kernel.size > planes**2)
    first, kernel = next(real, (None, None))
    if first is None:
        return InputEvidence(OwnSteps(), None)
    seen = first.inputs[0]

    def run(colours: np.ndarray) -> np.ndarray:
        images = np.tile(colours[:, :, None, None], source.size[::-1])
        planes_seen = np.stack([outputs[seen][0] for outputs in source.run_on_images(images, [seen])])
        # The middle is clear of any padding.
        return planes_seen[..., planes_seen.shape[-2] // 2, planes_seen.shape[-1] // 2]

    changes_colours = any(one.kind not in _COLOUR_KEEPING for one in graph.upstream([seen]))
    steps = OwnSteps.probed(run, planes) if changes_colours else OwnSteps()
    return InputEvidence(steps, None if kernel is None else _folded_norm(graph, first, kernel))
