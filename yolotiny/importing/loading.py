"""From a path and the user's choices to weights and settings, each setting with its origin."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from yolotiny.errors import YolotinyError, choose, log
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.formats.tensor_files import payload
from yolotiny.importing.binding import Weights, bind_any
from yolotiny.importing.scanning import DEMO, scan
from yolotiny.model.cfg import BUILT_INS, built_in, load_network, parse_cfg
from yolotiny.model.network import Network
from yolotiny.model.preprocessing import CHANNEL_ORDERS, NORMALIZATIONS, RESIZE_MODES, Preprocessing
from yolotiny.model.settings import AnchorsLike, MasksLike, Settings, SizeLike, parse_anchors, parse_masks, parse_size
from yolotiny.support.files import PathLike, packaged
from yolotiny.support.text import decode, read_labels

# The newest layout of a manifest, and of a training checkpoint's record, that this release reads.
FORMAT_VERSION = 1

_DEFAULTS = {"normalize": "unit", "channels": "rgb", "resize": "letterbox", "score": 0.25, "nms": 0.45}


@dataclass(frozen=True)
class Choices:
    """What the user gave. None leaves a setting to the files, the weights or the defaults."""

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


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    weights: Weights
    settings: Settings


def check_format_version(record: dict[str, Any], path: PathLike) -> None:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise YolotinyError(
            f"{path} has format version {version}, which is newer than this yolotiny reads (up to {FORMAT_VERSION}). "
            "Upgrade yolotiny."
        )


def recorded_settings(checkpoint: Checkpoint) -> Settings | None:
    if checkpoint.recorded is None:
        return None
    check_format_version(checkpoint.recorded, checkpoint.path)
    try:
        return Settings.from_json(checkpoint.recorded)
    except ValueError as error:
        raise YolotinyError(f"{checkpoint.path} has damaged settings ({error}). Copy it again.") from error


def candidates(checkpoint: Checkpoint, arch: PathLike | None) -> tuple[list[Network], str]:
    """The networks to try, and where that choice comes from."""
    if arch is not None:
        return [load_network(arch)], "given"
    if recorded := recorded_settings(checkpoint):
        return [recorded.network], "read"
    if checkpoint.cfg is not None:
        name, data = checkpoint.cfg
        return [parse_cfg(decode(data, name), name)], "read"
    # Where a cut file fits both equally, the likelier one words the refusal.
    return [built_in(name) for name in (BUILT_INS[::-1] if checkpoint.darknet else BUILT_INS)], "inferred"


def find_card(weights: Weights) -> dict[str, Any] | None:
    """Recognise published weights by their values, in whatever format they arrive."""
    digest = hashlib.sha256()
    for array in weights.live.values():
        digest.update(payload(array))
    cards = json.loads(packaged("cards.json").read_text(encoding="utf-8"))
    return next((card for card in cards if card["values_sha256"] == digest.hexdigest()), None)


def _parsed(name: str, value: Any) -> Any:
    if name in ("score", "nms"):
        try:
            return float(value)
        except ValueError:
            raise YolotinyError(f"{name} cannot be {value!r}. Give a number from 0 to 1.") from None
    options = {"normalize": NORMALIZATIONS, "channels": CHANNEL_ORDERS, "resize": RESIZE_MODES}.get(name)
    parsers: dict[str, Any] = {
        "labels": read_labels,
        "size": parse_size,
        "anchors": parse_anchors,
        "masks": parse_masks,
    }
    return choose(name, value, options) if options else parsers[name](value)


class _Chosen:
    """Settings with their origins. A later offer overrules an earlier one."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def offer(self, origin: str, **values: Any) -> None:
        for name, value in values.items():
            if value is not None:
                self.values[name] = _parsed(name, value)
                self.origins[name] = origin


def _read_graph(chosen: _Chosen, weights: Weights) -> Network:
    chosen.offer("read", size=weights.graph.size)
    if not (decoders := weights.graph.decoders):
        return weights.network
    pool = list(weights.network.heads[0].yolo.anchors)
    used = {anchor for anchors, _ in decoders for anchor in anchors}
    if not used <= set(pool):
        pool = list(dict.fromkeys(anchor for anchors, _ in reversed(decoders) for anchor in anchors))
    chosen.offer("read", anchors=pool, masks=[[pool.index(anchor) for anchor in anchors] for anchors, _ in decoders])
    return weights.network.with_anchors(scales=[scale for _, scale in decoders])


def _warn_against_card(card: dict[str, Any], settings: Settings, path: str) -> None:
    spelled = settings.spelled()
    for name in ("masks", "anchors", "normalize", "channels"):
        if spelled[name] != card[name]:
            log.warning(
                '%s holds %s, which were trained with %s %s; %s is used as you asked. Add --%s "%s" for full accuracy.',
                *(path, card["name"], name, card[name], spelled[name], name, card[name]),
            )
    if settings.labels != read_labels(packaged(card["labels"])):
        log.warning("%s holds %s; your labels differ from theirs, and are used as you asked.", path, card["name"])


def choose_settings(weights: Weights, checkpoint: Checkpoint, choices: Choices, arch_origin: str) -> Settings:
    network = weights.network
    chosen = _Chosen()
    first = network.heads[0].yolo
    chosen.offer("assumed", labels=[str(number) for number in range(network.classes)], **_DEFAULTS)
    stated = {name: value for name, value in network.stated.items() if name in _DEFAULTS}
    chosen.offer("assumed" if network.built_in else "read", size=network.size, anchors=first.anchors, **stated)
    chosen.offer(chosen.origins["anchors"], masks=[head.yolo.mask for head in network.heads])
    own_anchors = chosen.values["anchors"]
    if card := find_card(weights):
        known = ("masks", "anchors", "normalize", "channels") if network.built_in else ()
        chosen.offer("inferred", labels=packaged(card["labels"]), **{name: card[name] for name in known})
    network = _read_graph(chosen, weights)
    if (recorded := recorded_settings(checkpoint)) and recorded.network.classes == network.classes:
        spelled = {"labels": recorded.labels, **recorded.spelled()}
        for name in spelled if choices.arch is None else spelled.keys() - {"anchors", "masks", "size"}:
            chosen.offer("assumed" if recorded.origins.get(name) == "assumed" else "read", **{name: spelled[name]})
    chosen.offer("given", **{f.name: getattr(choices, f.name) for f in fields(choices) if f.name != "arch"})
    value = chosen.values
    if len(value["labels"]) != network.classes:
        source = choices.labels if isinstance(choices.labels, str | Path) else "The label list"
        raise YolotinyError(
            f"{source} has {len(value['labels'])} labels, but {checkpoint.path} holds weights for {network.classes} "
            "classes. Give the labels it was trained with, one on each line."
        )
    # Heads may have anchor lists of their own, which stay unless others were chosen.
    network = network.with_anchors(None if value["anchors"] == own_anchors else value["anchors"], value["masks"])
    steps = Preprocessing(*value["size"], value["resize"], value["normalize"], value["channels"], network.planes)  # type: ignore[call-arg]
    origins = {"arch": arch_origin, **chosen.origins}
    settings = Settings(network, value["labels"], steps, value["score"], value["nms"], origins=origins)
    if card:
        _warn_against_card(card, settings, checkpoint.path)
    if kind := network.stated.get("nms_kind"):
        log.warning("%s asks for nms_kind=%s; yolotiny suppresses by plain IoU.", network.name, kind)
    return settings


def load_model(source: PathLike, choices: Choices) -> Model:
    checkpoint = scan(source)
    checkpoint.require_sound()
    templates, arch_origin = candidates(checkpoint, choices.arch)
    weights = bind_any(templates, checkpoint)
    demo_labels = source == DEMO and choices.labels is None
    choices = replace(choices, labels=packaged("demo/labels.txt")) if demo_labels else choices
    settings = choose_settings(weights, checkpoint, choices, arch_origin)
    if demo_labels:
        settings = replace(settings, origins={**settings.origins, "labels": "read"})
    if any(tensor.dtype == "float64" for tensor in weights.tensors.values()):
        log.warning("%s holds float64 weights; they are rounded to float32.", checkpoint.path)
    return Model(checkpoint, weights, settings)
