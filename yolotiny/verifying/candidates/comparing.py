"""Compare a model file with the reference, in its own runtime. All of this runs in a child process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.backends.model_files import Named, open_model_file
from yolotiny.backends.onnxruntime_backend import open_session
from yolotiny.bundle.reference import Case, difference, sample, sampled_forward, seeded_images
from yolotiny.bundle.variants import NumberFormat
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError
from yolotiny.exporting.targets.description import Port
from yolotiny.exporting.targets.target import Layout, Runtime
from yolotiny.model.numpy_ops import forward
from yolotiny.model.preprocessing import NORMALIZATIONS
from yolotiny.model.settings import Model
from yolotiny.support.images import load_image
from yolotiny.verifying.candidates.feeding import FedModel, other_feedings

# How far from the reference, relatively, the heads of a file with weights of a lower precision may be.
_RELATIVE_LIMITS = {NumberFormat.FP16: 0.01, NumberFormat.INT8: 0.15}


@dataclass(frozen=True)
class Compared:
    """A file that is the model: the evidence, its input, an example with its own outputs, and its AP50 if asked."""

    detail: str
    port: Port
    sample: np.ndarray
    outputs: Named
    ap50: float | None


def _distance(fed: FedModel, canvas: np.ndarray, case: Case) -> tuple[bool, str]:
    """Say whether the file's heads are near enough to the reference, and how near in words."""
    heads = fed.heads(canvas, case)
    number_format = fed.file.number_format
    if limit := _RELATIVE_LIMITS.get(number_format):
        error = case.relative_error(heads)
        return (
            error <= limit,
            f"its heads are {error:.2%} off the reference, and {limit:.0%} is allowed in {number_format}",
        )
    gaps = [difference(*pair) for pair in zip(heads, case.heads, strict=True)]
    gap, allowed = max(gaps, key=lambda pair: pair[0] / pair[1])
    return gap <= allowed, f"its heads are at most {gap:.2g} off the reference, and {allowed:.2g} is allowed"


def _first_diverging_block(path: Path, fed: FedModel, canvas: np.ndarray, case: Case) -> str | None:
    """Put out every tensor of an ONNX model, and name the first of our blocks whose output is none of them."""
    import onnx

    graph = (model := onnx.load(path)).graph
    del graph.output[:]
    graph.output.extend(onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in graph.node)
    tensors = open_session(model.SerializeToString(), 1).run(None, {fed.file.input.name: fed.tensor(canvas)})
    grids = [tensor for tensor in tensors if np.ndim(tensor) == 4 and tensor.size]
    samples = [sample(view) for grid in grids for view in (grid, grid.transpose(0, 3, 1, 2))]
    for name, expected in sampled_forward(fed.model.network, fed.model.weights, case.image)[1].items():
        if not any(gap <= allowed for gap, allowed in (difference(found, expected) for found in samples)):
            return name
    return None


def _cause(runtime: Runtime, path: Path, fed: FedModel, right: FedModel | None, canvas: np.ndarray, case: Case) -> str:
    own = fed.steps
    if right:
        causes = []
        if right.steps.channels != own.channels:
            causes.append(f"exchanged channels ({right.steps.channels}, not {own.channels})")
        if right.steps.normalize not in (own.normalize, NORMALIZATIONS["none"]):
            causes.append(f"another normalisation ({right.steps.normalize.name}, not {own.normalize.name})")
        return f"It is the model only with {' and '.join(causes)}: convert it again, or feed it so."
    is_traceable = runtime is Runtime.ONNXRUNTIME and fed.file.number_format is NumberFormat.FP32
    if is_traceable and (block := _first_diverging_block(path, fed, canvas, case)):
        return f"The first layer that diverges is {block}: its weights differ, or what comes just before it does."
    return "No other normalisation or channel order explains it: it holds other weights or other layers."


def compare_file(
    runtime: Runtime,
    path: Path,
    model: Model,
    samples: Sequence[Sample],
    batch: int | None = None,
    picture: Path | None = None,
) -> Compared:
    """Find out how to feed a file, and hold its raw heads to the model's. Raises CheckFailedError with the cause."""
    fed = FedModel.of(open_model_file(runtime, path), model, batch)
    model = fed.model
    # A quantised model was calibrated for real pictures, and may clip on a seeded one.
    canvas = fed.steps.fit(load_image(picture))[0] if picture else seeded_images(1, *model.settings.size)[0]
    image = fed.steps.to_input(canvas[None])
    case = Case(image, forward(model.network, model.weights, image))
    is_near, distance = _distance(fed, canvas, case)
    if not is_near:
        near = [other for other in other_feedings(fed) if _distance(other, canvas, case)[0]]
        right = min(near, key=lambda other: case.relative_error(other.heads(canvas)), default=None)
        # A converter may put the normalisation into the graph, which then takes plain pixel values.
        if not right or right.steps != replace(fed.steps, normalize=NORMALIZATIONS["none"]):
            accuracy = f" Its AP50 is {fed.ap50(samples):.4f}." if samples else ""
            raise CheckFailedError(f"{distance}.{accuracy} {_cause(runtime, path, fed, right, canvas, case)}")
        fed = right
        distance = _distance(fed, canvas, case)[1]
    tensor = fed.tensor(canvas)
    outputs = fed.file.run(tensor)
    if fed.file.number_format is NumberFormat.FP32:
        heads = (head.transpose(0, 2, 3, 1) if fed.layout is Layout.NHWC else head for head in case.heads)
        outputs = {name: head.repeat(fed.batch, 0) for name, head in zip(model.network.head_names, heads, strict=True)}
    return Compared(f"{distance}; {fed}", fed.file.input, tensor, outputs, fed.ap50(samples) if samples else None)


def run_file(runtime: Runtime, path: Path, tensor: np.ndarray) -> Named:
    """Run a file once."""
    return open_model_file(runtime, path).run(tensor)
