"""Choose each setting from all the sources that state it, and remember which one won."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from yolotiny.arrays import payload
from yolotiny.bundle.names import MANIFEST, RUN_RECORD
from yolotiny.bundle.versions import recorded_settings
from yolotiny.errors import YolotinyError, choose, fraction, log
from yolotiny.files.disk import PathLike, packaged
from yolotiny.files.labels import read_labels
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.importing.binding import Binding
from yolotiny.importing.paddle.deploy_configs import read_deploy_config
from yolotiny.importing.traces import Trace
from yolotiny.network.network import Network
from yolotiny.spec.class_names import ClassScoresLike
from yolotiny.spec.heads import FORMULAS
from yolotiny.spec.heads.anchors import anchors_and_masks
from yolotiny.spec.partial_settings import (
    AnchorsLike,
    MasksLike,
    NumbersLike,
    PartialSettings,
    SizeLike,
    parse_anchors,
    parse_masks,
    parse_mean_and_std,
    parse_normalization,
    parse_size,
)
from yolotiny.spec.preprocessing import (
    GREY,
    NORMALIZATIONS,
    Channels,
    Interpolation,
    Normalization,
    Preprocessing,
    Resize,
)
from yolotiny.spec.spec import DEFAULT_MAX_BOXES, Origin, Spec

_DEFAULTS = PartialSettings(
    size=(416, 416),
    normalize=NORMALIZATIONS["unit"],
    channels=Channels.RGB,
    resize=Resize.LETTERBOX,
    interpolation=Interpolation.LINEAR,
    score=0.25,
    nms=0.45,
)


@dataclass(frozen=True)
class Choices:
    """What the user gave, still unparsed. None leaves a setting to the files, the weights or the defaults."""

    arch: PathLike | None = None
    labels: PathLike | Sequence[str] | None = None
    size: SizeLike | None = None
    anchors: AnchorsLike | None = None
    masks: MasksLike | None = None
    normalize: str | None = None
    channels: str | None = None
    resize: str | None = None
    score: float | None = None
    nms: float | None = None
    interpolation: str | None = None
    mean: NumbersLike | None = None
    std: NumbersLike | None = None
    formula: str | None = None
    padding: int | None = None
    multilabel: bool | None = None
    class_score: ClassScoresLike | None = None

    def _normalization(self) -> Normalization | None:
        if self.mean is None and self.std is None:
            return None if self.normalize is None else parse_normalization(self.normalize)
        if self.mean is None or self.std is None or self.normalize is not None:
            raise YolotinyError("--mean and --std go together, in place of --normalize. Give both, or that alone.")
        return parse_mean_and_std(self.mean, self.std)

    def stated(self) -> PartialSettings:
        """Parse the choices."""
        return PartialSettings(
            labels=None if self.labels is None else read_labels(self.labels),
            size=None if self.size is None else parse_size(self.size),
            anchors=None if self.anchors is None else parse_anchors(self.anchors),
            masks=None if self.masks is None else parse_masks(self.masks),
            normalize=self._normalization(),
            channels=None if self.channels is None else Channels.parse("channels", self.channels),
            resize=None if self.resize is None else Resize.parse("resize", self.resize),
            interpolation=None
            if self.interpolation is None
            else Interpolation.parse("interpolation", self.interpolation),
            score=None if self.score is None else _threshold("score", self.score),
            nms=None if self.nms is None else _threshold("nms", self.nms),
            formula=None if self.formula is None else choose("--formula", self.formula, FORMULAS),
            padding=self.padding,
            multilabel=self.multilabel,
        )


def _threshold(name: str, value: float | str) -> float:
    try:
        return fraction(name, float(value))
    except ValueError:
        raise YolotinyError(f"{name} cannot be {value!r}. Give a number from 0 to 1.") from None


@dataclass(frozen=True)
class _Published:
    """Published weights, and the settings that they were trained with."""

    name: str
    stated: PartialSettings


def _find_published(binding: Binding) -> _Published | None:
    """Recognise published weights by their values, in whatever format they arrive."""
    digest = hashlib.sha256()
    for array in binding.live.values():
        digest.update(payload(array))
    for known in json.loads(packaged("published.json").read_bytes()):
        if known["values_sha256"] == digest.hexdigest():
            flags = {name: known[name] for name in ("anchors", "masks", "normalize", "channels")}
            return _Published(known["name"], Choices(labels=packaged(known["labels"]), **flags).stated())
    return None


def _warn_against_published(known: _Published, spec: Spec, path: str) -> None:
    published = known.stated
    network = spec.network.with_anchors(published.anchors, published.masks)
    trained = replace(spec, network=network).with_preprocessing(
        normalize=published.normalize, channels=published.channels
    )
    for name, value in trained.spelled().items():
        if value != (used := spec.spelled().get(name, "another")):
            log.warning(
                '%s holds %s, which were trained with %s %s; %s is used as you asked. Add --%s "%s" for full accuracy.',
                *(path, known.name, name, value, used, name, value),
            )
    if spec.labels != published.labels:
        log.warning("%s holds %s; your labels differ from theirs, and are used as you asked.", path, known.name)


class _Chosen:
    """Settings with their origins. A later offer overrules an earlier one."""

    def __init__(self) -> None:
        self.stated = PartialSettings()
        self.origins: dict[str, Origin] = {}
        self.files: dict[str, str] = {}

    def offer(self, stated: PartialSettings, origin: Origin, file: str = "") -> None:
        for name in (field.name for field in fields(PartialSettings)):
            if (value := getattr(stated, name)) is not None:
                self.stated = replace(self.stated, **{name: value})
                self.origins[name] = origin
                self.files[name] = file

    def withdraw(self, name: str) -> None:
        self.stated = replace(self.stated, **{name: None})
        self.origins.pop(name, None)

    def keep_assumed(self, names: Iterable[str], offered: PartialSettings) -> None:
        """What was only assumed when a file of ours was written is still only assumed."""
        self.origins |= {name: Origin.ASSUMED for name in names if getattr(offered, name, None) is not None}

    def offer_recorded(self, recorded: Spec, stated: PartialSettings, file: str) -> None:
        self.offer(stated, Origin.READ, file)
        self.keep_assumed(recorded.assumed, stated)

    def offer_trace(self, trace: Trace, network: Network) -> None:
        stated = trace.stated
        if network.built_in:
            # A built-in keeps the thresholds that it has always been frozen with.
            stated = PartialSettings(size=stated.size, clip_before_nms=stated.clip_before_nms)
        if trace.decodes:
            stated = replace(stated, formula=network.formula)
        if trace.decodes and network.anchors:
            anchors, masks = anchors_and_masks([head.layer.priors for head in trace.heads], network.anchors)
            stated = replace(stated, anchors=anchors, masks=masks)
        self.offer(stated, Origin.READ, trace.path)


def _from_files(binding: Binding, checkpoint: Checkpoint, known: _Published | None) -> _Chosen:
    """Offer every source but the user's flags, the least trusted first."""
    network = binding.network
    architecture = binding.architecture
    chosen = _Chosen()
    chosen.offer(replace(_DEFAULTS, labels=tuple(map(str, range(network.classes)))), Origin.ASSUMED)
    own = replace(
        architecture.stated, anchors=network.anchors or None, masks=network.masks or None, formula=network.formula
    )
    chosen.offer(own, Origin.ASSUMED if architecture.assumed else Origin.READ, network.name)
    chosen.keep_assumed(architecture.still_assumed, own)
    if network.built_in and not architecture.trace:
        # Recognising the network names its formula too.
        chosen.origins["formula"] = Origin.INFERRED
    chosen.offer(PartialSettings(family=architecture.family), Origin.INFERRED)
    if known:
        chosen.offer(known.stated if network.built_in else PartialSettings(labels=known.stated.labels), Origin.INFERRED)
    configs = [source.deploy_config for source in (architecture.frozen, checkpoint) if source and source.deploy_config]
    for config in dict.fromkeys(configs):
        deployed, warnings = read_deploy_config(config)
        chosen.offer(deployed, Origin.READ, config.path)
        for warning in warnings:
            log.warning("%s", warning)
    if binding.trace:
        chosen.offer_trace(binding.trace, network)
    if (recorded := architecture.recorded) and recorded.network.classes == network.classes:
        chosen.offer_recorded(
            recorded, recorded.stated(), RUN_RECORD if "progress" in (checkpoint.recorded or {}) else MANIFEST
        )
    own_record = recorded_settings(checkpoint) if architecture.origin is Origin.GIVEN else None
    if own_record and own_record.network.classes == network.classes:
        # The network that the user named has the last word on its own geometry.
        stated = replace(own_record.stated(), anchors=None, masks=None, size=None, formula=None)
        chosen.offer_recorded(own_record, stated, checkpoint.path)
    return chosen


def _wrong_label_count(count: int, source: str, classes: int, path: str) -> YolotinyError:
    return YolotinyError(
        f"{source} has {count} labels, but {path} holds weights for {classes} classes. "
        "Give the labels it was trained with: --labels a,b,c, or --labels FILE with one on each line."
    )


def _decoded_as_traced(network: Network, trace: Trace) -> Network:
    """Give each head the formula that the graph decodes it by."""
    heads = []
    for ours, theirs in zip(network.heads, trace.heads, strict=True):
        if type(ours.layer) is not type(theirs.layer):
            raise YolotinyError(
                f"{trace.path} has {theirs.layer.title} heads, and {network.name} {ours.layer.title} heads. "
                "Leave out --arch, and the network is read from the graph."
            )
        heads.append(replace(ours.layer, **theirs.layer.formula_numbers))
    return network.with_heads(heads)


def choose_settings(binding: Binding, checkpoint: Checkpoint, choices: Choices, *, labels_matter: bool = True) -> Spec:
    """Return the settings of a bound checkpoint. Unless `labels_matter`, a list that does not fit is passed over."""
    network = binding.network
    known = _find_published(binding)
    chosen = _from_files(binding, checkpoint, known)
    labels_file = str(choices.labels) if isinstance(choices.labels, str | os.PathLike) else ""
    given = choices.stated()
    chosen.offer(given, Origin.GIVEN, labels_file)
    if given.score is not None:
        # One score that is given is for every class, also for those that had their own.
        chosen.withdraw("class_score")
    if choices.class_score:
        chosen.origins["class_score"] = Origin.GIVEN
    if (count := len(chosen.stated.labels or ())) != network.classes:
        if labels_matter:
            raise _wrong_label_count(
                count, chosen.files["labels"] or "The label list", network.classes, checkpoint.path
            )
        chosen.offer(PartialSettings(labels=tuple(map(str, range(network.classes)))), Origin.ASSUMED)
    final = chosen.stated
    assert final.labels and final.size and final.normalize and final.channels and final.resize and final.interpolation
    assert final.score is not None and final.nms is not None
    if binding.trace and (binding.trace.decodes or binding.architecture.trace):
        network = _decoded_as_traced(network, binding.trace)
    if given.formula:
        network = network.with_formula(given.formula)
    # Heads may have anchor lists of their own, which stay unless others were chosen.
    if (final.anchors or (), final.masks or ()) != (network.anchors, network.masks):
        network = network.with_anchors(final.anchors, final.masks)
    read = [name for name, origin in chosen.origins.items() if origin is Origin.READ]
    padding = GREY if final.padding is None else final.padding
    spec = Spec(
        network,
        final.labels,
        Preprocessing(
            *final.size, final.resize, final.normalize, final.channels, network.planes, final.interpolation, padding
        ),
        final.score,
        final.nms,
        final.max_boxes or DEFAULT_MAX_BOXES,
        bool(final.clip_before_nms),
        origins={"arch": binding.architecture.origin, **chosen.origins},
        read_from={name: Path(chosen.files[name]).name for name in read},
        multilabel=final.multilabel is not False,
        family=final.family,
        license=final.license,
        class_scores=final.class_score or (),
    ).with_class_scores(choices.class_score)
    if known:
        _warn_against_published(known, spec, checkpoint.path)
    if kind := binding.architecture.nms_kind:
        log.warning("%s asks for nms_kind=%s; yolotiny suppresses by plain IoU.", network.name, kind)
    for warning in binding.trace.warnings(final.labels) if binding.trace else ():
        log.warning("%s", warning)
    return spec
