"""The networks that a checkpoint may belong to."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from yolotiny.bundle.versions import recorded_blueprint
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike
from yolotiny.files.text import decode, read_text
from yolotiny.formats.cfg.parsing import Cfg, parse_cfg
from yolotiny.formats.cfg.presets import NAMED_PRESETS, PRESETS, TINY_PRESETS, built_in, preset
from yolotiny.formats.checkpoint import Checkpoint, MismatchError
from yolotiny.formats.frozen import read_graph
from yolotiny.formats.kinds import GRAPHS, Kind, kind_of, locate
from yolotiny.formats.programs import Graph
from yolotiny.importing.checkpoints.by_graph import match_graph
from yolotiny.importing.families import Family, Marks, family_of
from yolotiny.importing.lifting import lift
from yolotiny.importing.operands import not_a_network
from yolotiny.importing.paddle.deploy_configs import read_deploy_config
from yolotiny.importing.paddle.paddle_network import trace_graph
from yolotiny.importing.postprocessing import Hints
from yolotiny.importing.scanning import scan
from yolotiny.importing.traces import Trace
from yolotiny.network.model import Blueprint
from yolotiny.network.network import Network
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import Resize
from yolotiny.spec.spec import Origin

if TYPE_CHECKING:
    from yolotiny.importing.onnx.onnx_network import OnnxTrace

_NOTHING_GIVEN = PartialSettings()
_HAND_BUILT_DEFAULTS = PartialSettings(resize=Resize.STRETCH)


@dataclass(frozen=True)
class Architecture:
    """A network to try, with what its source says about the settings."""

    network: Network
    origin: Origin
    stated: PartialSettings
    # Whether `stated` and the network's anchors are only defaults.
    assumed: bool
    nms_kind: str | None = None
    # For a frozen model: its graph, its own tensors, and the settings that lie beside it.
    trace: Trace | None = None
    frozen: Checkpoint | None = None
    # For a bundle or a training run.
    recorded: Blueprint | None = None
    # For a cfg of our own: those of its settings that were only assumed when it was written.
    still_assumed: tuple[str, ...] = ()
    # For a graph from another tool: the family whose defaults `stated` holds.
    family: Family | None = None
    # Whether its batch norms may have been folded into its convolutions, as ONNX exporters do.
    is_onnx: bool = False

    @classmethod
    def of_cfg(cls, cfg: Cfg, origin: Origin) -> "Architecture":
        return cls(cfg.network, origin, cfg.stated, cfg.network.built_in, cfg.nms_kind, still_assumed=cfg.assumed)

    @classmethod
    def of_record(cls, recorded: Blueprint, origin: Origin) -> "Architecture":
        return cls(recorded.network, origin, PartialSettings(size=recorded.spec.size), assumed=False, recorded=recorded)


def _hints(given: PartialSettings, frozen: Checkpoint) -> Hints:
    deployed = read_deploy_config(frozen.deploy_config)[0] if frozen.deploy_config else PartialSettings()
    labels = given.labels or deployed.labels
    # A graph of free size may still hold the grid of the size that it was exported for.
    return Hints(
        len(labels) if labels else None, given.masks or deployed.masks, given.formula, deployed.size or given.size
    )


def _graph_values(frozen: Checkpoint, graph: Graph, weights: Checkpoint | None) -> dict[str, np.ndarray]:
    """Return a graph's parameters. Another checkpoint's replace them, since single numbers become part of layers."""
    values = frozen.arrays()
    if weights is not None:
        stored = weights.arrays()
        keys = {name: key for key, name in weights.variable_names.items()} | graph.keys
        for name, (_, shape) in graph.parameters.items():
            array = stored.get(keys.get(name, name))
            if array is not None and array.shape == shape:
                values[name] = array.astype(values[name].dtype if name in values else array.dtype)
    return values


def _is_built_in(name: str, trace: Trace) -> bool:
    network = built_in(name)
    try:
        match_graph(network, trace.nodes, trace.path)
    except MismatchError:
        return False
    pairs = zip(network.heads, trace.heads, strict=True)
    return all(ours.layer.rows_per_cell == theirs.layer.rows_per_cell for ours, theirs in pairs)


def _of_graph(
    frozen: Checkpoint, graph: Graph, given: PartialSettings, weights: Checkpoint | None = None
) -> Architecture:
    """Read the network from a graph. One that is a built-in keeps that one's names and defaults."""
    trace = trace_graph(graph, _graph_values(frozen, graph, weights), _hints(given, frozen))
    for name in TINY_PRESETS:
        if _is_built_in(name, trace):
            return replace(Architecture.of_cfg(preset(name), Origin.INFERRED), trace=trace, frozen=frozen)
    network = lift(trace.heads, trace.decodes, Path(graph.path).name, graph.keys)
    family = family_of(Marks(trace.heads, from_paddle=True)) if trace.from_paddledetection else None
    # Paddle's NMS reports every class of a box, whatever the family's own code does.
    defaults = replace(family.defaults, multilabel=None) if family else _HAND_BUILT_DEFAULTS
    return Architecture(network, Origin.READ, defaults, assumed=True, trace=trace, frozen=frozen, family=family)


def trace_of_onnx(checkpoint: Checkpoint, hints: Hints) -> "OnnxTrace":
    """Read the graph of an ONNX model from another tool."""
    # Only such a model needs the onnx package's reference implementation, which is slow to import.
    from yolotiny.importing.onnx.onnx_network import trace_onnx

    assert checkpoint.onnx is not None
    return trace_onnx(checkpoint.onnx, {str(tensor.name): tensor for tensor in checkpoint.tensors}, hints)


def _of_onnx(checkpoint: Checkpoint, given: PartialSettings) -> Architecture:
    trace = trace_of_onnx(checkpoint, _hints(given, checkpoint))
    try:
        network = lift(trace.heads, trace.decodes, Path(trace.path).name, {})
    except YolotinyError as error:
        raise not_a_network(trace.path, str(error).partition(". ")[0]) from error
    family = trace.family
    defaults = replace(family.defaults, size=trace.source.inputs.size_near(family.defaults.size or trace.source.size))
    return Architecture(
        network, Origin.READ, defaults, assumed=True, trace=trace, frozen=checkpoint, family=family, is_onnx=True
    )


def given_architecture(
    arch: PathLike, given: PartialSettings = _NOTHING_GIVEN, weights: Checkpoint | None = None
) -> Architecture:
    """Read `--arch`: a built-in's name, a cfg, a frozen model or a bundle. `weights` are those to be loaded into it."""
    if str(arch).lower() in PRESETS:
        return Architecture.of_cfg(preset(str(arch).lower()), Origin.GIVEN)
    try:
        path = locate(arch)
    except YolotinyError:
        raise YolotinyError(
            f"{arch} is neither a file nor a built-in. Give a cfg, a frozen model, or one of: {', '.join(PRESETS)}."
        ) from None
    if path.is_file() and kind_of(path) in (Kind.CFG, Kind.UNKNOWN, Kind.EMPTY):
        return Architecture.of_cfg(parse_cfg(read_text(path), str(arch)), Origin.GIVEN)
    frozen = scan(path)
    if recorded := recorded_blueprint(frozen):
        return Architecture.of_record(recorded, Origin.GIVEN)
    if frozen.onnx:
        raise YolotinyError(
            f"{arch} is an ONNX model, which holds its own weights. Give it as --weights, with no --arch."
        )
    # The graph is all that is needed, so it may come without its parameters.
    graph = frozen.graph or (read_graph(path) if kind_of(path) in GRAPHS else None)
    if graph is None:
        frozen.require_sound()
        raise YolotinyError(f"{arch} holds weights but no network. Give --arch a cfg, a frozen model or a built-in.")
    return replace(_of_graph(frozen, graph, given, weights), origin=Origin.GIVEN)


def architectures_for(
    checkpoint: Checkpoint, arch: PathLike | None, given: PartialSettings = _NOTHING_GIVEN
) -> list[Architecture]:
    """Return the networks to try. The settings that were `given` decide where a graph leaves its heads open."""
    if arch is not None:
        return [given_architecture(arch, given, checkpoint)]
    if recorded := recorded_blueprint(checkpoint):
        return [Architecture.of_record(recorded, Origin.READ)]
    if cfg := checkpoint.cfg:
        return [Architecture.of_cfg(parse_cfg(decode(cfg.data, cfg.path), cfg.path), Origin.READ)]
    if checkpoint.graph:
        return [_of_graph(checkpoint, checkpoint.graph, given)]
    if checkpoint.onnx:
        return [_of_onnx(checkpoint, given)]
    # Where a cut file fits both equally, the likelier one words the refusal.
    names: tuple[str, ...] = TINY_PRESETS[::-1] if checkpoint.darknet else TINY_PRESETS
    if any("yolo_head." in name for name in checkpoint.named()):
        names += NAMED_PRESETS
    return [Architecture.of_cfg(preset(name), Origin.INFERRED) for name in names]
