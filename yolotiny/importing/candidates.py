"""The networks that a checkpoint may belong to."""

from dataclasses import dataclass, replace

from yolotiny.bundle.versions import recorded_settings
from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import Checkpoint, MisfitError
from yolotiny.formats.frozen import read_graph
from yolotiny.formats.kinds import GRAPHS, Kind, kind_of, locate
from yolotiny.formats.programs import Graph
from yolotiny.importing.by_graph import match_graph
from yolotiny.importing.deploy_configs import read_deploy_config
from yolotiny.importing.lifting import lift
from yolotiny.importing.scanning import scan
from yolotiny.importing.tracing import Trace, trace_graph
from yolotiny.model.cfg import Cfg, parse_cfg
from yolotiny.model.network import Masks, Network
from yolotiny.model.preprocessing import NORMALIZATIONS, Interpolation, Resize
from yolotiny.model.presets import NAMED_PRESETS, PRESETS, TINY_PRESETS, built_in, preset
from yolotiny.model.settings import Origin, Settings
from yolotiny.model.stated import Stated
from yolotiny.support.files import PathLike
from yolotiny.support.text import decode, read_text

_PADDLEDETECTION_DEFAULTS = Stated(
    normalize=NORMALIZATIONS["imagenet"], resize=Resize.STRETCH, interpolation=Interpolation.CUBIC
)
_HAND_BUILT_DEFAULTS = Stated(resize=Resize.STRETCH)


@dataclass(frozen=True)
class Candidate:
    """A network to try, with what its source says about the settings."""

    network: Network
    origin: Origin
    stated: Stated
    # Whether `stated` and the network's anchors are only defaults.
    assumed: bool
    nms_kind: str | None = None
    # For a frozen model: its graph, its own tensors, and the settings that lie beside it.
    trace: Trace | None = None
    frozen: Checkpoint | None = None
    # For a bundle or a training run.
    recorded: Settings | None = None

    @classmethod
    def of_cfg(cls, cfg: Cfg, origin: Origin) -> "Candidate":
        return cls(cfg.network, origin, cfg.stated, cfg.network.built_in, cfg.nms_kind)

    @classmethod
    def of_record(cls, settings: Settings, origin: Origin) -> "Candidate":
        return cls(settings.network, origin, Stated(size=settings.size), assumed=False, recorded=settings)


def _of_graph(frozen: Checkpoint, graph: Graph, masks: Masks | None) -> Candidate:
    """Read the network from a graph. One that is a built-in keeps that one's names and defaults."""
    trace = trace_graph(graph, frozen.tensors)
    for name in TINY_PRESETS:
        try:
            match_graph(built_in(name), trace)
        except MisfitError:
            continue
        # The built-ins have three anchors for each head.
        if all(len(anchors) == 3 for anchors in [head.anchors for head in trace.heads if head.anchors] or masks or ()):
            return replace(Candidate.of_cfg(preset(name), Origin.INFERRED), trace=trace, frozen=frozen)
    if masks is None and frozen.deploy_config:
        masks = read_deploy_config(frozen.deploy_config).masks
    defaults = _PADDLEDETECTION_DEFAULTS if trace.from_paddledetection else _HAND_BUILT_DEFAULTS
    return Candidate(lift(trace, masks), Origin.READ, defaults, assumed=True, trace=trace, frozen=frozen)


def given_candidate(arch: PathLike, masks: Masks | None = None) -> Candidate:
    """Read `--arch`: a built-in's name, a cfg, a frozen model or a bundle."""
    if str(arch).lower() in PRESETS:
        return Candidate.of_cfg(preset(str(arch).lower()), Origin.GIVEN)
    try:
        path = locate(arch)
    except YolotinyError:
        raise YolotinyError(
            f"{arch} is neither a file nor a built-in. Give a cfg, a frozen model, or one of: {', '.join(PRESETS)}."
        ) from None
    if path.is_file() and kind_of(path) in (Kind.CFG, Kind.UNKNOWN, Kind.EMPTY):
        return Candidate.of_cfg(parse_cfg(read_text(path), str(arch)), Origin.GIVEN)
    frozen = scan(path)
    if settings := recorded_settings(frozen):
        return Candidate.of_record(settings, Origin.GIVEN)
    # The graph is all that is needed, so it may come without its parameters.
    graph = frozen.graph or (read_graph(path) if kind_of(path) in GRAPHS else None)
    if graph is None:
        frozen.require_sound()
        raise YolotinyError(f"{arch} holds weights but no network. Give --arch a cfg, a frozen model or a built-in.")
    return replace(_of_graph(frozen, graph, masks), origin=Origin.GIVEN)


def candidates(checkpoint: Checkpoint, arch: PathLike | None, masks: Masks | None = None) -> list[Candidate]:
    """Return the networks to try. `masks` tell the anchors of heads that a graph does not decode."""
    if arch is not None:
        return [given_candidate(arch, masks)]
    if settings := recorded_settings(checkpoint):
        return [Candidate.of_record(settings, Origin.READ)]
    if cfg := checkpoint.cfg:
        return [Candidate.of_cfg(parse_cfg(decode(cfg.data, cfg.path), cfg.path), Origin.READ)]
    if checkpoint.graph:
        return [_of_graph(checkpoint, checkpoint.graph, masks)]
    # Where a cut file fits both equally, the likelier one words the refusal.
    names: tuple[str, ...] = TINY_PRESETS[::-1] if checkpoint.darknet else TINY_PRESETS
    if any("yolo_head." in name for name in checkpoint.named()):
        names += NAMED_PRESETS
    return [Candidate.of_cfg(preset(name), Origin.INFERRED) for name in names]
