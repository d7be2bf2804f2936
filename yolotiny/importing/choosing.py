"""Choose each setting from all the sources that state it, and remember which one won."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from yolotiny.bundle.names import MANIFEST
from yolotiny.bundle.versions import recorded_settings
from yolotiny.errors import YolotinyError, fraction, log
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.importing.binding import Binding
from yolotiny.importing.deploy_configs import read_deploy_config
from yolotiny.importing.lifting import anchors_and_masks
from yolotiny.importing.tracing import Trace
from yolotiny.model.network import Masks, Network
from yolotiny.model.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Preprocessing, Resize
from yolotiny.model.settings import DEFAULT_MAX_BOXES, Origin, Settings
from yolotiny.model.stated import (
    AnchorsLike,
    MasksLike,
    NumbersLike,
    SizeLike,
    Stated,
    parse_anchors,
    parse_masks,
    parse_mean_and_std,
    parse_normalization,
    parse_size,
)
from yolotiny.support.arrays import payload
from yolotiny.support.files import PathLike, packaged
from yolotiny.support.labels import read_labels

_DEFAULTS = Stated(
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

    def parsed_masks(self) -> Masks | None:
        return None if self.masks is None else parse_masks(self.masks)

    def _normalization(self) -> Normalization | None:
        if self.mean is None and self.std is None:
            return None if self.normalize is None else parse_normalization(self.normalize)
        if self.mean is None or self.std is None or self.normalize is not None:
            raise YolotinyError("--mean and --std go together, in place of --normalize. Give both, or that alone.")
        return parse_mean_and_std(self.mean, self.std)

    def stated(self) -> Stated:
        """Parse the choices."""
        return Stated(
            labels=None if self.labels is None else read_labels(self.labels),
            size=None if self.size is None else parse_size(self.size),
            anchors=None if self.anchors is None else parse_anchors(self.anchors),
            masks=self.parsed_masks(),
            normalize=self._normalization(),
            channels=None if self.channels is None else Channels.parse("channels", self.channels),
            resize=None if self.resize is None else Resize.parse("resize", self.resize),
            interpolation=None
            if self.interpolation is None
            else Interpolation.parse("interpolation", self.interpolation),
            score=None if self.score is None else _threshold("score", self.score),
            nms=None if self.nms is None else _threshold("nms", self.nms),
        )


def _threshold(name: str, value: float | str) -> float:
    try:
        return fraction(name, float(value))
    except ValueError:
        raise YolotinyError(f"{name} cannot be {value!r}. Give a number from 0 to 1.") from None


@dataclass(frozen=True)
class _Card:
    """Published weights, and the settings that they were trained with."""

    name: str
    stated: Stated


def _find_card(binding: Binding) -> _Card | None:
    """Recognise published weights by their values, in whatever format they arrive."""
    digest = hashlib.sha256()
    for array in binding.live.values():
        digest.update(payload(array))
    for card in json.loads(packaged("cards.json").read_bytes()):
        if card["values_sha256"] == digest.hexdigest():
            flags = {name: card[name] for name in ("anchors", "masks", "normalize", "channels")}
            return _Card(card["name"], Choices(labels=packaged(card["labels"]), **flags).stated())
    return None


def _warn_against_card(card: _Card, settings: Settings, path: str) -> None:
    published = card.stated
    network = settings.network.with_anchors(published.anchors, published.masks)
    trained = replace(settings, network=network).with_preprocessing(
        normalize=published.normalize, channels=published.channels
    )
    for name, value in trained.spelled().items():
        if value != (used := settings.spelled().get(name, "another")):
            log.warning(
                '%s holds %s, which were trained with %s %s; %s is used as you asked. Add --%s "%s" for full accuracy.',
                *(path, card.name, name, value, used, name, value),
            )
    if settings.labels != published.labels:
        log.warning("%s holds %s; your labels differ from theirs, and are used as you asked.", path, card.name)


class _Chosen:
    """Settings with their origins. A later offer overrules an earlier one."""

    def __init__(self) -> None:
        self.stated = Stated()
        self.origins: dict[str, Origin] = {}
        self.files: dict[str, str] = {}

    def offer(self, stated: Stated, origin: Origin, file: str = "") -> None:
        for name in (field.name for field in fields(Stated)):
            if (value := getattr(stated, name)) is not None:
                self.stated = replace(self.stated, **{name: value})
                self.origins[name] = origin
                self.files[name] = file

    def offer_recorded(self, recorded: Settings, stated: Stated, file: str) -> None:
        """What an earlier freeze only assumed is still only assumed."""
        self.offer(stated, Origin.READ, file)
        for name, origin in recorded.origins.items():
            if origin is Origin.ASSUMED and getattr(stated, name, None) is not None:
                self.origins[name] = origin

    def offer_trace(self, trace: Trace, network: Network) -> None:
        # A built-in keeps the thresholds that it has always been frozen with.
        stated = Stated(size=trace.stated.size) if network.built_in else trace.stated
        if trace.decodes:
            anchors, masks = anchors_and_masks([head.anchors or () for head in trace.heads], network.anchors)
            stated = replace(stated, anchors=anchors, masks=masks)
        self.offer(stated, Origin.READ, trace.graph.path)


def _from_files(binding: Binding, checkpoint: Checkpoint, card: _Card | None) -> _Chosen:
    """Offer every source but the user's flags, the least trusted first."""
    network = binding.network
    candidate = binding.candidate
    chosen = _Chosen()
    chosen.offer(replace(_DEFAULTS, labels=tuple(map(str, range(network.classes)))), Origin.ASSUMED)
    own = replace(candidate.stated, anchors=network.anchors, masks=network.masks)
    chosen.offer(own, Origin.ASSUMED if candidate.assumed else Origin.READ, network.name)
    if card:
        chosen.offer(card.stated if network.built_in else Stated(labels=card.stated.labels), Origin.INFERRED)
    configs = [source.deploy_config for source in (candidate.frozen, checkpoint) if source and source.deploy_config]
    for config in dict.fromkeys(configs):
        chosen.offer(read_deploy_config(config), Origin.READ, config.path)
    if binding.trace:
        chosen.offer_trace(binding.trace, network)
    if (recorded := candidate.recorded) and recorded.network.classes == network.classes:
        chosen.offer_recorded(recorded, recorded.stated(), MANIFEST)
    own_record = recorded_settings(checkpoint) if candidate.origin is Origin.GIVEN else None
    if own_record and own_record.network.classes == network.classes:
        # The network that the user named has the last word on its own geometry.
        stated = replace(own_record.stated(), anchors=None, masks=None, size=None)
        chosen.offer_recorded(own_record, stated, checkpoint.path)
    return chosen


def _wrong_label_count(count: int, source: str, classes: int, path: str) -> YolotinyError:
    return YolotinyError(
        f"{source} has {count} labels, but {path} holds weights for {classes} classes. "
        "Give the labels it was trained with: --labels a,b,c, or --labels FILE with one on each line."
    )


def choose_settings(
    binding: Binding, checkpoint: Checkpoint, choices: Choices, *, labels_matter: bool = True
) -> Settings:
    """Return the settings of a bound checkpoint. Unless `labels_matter`, a list that does not fit is passed over."""
    network = binding.network
    card = _find_card(binding)
    chosen = _from_files(binding, checkpoint, card)
    labels_file = str(choices.labels) if isinstance(choices.labels, str | os.PathLike) else ""
    chosen.offer(choices.stated(), Origin.GIVEN, labels_file)
    if (count := len(chosen.stated.labels or ())) != network.classes:
        if labels_matter:
            raise _wrong_label_count(
                count, chosen.files["labels"] or "The label list", network.classes, checkpoint.path
            )
        chosen.offer(Stated(labels=tuple(map(str, range(network.classes)))), Origin.ASSUMED)
    final = chosen.stated
    assert final.labels and final.size and final.normalize and final.channels and final.resize and final.interpolation
    assert final.score is not None and final.nms is not None
    scales = [head.scale_xy for head in binding.trace.heads] if binding.trace and binding.trace.decodes else None
    # Heads may have anchor lists of their own, which stay unless others were chosen.
    network = network.with_anchors(None if final.anchors == network.anchors else final.anchors, final.masks, scales)
    read = [name for name, origin in chosen.origins.items() if origin is Origin.READ]
    settings = Settings(
        network,
        final.labels,
        Preprocessing(*final.size, final.resize, final.normalize, final.channels, network.planes, final.interpolation),
        final.score,
        final.nms,
        final.max_boxes or DEFAULT_MAX_BOXES,
        origins={"arch": binding.candidate.origin, **chosen.origins},
        read_from={name: Path(chosen.files[name]).name for name in read},
    )
    if card:
        _warn_against_card(card, settings, checkpoint.path)
    if kind := binding.candidate.nms_kind:
        log.warning("%s asks for nms_kind=%s; yolotiny suppresses by plain IoU.", network.name, kind)
    if binding.trace and any(op.kind == "matrix_nms" for op in binding.trace.graph.ops):
        log.warning("%s uses matrix NMS; yolotiny suppresses by plain IoU.", binding.trace.graph.path)
    return settings
