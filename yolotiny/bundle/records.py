"""Settings and layers as a manifest or a training checkpoint stores them. msgspec reads and writes the dataclasses."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from yolotiny.bundle.variants import Precision
from yolotiny.errors import YolotinyError
from yolotiny.formats.cfg.writing import beyond_cfg, write_cfg
from yolotiny.network.kinds import LAYER_KINDS, Layer
from yolotiny.network.network import Network
from yolotiny.spec.heads.anchors import Anchors, Masks
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import GREY, Channels, Interpolation, Normalization, Preprocessing, Resize
from yolotiny.spec.spec import Origin, Spec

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
    del fields["place"]
    return {"kind": layer.kind(), **fields}


def _layer(record: Json, index: int) -> Layer:
    kind = LAYER_KINDS.get(record["kind"])
    if kind is None:
        raise ValueError(f"layer {index} is of the unknown kind {record['kind']!r}; a later yolotiny may read it")
    return replace(from_plain(record, kind), place=f"layer {index}")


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
    formula: str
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


def settings_to_plain(spec: Spec) -> Json:
    """Return settings as a manifest and a training checkpoint record them."""
    network = spec.network
    steps = spec.preprocessing
    normalize = steps.normalize
    record = _SettingsRecord(
        architecture=re.split(r"[/\\]", network.name)[-1],
        labels=spec.labels,
        anchors=network.anchors,
        masks=network.masks,
        formula=network.formula,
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
        network=None if beyond_cfg(network) else write_cfg(network, PartialSettings(size=spec.size)),
        planes=network.planes,
        layers=[layer_record(layer) for layer in network.layers],
        aliases=network.aliases,
        multilabel=spec.multilabel,
        family=spec.family,
        license=spec.license,
    )
    plain = to_plain(record)
    if not spec.class_scores:
        del plain["thresholds"]["class_scores"]
    return plain


def _spec(record: _SettingsRecord) -> Spec:
    layers = tuple(_layer(entry, index) for index, entry in enumerate(record.layers))
    network = Network(layers, record.planes, record.architecture, aliases=record.aliases)
    if len(record.labels) != network.classes:
        raise ValueError("the labels do not fit the network")
    steps = record.preprocessing
    normalize = Normalization.of(steps.mean, steps.std)
    return Spec(
        network,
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
    )


def settings_from_plain(record: Mapping[str, Any]) -> Spec:
    """Read settings in today's layout. Raises ValueError for anything else."""
    try:
        return _spec(from_plain(record, _SettingsRecord))
    except LookupError as error:
        raise ValueError(f"{error} is missing") from error
    except YolotinyError as error:
        raise ValueError(str(error)) from error
