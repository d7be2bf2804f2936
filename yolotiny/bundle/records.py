"""Settings and layers as a manifest or a training checkpoint stores them. msgspec reads and writes the dataclasses."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.formats.cfg.writing import beyond_cfg, write_cfg
from yolotiny.network.kinds import LAYER_KINDS, Layer
from yolotiny.network.network import Network
from yolotiny.runtimes.choices import Precision
from yolotiny.spec.box_rules import PLAIN_RULE, BoxRule
from yolotiny.spec.heads.anchors import Anchors, Masks
from yolotiny.spec.heads.head import Head, PlacedHead
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import GREY, Channels, Interpolation, Normalization, Preprocessing, Resize
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.spec import Origin, Spec
from yolotiny.spec.tables import TableLayout

T = TypeVar("T")
Json = dict[str, Any]


def _spelled(value: object) -> object:
    if isinstance(value, Precision):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} cannot be stored")


def to_plain(value: object) -> Any:
    """Return a dataclass as the dicts and lists that reading its JSON would give."""
    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=_spelled)))


def from_plain(record: object, kind: type[T]) -> T:
    """Read a dataclass from plain data. Raises ValueError, with the place, for anything that does not fit."""
    try:
        return msgspec.convert(record, kind, dec_hook=lambda _, text: Precision.parse(text))
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def layer_record(layer: Layer) -> Json:
    """Return a layer's kind and its fields."""
    fields = to_plain(layer)
    fields.pop("place", None)
    return {"kind": layer.kind(), **fields}


def _layer(record: Json, index: int) -> Layer:
    kind = LAYER_KINDS.get(record["kind"])
    if kind is None:
        raise ValueError(f"layer {index} is of the unknown kind {record['kind']!r}; a later yolotiny may read it")
    return replace(from_plain(record, kind), place=f"layer {index}")


def _head_record(head: PlacedHead) -> Json:
    return {"stride": head.stride, **layer_record(head.layer)}


def _head(record: Json) -> PlacedHead:
    return PlacedHead(record["stride"], cast(Head, _layer(record, 0)))


@dataclass(frozen=True)
class _PreprocessingRecord:
    width: int
    height: int
    resize: Resize
    interpolation: Interpolation
    normalize: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: Channels
    padding: int = GREY


@dataclass(frozen=True)
class _Thresholds:
    score: float
    nms: float
    max_boxes: int
    class_scores: tuple[float, ...] = ()


@dataclass(frozen=True)
class _SettingsRecord:
    architecture: str
    labels: tuple[str, ...]
    # These three, and `network`, repeat for other programs what `layers` holds.
    anchors: Anchors
    masks: Masks
    formula: str | None
    preprocessing: _PreprocessingRecord
    thresholds: _Thresholds
    clip_before_nms: bool
    origins: Mapping[str, Origin]
    read_from: Mapping[str, str]
    # A Darknet cfg, where one can say the model.
    network: str | None
    planes: int
    layers: list[Json]
    aliases: Mapping[str, tuple[str, ...]]
    multilabel: bool = True
    family: str | None = None
    license: str | None = None
    # Without layers, one of these says what the outputs are. `predict` stores its settings so, to resume by them.
    heads: list[Json] | None = None
    table: TableLayout | None = None
    source_table: TableLayout | None = None
    box_rule: BoxRule = PLAIN_RULE
    came_as_ultralytics: bool = False


def settings_to_plain(spec: Spec, network: Network | None = None) -> Json:
    """Return a spec, and the network behind it if there is one, as a manifest and a training checkpoint record them."""
    steps = spec.preprocessing
    normalize = steps.normalize
    heads = spec.heads
    record = _SettingsRecord(
        architecture=re.split(r"[/\\]", heads.name)[-1] if heads else "an ONNX graph",
        labels=spec.labels,
        anchors=heads.anchors if heads else (),
        masks=heads.masks if heads else (),
        formula=heads.formula if heads else None,
        preprocessing=_PreprocessingRecord(
            *spec.size,
            steps.resize,
            steps.interpolation,
            normalize.name,
            normalize.mean,
            normalize.std,
            steps.channels,
            steps.padding,
        ),
        thresholds=_Thresholds(spec.score, spec.nms, spec.max_boxes, spec.class_scores),
        clip_before_nms=spec.clip_before_nms,
        origins=spec.origins,
        read_from=spec.read_from,
        network=write_cfg(network, PartialSettings(size=spec.size)) if network and not beyond_cfg(network) else None,
        planes=steps.planes,
        layers=list(map(layer_record, network.layers)) if network else [],
        aliases=network.aliases if network else {},
        multilabel=spec.multilabel,
        family=spec.family,
        license=spec.license,
        heads=[_head_record(head) for head in heads.heads] if heads and not network else None,
        table=spec.layout if isinstance(spec.layout, TableLayout) else None,
        source_table=spec.source_layout,
        box_rule=spec.rule,
        came_as_ultralytics=spec.came_as_ultralytics,
    )
    plain = to_plain(record)
    if not spec.class_scores:
        del plain["thresholds"]["class_scores"]
    return plain


def _spec(record: _SettingsRecord, network: Network | None) -> Spec:
    heads = network.layout if network else HeadLayout(tuple(map(_head, record.heads or ())), record.architecture)
    if len(record.labels) != (record.table or heads.first_head).classes:
        raise ValueError("the labels do not fit the network")
    steps = record.preprocessing
    normalize = Normalization.of(steps.mean, steps.std)
    return Spec(
        record.table or heads,
        record.labels,
        Preprocessing(
            steps.width,
            steps.height,
            steps.resize,
            normalize,
            steps.channels,
            record.planes,
            steps.interpolation,
            steps.padding,
        ),
        record.thresholds.score,
        record.thresholds.nms,
        record.thresholds.max_boxes,
        record.clip_before_nms,
        record.origins,
        record.read_from,
        record.multilabel,
        record.family,
        record.license,
        record.thresholds.class_scores,
        network.size_step if network else 0,
        record.source_table,
        record.box_rule,
        record.came_as_ultralytics,
    )


def settings_from_plain(plain: Mapping[str, Any]) -> tuple[Spec, Network | None]:
    """Read a spec and any network, in today's format. Raises ValueError for anything else."""
    try:
        record = from_plain(plain, _SettingsRecord)
        layers = tuple(_layer(entry, index) for index, entry in enumerate(record.layers))
        network = Network(layers, record.planes, record.architecture, aliases=record.aliases) if layers else None
        return _spec(record, network), network
    except LookupError as error:
        raise ValueError(f"{error} is missing") from error
    except YolotinyError as error:
        raise ValueError(str(error)) from error
