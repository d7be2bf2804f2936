"""Bind a checkpoint to a network, strictly: every mismatch is reported, and nothing is guessed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import Checkpoint, MismatchError, Tensor, TensorMapping
from yolotiny.formats.damage import shift_advice, shift_of
from yolotiny.formats.records import record_size
from yolotiny.importing.architectures import Architecture, trace_of_onnx
from yolotiny.importing.checkpoints.by_alias import name_by_alias, read_by_alias
from yolotiny.importing.checkpoints.by_graph import match_graph
from yolotiny.importing.checkpoints.by_length import name_by_length
from yolotiny.importing.checkpoints.by_name import name_by_number, name_by_structure
from yolotiny.importing.checkpoints.by_order import name_by_order
from yolotiny.importing.checkpoints.sizing import Fit, fit
from yolotiny.importing.paddle.paddle_network import trace_graph
from yolotiny.importing.postprocessing import Hints
from yolotiny.importing.traces import Trace
from yolotiny.importing.values import value_problems
from yolotiny.network.network import Network

_GIVE_ARCH = "Give its own network with --arch: a cfg, or any frozen model of that network."
_MOST_NAMED = 60
# What PyTorch's YOLO layers and PaddleDetection's heads keep for decoding.
# Projects store anchors in different units, so they are not read.
_DECODER_BUFFER = re.compile(
    r"(^|\.)((masked_|scaled_)?anchors?(_vec|_wh|_grid|_points|_[wh])?|grid(_xy|_[xy])?|strides?|stride_tensor"
    r"|distribution_project\.project|proj|proj_conv\.weight)$"
)
_FLOATS = ("float32", "float16", "bfloat16", "float64")


@dataclass(frozen=True)
class Binding:
    """A network, with the stored tensor that is taken for each of its own."""

    network: Network
    tensors: TensorMapping
    architecture: Architecture
    # The checkpoint's own graph, or else that of the frozen model which gave the network.
    trace: Trace | None = None

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Every bound tensor as float32, in the network's order."""
        names = [name for name in self.network.shapes(unread=True) if name in self.tensors]
        with np.errstate(over="ignore"):
            return {name: np.require(self.tensors[name].array, np.float32, ("C", "A")) for name in names}

    @property
    def live(self) -> dict[str, np.ndarray]:
        """Those of `arrays` that some head depends on."""
        return {name: self.arrays[name] for name in self.network.shapes() if name in self.arrays}


def names_in_file(binding: Binding) -> dict[str, str]:
    """Return the name under which the user knows each of the network's tensors."""
    return {ours: tensor.name or ours for ours, tensor in binding.tensors.items()}


def _own_trace(architecture: Architecture, checkpoint: Checkpoint) -> Trace | None:
    if checkpoint.graph is None and checkpoint.onnx is None:
        return None
    if architecture.frozen is checkpoint:
        return architecture.trace
    network = architecture.network
    # Any formula of a kind stands for that kind.
    hints = Hints(
        network.classes, network.layout.masks, next(iter(network.first_head.formulas)), architecture.stated.size
    )
    if checkpoint.graph is None:
        return trace_of_onnx(checkpoint, hints)
    return trace_graph(checkpoint.graph, checkpoint.arrays(), hints)


def _is_alias(tensor: Tensor, found: Fit, checkpoint: Checkpoint) -> bool:
    """Say whether a tensor is a bound one under a second key, as PicoDet saves its heads."""
    variables = checkpoint.variable_names
    own = variables.get(str(tensor.name))
    twins = (bound for bound in found.mapping.values() if own == variables.get(str(bound.name)))
    # Without Paddle's table of names, only the values can say so, and equal starting values say nothing.
    can_tell = own is not None or bool(found.network.aliases and np.ptp(tensor.array.astype(float)))
    return can_tell and any(np.array_equal(bound.array, tensor.array) for bound in twins)


def _find(template: Network, checkpoint: Checkpoint, trace: Trace | None) -> tuple[Fit, list[Tensor]]:
    """Return the best mapping, and the tensors that it leaves unexplained."""
    if checkpoint.darknet is not None:
        return name_by_length(template, checkpoint.darknet, checkpoint.path), []
    if checkpoint.nameless:
        return name_by_order(template, checkpoint), []
    if trace is not None:
        names = match_graph(template, trace.nodes, trace.path)
        return fit(template, read_by_alias(template, names, trace.tensors_in(checkpoint))), []
    tensors = checkpoint.named()
    # Our own files use our own names, which a graph's may resemble in another order.
    found = None if checkpoint.recorded else name_by_alias(template, checkpoint)
    found = found or name_by_number(template, tensors)
    certain = True
    if found is None:
        found, certain = name_by_structure(template, checkpoint, tensors)
    used = {tensor.name for tensor in found.mapping.values()}
    left = [tensor for name, tensor in tensors.items() if name not in used and not _DECODER_BUFFER.search(name)]
    unexplained = [tensor for tensor in left if tensor.array.size > 1 and not _is_alias(tensor, found, checkpoint)]
    if not certain:
        problems = _mismatches(found, unexplained, checkpoint) or [f"Its layers cannot be put in order. {_GIVE_ARCH}"]
        raise _mismatch(found, checkpoint, problems, len(unexplained))
    return found, unexplained


def _mismatch(found: Fit, checkpoint: Checkpoint, problems: list[str], unexplained: int) -> MismatchError:
    heading = f"{checkpoint.path} does not fit {found.network.name}."
    return MismatchError("\n".join([heading, *problems]), found.faults + unexplained, found.mapping)


def _shift(found: Fit, checkpoint: Checkpoint) -> str | None:
    """Word the damage if every tensor sits one place off.

    Widths cannot be inferred from shifted tensors, so only the ranks and kernel sizes are compared.
    """
    shapes = found.network.shapes(unread=True)
    names = sorted(found.mapping)
    direction = shift_of([shapes[name][2:] for name in names], [found.mapping[name].shape[2:] for name in names])
    # Another network's kernels can look shifted too, but only a shift puts a vector in a kernel's place.
    name = next((name for name in names if len(shapes[name]) > len(found.mapping[name].shape)), None)
    return f"{checkpoint.path}: {_misshapen(found, name)} {shift_advice(direction)}" if direction and name else None


def _misshapen(found: Fit, name: str) -> str:
    tensor = found.mapping[name]
    shape = found.network.shapes(unread=True)[name]
    stored_as_record = tensor.stored_bytes == record_size(tensor.shape, tensor.dtype)
    size = f" ({record_size(shape):,} bytes)" if stored_as_record else ""
    return f"{tensor.name or name} holds {tensor.describe()}; the network needs {list(shape)}{size}."


def _merged_branches(found: Fit, unexplained: list[Tensor]) -> list[str]:
    """Name each missing kernel in whose place the checkpoint has parallel ones, as RepVGG blocks do in training."""
    sizes = defaultdict(set)
    for tensor in unexplained:
        sizes[tensor.shape[:2]].add(tensor.shape[2:])
    network = found.network
    return [
        network.aliases[block.kernel][-1]
        for block in network.live_blocks
        if block.kernel in found.missing and network.aliases.get(block.kernel) and not block.norm
        if len(sizes[block.shapes[block.kernel][:2]]) > 1
    ]


def _mismatches(found: Fit, unexplained: list[Tensor], checkpoint: Checkpoint) -> list[str]:
    heads = [name for block in found.network.head_blocks for name in block.shapes]
    problems = [_misshapen(found, name) for name in found.misshapen[:_MOST_NAMED]]
    missing = some(((found.network.aliases.get(name) or (name,))[-1] for name in found.missing), _MOST_NAMED)
    if merged := _merged_branches(found, unexplained):
        return [
            f"That export has merged the branches that training keeps apart, so it has tensors that no checkpoint "
            f"holds ({some(merged, 2)}). Export this checkpoint, and give that export as --weights."
        ]
    if found.mapping and not problems and all(name in found.missing for name in heads):
        return [
            f"It is a backbone only: the detection heads are missing ({missing}). "
            f"Train it first: yolotiny train --weights {checkpoint.path} --data DATA --out RUN"
        ]
    if found.missing:
        problems.append(f"{len(found.missing)} tensors are missing: {missing}.")
    if unexplained:
        problems.append(f"The network has no place for {some((tensor.name for tensor in unexplained), 20)}.")
    advice = f"Use a complete checkpoint, or drop extra keys with `yolotiny convert`. {_GIVE_ARCH}"
    return [*problems, advice] if problems else []


def _without_absent_blocks(found: Fit) -> Fit:
    """Count a tensor as missing only if the rest of its block is there."""
    begun = [block for block in found.network.live_blocks if any(name in found.mapping for name in block.shapes)]
    return replace(found, missing=[name for block in begun for name in block.shapes if name in found.missing])


def _require_classes(template: Network, found: Fit, path: str) -> None:
    """Refuse weights for another class count than a cfg's. Other networks take the count from the weights."""
    classes = found.network.classes
    if classes != template.classes and not (template.built_in or template.aliases):
        filters = found.network.head_blocks[0].conv.filters
        raise MismatchError(
            f"{path} holds weights for {classes} classes, but {template.name} says classes={template.classes}. "
            f"Set classes={classes} in each [yolo] section and filters={filters} in the layer before it.",
            partly=found.mapping,
        )


def bind(architecture: Architecture, checkpoint: Checkpoint, *, partial: bool = False) -> Binding:
    """Bind a checkpoint to one network, or raise MismatchError.

    With `partial`, whole layers may be absent and a classifier may be present, as in a start for training.
    """
    checkpoint.require_sound()
    path = checkpoint.path
    trace = _own_trace(architecture, checkpoint)
    found, unexplained = _find(architecture.network, checkpoint, trace)
    if found.misshapen and (shifted := _shift(found, checkpoint)):
        raise MismatchError(shifted, partly=found.mapping)
    if partial and found.mapping and not _merged_branches(found, unexplained):
        found = _without_absent_blocks(found)
        unexplained = [tensor for tensor in unexplained if not is_classifier(tensor.name or "")]
    if problems := _mismatches(found, unexplained, checkpoint):
        raise _mismatch(found, checkpoint, problems, len(unexplained))
    if odd := [f"{name} ({tensor.dtype})" for name, tensor in found.mapping.items() if tensor.dtype not in _FLOATS]:
        raise MismatchError(f"{path} holds weights that are not floats: {some(odd)}. Use the unquantized checkpoint.")
    if not partial:
        _require_classes(architecture.network, found, path)
    if problems := value_problems(found.network, found.mapping, path):
        raise MismatchError("\n".join(problems), partly=found.mapping)
    return Binding(found.network, found.mapping, architecture, trace or architecture.trace)


def is_classifier(name: str) -> bool:
    """Say whether a name is a classifier's: `fc.weight` and `model.fc1.bias`, but not `se_fc.weight`."""
    return re.search(r"(^|[./])fc(_?\d+|_weights|_offset|_bias)?([./]|$)", name) is not None


def bind_any(tried: Sequence[Architecture], checkpoint: Checkpoint, *, partial: bool = False) -> Binding:
    """Bind to the one network that fits, or raise the mismatch of the nearest."""
    bound = []
    mismatches = []
    for architecture in tried:
        try:
            bound.append(bind(architecture, checkpoint, partial=partial))
        except MismatchError as mismatch:
            mismatches.append(mismatch)
    if len(bound) > 1:
        names = " and ".join(binding.network.name for binding in bound)
        raise MismatchError(f"{checkpoint.path} is ambiguous: it fits both {names}. Choose one with --arch.")
    if not bound:
        raise min(mismatches, key=lambda mismatch: mismatch.distance)
    return bound[0]
