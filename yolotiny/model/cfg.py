"""Read and write Darknet cfg files."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.model.layers import ACTIVATIONS, Conv, Dropout, Layer, MaxPool, Route, Shortcut, Upsample, Yolo
from yolotiny.model.network import MAX_SIDE, Network
from yolotiny.support.files import PathLike, packaged
from yolotiny.support.text import read_text

BUILT_INS = ("paddle-tiny", "yolov3-tiny")
MAX_LAYERS = 1000

# Our additions to [net], by the setting they state. Darknet passes over keys that it does not know.
_STATED_KEYS = {
    "normalize": "normalize",
    "resize": "resize_mode",
    "channels": "channel_order",
    "score": "score_thresh",
    "nms": "nms_thresh",
}
_ALIASES = {"conv": "convolutional", "max": "maxpool", "network": "net"}
_TRAINING_KEYS = re.compile(
    r"jitter|random|resize|max|max_delta|(ignore|truth|iou)_thresh|iou_thresh_kind|iou_loss|(iou|cls|obj|delta)_normalizer"
    r"|focal_loss|label_smooth_eps|counters_per_class|objectness_smooth|beta_nms|stopbackward|onlyforward|dont_update"
    r"|burnin_update|train_only_bn|learning_rate|smooth|show_details|dropblock(_size(_abs)?)?"
)
_NEUTRAL_VALUES = {"dilation": 1, "scale": 1, "antialiasing": 0, "binary": 0, "xnor": 0, "new_coords": 0}


@dataclass
class _Section:
    file: str
    kind: str
    line: int
    entries: dict[str, tuple[str, int]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def refusal(self, key: str, cause: str) -> YolotinyError:
        return _refusal(self.file, self.entries.get(key, ("", self.line))[1], cause)

    def text(self, key: str, default: str | None = None) -> str:
        self.used.add(key)
        if key in self.entries:
            return self.entries[key][0]
        if default is None:
            raise self.refusal(key, f"[{self.kind}] has no {key}=")
        return default

    def numbers(self, key: str, default: object = None, *, low: float, high: float) -> list[float]:
        text = self.text(key, None if default is None else str(default))
        try:
            values = [float(part) for part in text.rstrip(", ").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(low <= value <= high for value in values):
            raise self.refusal(key, f"{key}={text[:60]} must be comma-separated numbers from {low:g} to {high:g}")
        return values

    def integers(self, key: str, default: object = None, *, low: int, high: int) -> list[int]:
        values = self.numbers(key, default, low=low, high=high)
        if not all(value.is_integer() for value in values):
            raise self.refusal(key, f"{key} must be whole numbers")
        return [int(value) for value in values]

    def number(self, key: str, default: float | None = None, *, low: float, high: float) -> float:
        value, *others = self.numbers(key, default, low=low, high=high)
        if others:
            raise self.refusal(key, f"{key}={self.text(key)[:60]} must be one number, with a point for decimals")
        return value

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 65536) -> int:
        self.number(key, default, low=low, high=high)
        return self.integers(key, default, low=low, high=high)[0]

    def option(self, key: str, options: Collection[str], default: str | None = None) -> str:
        if (value := self.text(key, default)) not in options:
            raise self.refusal(key, f"{key}={value[:60]} is not supported; {', '.join(options)} are")
        return value

    def sources(self, key: str, index: int) -> tuple[int, ...]:
        given = self.integers(key, low=-MAX_LAYERS, high=MAX_LAYERS)
        found = tuple(source + index if source < 0 else source for source in given)
        if not all(0 <= source < index for source in found):
            raise self.refusal(key, f"{key}={self.text(key)} names a layer that does not come before layer {index}")
        return found

    def refuse_unused(self) -> None:
        for key, (value, _) in self.entries.items():
            if key not in self.used and not _TRAINING_KEYS.fullmatch(key) and value != str(_NEUTRAL_VALUES.get(key)):
                raise self.refusal(key, f"{key[:60]}={value[:60]} is not supported in [{self.kind}]")


def _refusal(file: str, line: int, cause: str) -> YolotinyError:
    return YolotinyError(f"{file}, line {line}: {cause}. Correct the cfg, or use another network.")


def _sections(text: str, file: str) -> list[_Section]:
    sections: list[_Section] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = re.split("[#;]", raw)[0].strip().lower()
        key, equals, value = (part.strip() for part in line.partition("="))
        if not line:
            continue
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip()
            sections.append(_Section(file, _ALIASES.get(kind, kind), number))
        elif not equals or not sections:
            raise _refusal(file, number, f"{raw.strip()[:60]!r} is neither a [section] nor a key=value inside one")
        elif re.match(r"[^#;]*\d;\s*-?\d", raw):
            raise _refusal(file, number, "a semicolon starts a comment here; separate numbers with commas")
        else:
            earlier, earlier_line = sections[-1].entries.setdefault(key, (value, number))
            # Training keys repeat in real files, where one of two blocks was meant to be commented out.
            matters = sections[-1].kind != "net" or key in ("width", "height", "channels", *_STATED_KEYS.values())
            if earlier != value and matters and not _TRAINING_KEYS.fullmatch(key):
                raise _refusal(file, number, f"{key[:60]} was already set to another value on line {earlier_line}")
    return sections


def _yolo(section: _Section, previous: tuple[int]) -> Yolo:
    values = section.numbers("anchors", low=1e-3, high=1e5)
    count = section.integer("num", max(len(values) // 2, 1))
    if len(values) != 2 * count:
        raise section.refusal("anchors", f"anchors holds {len(values)} numbers; {count} anchors need {2 * count}")
    mask = section.integers("mask", ",".join(map(str, range(count))), low=0, high=count - 1)
    anchors = tuple(zip(values[::2], values[1::2], strict=True))
    scale = section.number("scale_x_y", 1, low=0.1, high=10)
    return Yolo(previous, section.integer("classes"), anchors, tuple(mask), scale)


def _layer(section: _Section, index: int) -> Layer:
    previous = (index - 1,)
    match section.kind:
        case "convolutional":
            size = section.integer("size", 1, high=63)
            padding = section.integer("padding", 0, low=0)
            return Conv(
                previous,
                filters=section.integer("filters"),
                size=size,
                stride=section.integer("stride", 1),
                padding=size // 2 if section.integer("pad", 0, low=0) else padding,
                groups=section.integer("groups", 1),
                batch_norm=bool(section.integer("batch_normalize", 0, low=0, high=1)),
                activation=section.option("activation", ACTIVATIONS),
            )
        case "maxpool":
            stride = section.integer("stride", 1, high=63)
            size = section.integer("size", stride, high=63)
            return MaxPool(previous, size, stride, section.integer("padding", size - 1, low=0))
        case "upsample":
            return Upsample(previous, section.integer("stride", 2))
        case "route":
            groups = section.integer("groups", 1)
            return Route(
                section.sources("layers", index), groups, section.integer("group_id", 0, low=0, high=groups - 1)
            )
        case "shortcut":
            return Shortcut(
                previous + section.sources("from", index), section.option("activation", ACTIVATIONS, "linear")
            )
        case "dropout":
            return Dropout(previous, section.number("probability", 0.2, low=0, high=0.99))
        case "yolo":
            return _yolo(section, previous)
    raise section.refusal("", f"[{section.kind[:60]}] layers are not supported")


def parse_cfg(text: str, name: str) -> Network:
    sections = _sections(text, name)
    if not sections or sections[0].kind != "net":
        raise _refusal(name, sections[0].line if sections else 1, "a Darknet cfg starts with [net]")
    net, *rest = sections
    if len(rest) > MAX_LAYERS:
        raise _refusal(name, rest[MAX_LAYERS].line, f"the limit is {MAX_LAYERS} layers")
    stated = {setting: net.text(key) for setting, key in _STATED_KEYS.items() if key in net.entries}
    if "letter_box" in net.entries:
        stated.setdefault("resize", "letterbox" if net.integer("letter_box", low=0) else "stretch")
    layers: list[Layer] = []
    for index, section in enumerate(rest):
        layer = replace(_layer(section, index), line=section.line)
        if any(source >= 0 and isinstance(layers[source], Yolo) for source in layer.sources):
            raise section.refusal("", "reading the output of a [yolo] layer is not supported")
        if isinstance(layer, Yolo) and (kind := section.text("nms_kind", "default")) != "default":
            stated["nms_kind"] = kind
        section.refuse_unused()
        layers.append(layer)
    size = net.integer("width", high=MAX_SIDE), net.integer("height", high=MAX_SIDE)
    if (planes := net.integer("channels", 3)) not in (1, 3):
        raise net.refusal("channels", f"channels={planes} is not supported; 1 and 3 are")
    return Network(tuple(layers), planes, size, name, stated=stated)


@cache
def built_in(name: str) -> Network:
    return replace(parse_cfg(read_text(packaged(f"{name}.cfg")), name), built_in=True)


def load_network(arch: PathLike) -> Network:
    if str(arch).lower() in BUILT_INS:
        return built_in(str(arch).lower())
    if not Path(arch).exists():
        raise YolotinyError(f"{arch} is neither a cfg file nor a built-in. Give a cfg, or {' or '.join(BUILT_INS)}.")
    return parse_cfg(read_text(arch), str(arch))


def spell_numbers(values: Collection[float]) -> str:
    return ",".join(f"{value:.9g}" for value in values)


def _entries(layer: Layer, index: int) -> tuple[str, dict[str, object]]:
    relative = [source - index for source in layer.sources]
    match layer:
        case Conv():
            shape = {"filters": layer.filters, "size": layer.size, "stride": layer.stride, "groups": layer.groups}
            padding = {"pad": 1} if layer.padding == layer.size // 2 else {"padding": layer.padding}
            norm = {"batch_normalize": int(layer.batch_norm)}
            return "convolutional", {**norm, **shape, **padding, "activation": layer.activation}
        case MaxPool():
            return "maxpool", {"size": layer.size, "stride": layer.stride, "padding": layer.padding}
        case Upsample():
            return "upsample", {"stride": layer.factor}
        case Route():
            groups = {"groups": layer.groups, "group_id": layer.group} if layer.groups > 1 else {}
            return "route", {"layers": spell_numbers(relative), **groups}
        case Shortcut():
            return "shortcut", {"from": spell_numbers(relative[1:]), "activation": layer.activation}
        case Dropout():
            return "dropout", {"probability": layer.probability}
    assert isinstance(layer, Yolo)
    anchors = {
        "anchors": spell_numbers([side for anchor in layer.anchors for side in anchor]),
        "num": len(layer.anchors),
    }
    return "yolo", {"classes": layer.classes, **anchors, "mask": spell_numbers(layer.mask), "scale_x_y": layer.scale_xy}


def write_cfg(network: Network) -> str:
    net: dict[str, object] = {"width": network.size[0], "height": network.size[1], "channels": network.planes}
    net |= {key: network.stated[setting] for setting, key in _STATED_KEYS.items() if setting in network.stated}
    sections = [("net", net), *(_entries(layer, index) for index, layer in enumerate(network.layers))]
    return "\n".join(f"[{kind}]\n" + "".join(f"{k}={v}\n" for k, v in entries.items()) for kind, entries in sections)
