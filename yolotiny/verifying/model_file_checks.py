"""The checks that `freeze` demands of a new bundle and `verify` repeats. Each returns what it found, or raises."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from yolotiny.bundle.manifest import Manifest, TensorEntry
from yolotiny.bundle.reference import Case, Reference, sample, sampled_forward
from yolotiny.errors import CheckFailedError, YolotinyError, some
from yolotiny.exporting.model_formats import ModelFormat
from yolotiny.extras import installed
from yolotiny.formats.checkpoint import Checkpoint, Format
from yolotiny.importing.checkpoints.by_graph import match_graph
from yolotiny.importing.paddle.paddle_network import own_heads
from yolotiny.importing.values import value_problems
from yolotiny.network.blocks import Part
from yolotiny.network.network import Network
from yolotiny.runtimes.choices import Runtime
from yolotiny.spec.agreement import difference
from yolotiny.spec.layout import Named
from yolotiny.spec.spec import Spec
from yolotiny.verifying.checks import Measurement


def graph_names(stored: Checkpoint, network: Network, model_format: ModelFormat) -> dict[str, str]:
    """Return a file's name for each of the network's tensors. A Paddle graph must be the network's, layer by layer."""
    if stored.graph is None:
        return {name: name for name in network.shapes()}
    heads = own_heads(stored.graph, network.planes, end_to_end=model_format.end_to_end)
    return {ours: "".join(theirs) for ours, theirs in match_graph(network, heads, stored.graph.path).items()}


def check_stored_parameters(stored: Checkpoint, manifest: Manifest, model_format: ModelFormat) -> str:
    """Check that each parameter has the source's name, shape, sizes and bits, and lies where it belongs."""
    expected = manifest.tensors
    network = manifest.network
    tensors = stored.named()
    # All that an ONNX file's own hash can say is that something changed; the parameters may say what.
    if stored.format is not Format.ONNX or not tensors:
        stored.require_sound()
    if missing := [entry.name for entry in expected if entry.name not in tensors]:
        raise CheckFailedError(f"{stored.path} lacks {some(missing)}.")
    wrong = []
    for entry in expected:
        tensor = tensors[entry.name]
        if (tensor.dtype, tensor.shape) != (entry.dtype, entry.shape):
            wrong.append(
                f"{entry.name} holds {tensor.describe()}, not {list(entry.shape)} ({entry.stored_bytes:,} bytes)"
            )
        elif stored.graph and tensor.stored_bytes != entry.stored_bytes:
            wrong.append(f"{entry.name} takes {tensor.stored_bytes:,} bytes, not {entry.stored_bytes:,}")
        elif (digest := TensorEntry.of(entry.name, tensor.array).sha256) != entry.sha256:
            twin = next((other.name for other in expected if other.sha256 == digest), None)
            wrong.append(f"{entry.name} holds " + (f"the values of {twin}" if twin else "other bits"))
    if wrong:
        raise CheckFailedError(
            f"{stored.path}: {len(wrong)} of {len(expected)} parameters are wrong: {some(wrong, 3)}."
        )
    if stored.graph and network:
        if extra := sorted(tensors.keys() - {entry.name for entry in expected}):
            raise CheckFailedError(f"{stored.path} holds parameters that were not frozen: {some(extra)}.")
        names = graph_names(stored, network, model_format)
        if crossed := [ours for ours in network.shapes() if names[ours] != ours]:
            raise CheckFailedError(f"{stored.graph.path} reads {names[crossed[0]]} where {crossed[0]} belongs.")
    stored.require_sound()
    return f"{len(expected)} parameters: names, shapes, byte sizes and bits match"


def check_values(stored: Checkpoint, network: Network) -> str:
    """Check that no value is one that training cannot produce."""
    if problems := value_problems(network, stored.named(), stored.path):
        raise CheckFailedError(" ".join(problems))
    return "all finite; no negative variance; nothing zero-filled"


def _onnx_samples(path: Path, network: Network, image: np.ndarray) -> dict[str, np.ndarray]:
    """Run a copy of the model that also puts out each convolution's result."""
    import onnx

    from yolotiny.runtimes.onnxruntime_session import open_onnx

    model = onnx.load_from_string(path.read_bytes())
    onnx.checker.check_model(model)
    readers = {name: node for node in reversed(model.graph.node) for name in node.input}
    del model.graph.output[:]
    for block in network.live_blocks:
        node = readers[block.names.get(Part.SCALE) or block.names.get(Part.BIAS) or block.kernel]
        while node.op_type not in ("Conv", "Add", "BatchNormalization"):
            node = readers[node.output[0]]
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(node.output[0]))
    outputs = open_onnx(model.SerializeToString(), 1).run(None, {model.graph.input[0].name: image})
    return {block.name: sample(output) for block, output in zip(network.live_blocks, outputs, strict=True)}


def first_divergence(path: Path, model_format: ModelFormat, network: Network, reference: Reference) -> str | None:
    """Name the first layer at which a model file leaves the reference, where that can be found."""
    image = reference.second.image[:1]
    try:
        if Runtime.ONNXRUNTIME in model_format.backends and installed("onnxruntime"):
            layers = _onnx_samples(path, network, image)
        else:
            stored = model_format.read_back(path)
            tensors = stored.named()
            weights = {
                ours: tensors[theirs].array for ours, theirs in graph_names(stored, network, model_format).items()
            }
            layers = sampled_forward(network, weights, image)[1]
    except YolotinyError as error:
        return str(error)
    except Exception:  # The file is already known to be wrong; this is only the search for where.
        return None
    for name, expected in reference.layers.items():
        gap, allowed = difference(layers[name], expected)
        if not gap <= allowed:
            return f"The first layer that diverges is {name} (by {gap:.3g})."
    return None


def check_outputs(
    run: Callable[[np.ndarray], Named],
    cases: Sequence[Case],
    spec: Spec,
    subject: object,
    cause: Callable[[], str] = str,
) -> Measurement:
    """Check that `run` gives each case's outputs. If it does not, `cause` may say why."""
    worst = 0.0
    for case in cases:
        outputs = run(case.image)
        if fault := case.fault(outputs, spec):
            raise CheckFailedError(f"{subject}: {fault}. {cause()}".rstrip())
        pairs = zip(spec.heads.raw(outputs), case.heads, strict=True) if spec.heads else ()
        worst = max([worst, *(difference(*pair)[0] for pair in pairs)])
    if spec.heads is None:
        return Measurement("its best boxes are those that ONNX Runtime gave when it was frozen", {})
    return Measurement(f"within {worst:.1e} of NumPy at {', '.join(map(str, cases))}", {"difference": worst})
