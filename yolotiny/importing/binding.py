"""Bind a checkpoint to a network, strictly: every mismatch is reported, and nothing is guessed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from yolotiny.errors import YolotinyError, some
from yolotiny.formats.checkpoint import Checkpoint, MisfitError, Reading, Tensor
from yolotiny.formats.damage import shift_advice, shift_of
from yolotiny.formats.records import record_size
from yolotiny.importing.by_graph import GraphMatch, match_graph
from yolotiny.importing.by_length import name_by_length
from yolotiny.importing.by_name import name_by_number, name_by_structure
from yolotiny.importing.by_order import name_by_order
from yolotiny.importing.fitting import Fit, fit
from yolotiny.importing.values import value_problems
from yolotiny.model.network import Network

_FLOATS = ("float32", "float16", "bfloat16", "float64")


@dataclass(frozen=True)
class Weights:
    network: Network
    tensors: Reading
    graph: GraphMatch = field(default_factory=GraphMatch)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Every bound tensor as float32, in the network's order."""
        names = [name for name in self.network.shapes(unread=True) if name in self.tensors]
        with np.errstate(over="ignore"):
            return {name: np.require(self.tensors[name].array, np.float32, ("C", "A")) for name in names}

    @property
    def live(self) -> dict[str, np.ndarray]:
        return {name: self.arrays[name] for name in self.network.shapes() if name in self.arrays}


def _find(template: Network, checkpoint: Checkpoint) -> tuple[Fit, list[Tensor], GraphMatch]:
    """Return the best reading, the tensors that it leaves unexplained, and what a graph adds."""
    if checkpoint.darknet is not None:
        return name_by_length(template, checkpoint.darknet, checkpoint.path), [], GraphMatch()
    if checkpoint.nameless:
        return name_by_order(template, checkpoint), [], GraphMatch()
    if checkpoint.graph is not None:
        match = match_graph(template, checkpoint.graph)
        stored = {tensor.name: tensor for tensor in checkpoint.tensors}
        reading = {ours: stored[theirs] for ours, theirs in match.names.items() if theirs in stored}
        return fit(template, reading), [], match
    if checkpoint.format == "onnx" and checkpoint.recorded is None:
        raise YolotinyError(
            f"{checkpoint.path} is an ONNX model from another tool. Give the checkpoint it was made from."
        )
    tensors = checkpoint.named()
    found = name_by_number(template, tensors)
    certain = True
    if found is None:
        found, certain = name_by_structure(template, checkpoint, tensors)
    used = {id(tensor) for tensor in found.reading.values()}
    unexplained = [tensor for tensor in tensors.values() if id(tensor) not in used and tensor.array.size > 1]
    if not certain:
        advice = "Give the cfg it was trained with as --arch."
        problems = _mismatches(found, unexplained, checkpoint) or [f"Its layers cannot be put in order. {advice}"]
        raise _misfit(found, checkpoint, problems, len(unexplained))
    return found, unexplained, GraphMatch()


def _misfit(found: Fit, checkpoint: Checkpoint, problems: list[str], unexplained: int) -> MisfitError:
    heading = f"{checkpoint.path} does not fit {found.network.name}."
    return MisfitError("\n".join([heading, *problems]), found.faults + unexplained, found.reading)


def _shift(found: Fit, checkpoint: Checkpoint) -> str | None:
    """Widths cannot be inferred from shifted tensors, so only the ranks and kernel sizes are compared."""
    shapes = found.network.shapes(unread=True)
    names = sorted(found.reading)
    direction = shift_of([shapes[name][2:] for name in names], [found.reading[name].shape[2:] for name in names])
    # Another network's kernels can look shifted too, but only a shift puts a vector in a kernel's place.
    name = next((name for name in names if len(shapes[name]) > len(found.reading[name].shape)), None)
    return f"{checkpoint.path}: {_misshapen(found, name)} {shift_advice(direction)}" if direction and name else None


def _misshapen(found: Fit, name: str) -> str:
    tensor = found.reading[name]
    shape = found.network.shapes(unread=True)[name]
    stored_as_record = tensor.stored_bytes == record_size(tensor.shape, tensor.dtype)
    size = f" ({record_size(shape):,} bytes)" if stored_as_record else ""
    return f"{tensor.name or name} holds {tensor.describe()}; the network needs {list(shape)}{size}."


def _mismatches(found: Fit, unexplained: list[Tensor], checkpoint: Checkpoint) -> list[str]:
    heads = [name for block in found.network.head_blocks for name in block.shapes]
    problems = [_misshapen(found, name) for name in found.misshapen]
    if found.missing and found.reading and not problems and all(name in found.missing for name in heads):
        return [
            f"It is a backbone only: the detection heads are missing ({', '.join(found.missing)}). "
            f"Train it first: yolotiny train --weights {checkpoint.path} --data DATA --out RUN"
        ]
    if found.missing:
        problems.append(f"{len(found.missing)} tensors are missing: {', '.join(found.missing)}.")
    if unexplained:
        problems.append(f"The network has no place for {some((tensor.name for tensor in unexplained), 20)}.")
    advice = "Use a complete checkpoint, give its own cfg with --arch, or drop extra keys with `yolotiny convert`."
    return [*problems, advice] if problems else []


def bind(template: Network, checkpoint: Checkpoint, *, partial: bool = False) -> Weights:
    """With `partial`, whole layers may be absent and a classifier may be present, as in a start for training."""
    checkpoint.require_sound()
    found, unexplained, graph = _find(template, checkpoint)
    path = checkpoint.path
    network = found.network
    if found.misshapen and (shifted := _shift(found, checkpoint)):
        raise MisfitError(shifted, 0, found.reading)
    if partial and found.reading:
        begun = [block for block in network.live_blocks if any(name in found.reading for name in block.shapes)]
        found = Fit(network, found.reading, [n for b in begun for n in b.shapes if n in found.missing], found.misshapen)
        unexplained = [tensor for tensor in unexplained if not is_classifier(tensor.name or "")]
    if problems := _mismatches(found, unexplained, checkpoint):
        raise _misfit(found, checkpoint, problems, len(unexplained))
    if odd := [f"{name} ({tensor.dtype})" for name, tensor in found.reading.items() if tensor.dtype not in _FLOATS]:
        raise MisfitError(f"{path} holds weights that are not floats: {some(odd)}. Use the unquantised checkpoint.")
    if network.classes != template.classes and not (template.built_in or partial):
        filters = network.head_blocks[0].conv.filters
        raise MisfitError(
            f"{path} holds weights for {network.classes} classes, but {template.name} says classes={template.classes}. "
            f"Set classes={network.classes} in each [yolo] section and filters={filters} in the layer before it.",
            0,
            found.reading,
        )
    if problems := value_problems(network, found.reading, path):
        raise MisfitError("\n".join(problems), 0, found.reading)
    return Weights(network, found.reading, graph)


def is_classifier(name: str) -> bool:
    """`fc.weight`, `fc_0.w_0` and `model.fc1.bias`, but not `se_fc.weight`."""
    return re.search(r"(^|[./])fc(_?\d+|_weights|_offset|_bias)?([./]|$)", name) is not None


def bind_any(templates: Sequence[Network], checkpoint: Checkpoint, *, partial: bool = False) -> Weights:
    """Bind to the one network that fits."""
    bound = []
    misfits = []
    for template in templates:
        try:
            bound.append(bind(template, checkpoint, partial=partial))
        except MisfitError as misfit:
            misfits.append(misfit)
    if len(bound) > 1:
        names = " and ".join(weights.network.name for weights in bound)
        raise MisfitError(f"{checkpoint.path} is ambiguous: it fits both {names}. Choose one with --arch.")
    if not bound:
        raise min(misfits, key=lambda misfit: misfit.distance)
    return bound[0]
