"""Read a Darknet cfg, with the few keys and sections of our own that say what Darknet's cannot."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from yolotiny.formats.cfg.sections import Section, cfg_refusal, read_sections
from yolotiny.network.activations import (
    LINEAR,
    Activation,
    HardSigmoid,
    HardSwish,
    Leaky,
    Linear,
    Mish,
    Relu,
    Relu6,
    Scaled,
    Sigmoid,
    Swish,
)
from yolotiny.network.kinds import Layer
from yolotiny.network.layers import (
    IMAGE,
    NORM_EPSILON,
    Activate,
    AveragePool,
    Conv,
    Dropout,
    GlobalPool,
    MaxPool,
    Multiply,
    Route,
    Shortcut,
    Slice,
    Tile,
    Upsample,
    keeps_grid,
)
from yolotiny.network.network import MAX_LAYERS, Network
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.partial_settings import PartialSettings, spell_numbers
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Resize
from yolotiny.spec.spec import MAX_SIDE

_ACTIVATIONS: dict[str, Callable[[Section], Activation]] = {
    "linear": lambda _: Linear(),
    "relu": lambda _: Relu(),
    "leaky": lambda section: Leaky(section.number("slope", Leaky().slope)),
    "relu6": lambda _: Relu6(),
    "logistic": lambda _: Sigmoid(),
    "swish": lambda _: Swish(),
    "mish": lambda _: Mish(),
    "hard_swish": lambda _: HardSwish(),
    "hard_sigmoid": lambda section: HardSigmoid(section.number("slope"), section.number("shift")),
    "scaled": lambda section: Scaled(section.number("slope"), section.number("shift")),
}
_LARGEST_WINDOW = 63
# Paddle allows no more.
_LARGEST_EPSILON = 1e-3


@dataclass(frozen=True)
class Cfg:
    """A network, and the settings that its text states."""

    network: Network
    stated: PartialSettings
    # A kind of suppression that it asks for, other than by plain IoU.
    nms_kind: str | None = None
    # The settings that were only assumed when `convert` wrote it.
    assumed: tuple[str, ...] = ()


def _activation(section: Section, default: str | None = None) -> Activation:
    return _ACTIVATIONS[section.option("activation", _ACTIVATIONS, default)](section)


def _padding_before(section: Section, size: int, stride: int, total: int) -> int:
    """Return the cells above and to the left. Darknet puts the smaller half of its padding there."""
    if "pad_before" in section:
        return section.integer("pad_before", low=0)
    if not keeps_grid(size, stride, total):
        raise section.refusal("", "padding that shrinks or grows the grid is not supported (is pad=1 missing?)")
    return total // 2


def _conv(section: Section, sources: tuple[int]) -> Conv:
    size = section.integer("size", 1, high=_LARGEST_WINDOW)
    stride = section.integer("stride", 1)
    each_side = section.integer("padding", 0, low=0)
    if section.switch("pad"):
        each_side = size // 2
    batch_norm = bool(section.integer("batch_normalize", 0, low=0, high=1))
    return Conv(
        sources,
        size,
        stride,
        _padding_before(section, size, stride, 2 * each_side),
        filters=section.integer("filters"),
        groups=section.integer("groups", 1),
        bias=section.switch("bias", not batch_norm),
        batch_norm=batch_norm,
        epsilon=section.number("epsilon", NORM_EPSILON, low=0, high=_LARGEST_EPSILON),
        activation=_activation(section),
    )


def _pool(section: Section, sources: tuple[int], kind: type[MaxPool] | type[AveragePool]) -> MaxPool | AveragePool:
    stride = section.integer("stride", 1, high=_LARGEST_WINDOW)
    size = section.integer("size", stride, high=_LARGEST_WINDOW)
    padding = _padding_before(section, size, stride, section.integer("padding", size - 1, low=0))
    return kind(sources, size, stride, padding, section.switch("zero_padded"))


def _yolo(section: Section, sources: tuple[int]) -> AnchorHead:
    values = section.numbers("anchors", low=1e-3, high=1e5)
    count = section.integer("num", max(len(values) // 2, 1))
    if len(values) < 2 * count:
        raise section.refusal("anchors", f"anchors holds {len(values)} numbers; {count} anchors need {2 * count}")
    # Darknet reads the first `num` pairs and passes over the rest, and trained models rely on that.
    values = values[: 2 * count]
    return AnchorHead(
        sources,
        classes=section.integer("classes"),
        anchors=tuple(zip(values[::2], values[1::2], strict=True)),
        mask=tuple(section.integers("mask", spell_numbers(range(count)), low=0, high=count - 1)),
        scale_x_y=section.number("scale_x_y", 1, low=0.1, high=10),
        squared_sizes=section.switch("new_coords"),
        objectness_only=section.switch("objectness_only"),
    )


def _layer(section: Section, index: int) -> Layer:
    # Darknet's layers read the one before. Our own `input` spares a [route] where they read another.
    previous = (section.sources("input", index)[0] if "input" in section else index - 1,)
    match section.kind:
        case "convolutional":
            return _conv(section, previous)
        case "maxpool":
            return _pool(section, previous, MaxPool)
        case "local_avgpool":
            return _pool(section, previous, AveragePool)
        case "avgpool":
            return GlobalPool(previous)
        case "upsample":
            return Upsample(previous, section.integer("stride", 2))
        case "tile":
            return Tile(previous, section.integer("stride", 2))
        case "route":
            groups = section.integer("groups", 1)
            group = section.integer("group_id", 0, low=0, high=groups - 1)
            return Route(section.sources("layers", index), groups, group)
        case "slice":
            return Slice(previous, section.integer("start", low=0), section.integer("stop"))
        case "shortcut":
            return Shortcut(previous + section.sources("from", index), _activation(section, "linear"))
        case "scale_channels" | "sam":
            section.option("activation", ["linear"], "linear")
            return Multiply((section.sources("from", index)[0], *previous))
        case "activation":
            return Activate(previous, _activation(section, "linear"))
        case "dropout":
            return Dropout(previous, section.number("probability", 0.2, low=0, high=0.99))
        case "yolo":
            return _yolo(section, previous)
    raise section.refusal("", f"[{section.kind[:60]}] layers are not supported")


def _leave_logistic_to_decoding(layers: list[Layer], sections: list[Section]) -> None:
    """Take the logistic off the convolution before each `new_coords` head, so that every raw head holds logits."""
    for index, layer in enumerate(layers):
        if not (isinstance(layer, AnchorHead) and layer.squared_sizes):
            continue
        source = layer.sources[0]
        conv = layers[source]
        readers = sum(source in other.sources for other in layers)
        if not isinstance(conv, Conv) or conv.activation != Sigmoid() or readers > 1:
            cause = "new_coords=1 needs a convolution with activation=logistic before it, which nothing else reads"
            raise sections[index].refusal("new_coords", cause)
        layers[source] = replace(conv, activation=LINEAR)


def _stated(net: Section) -> PartialSettings:
    stated = PartialSettings(size=(net.integer("width", high=MAX_SIDE), net.integer("height", high=MAX_SIDE)))
    if "normalize" in net:
        stated = replace(stated, normalize=NORMALIZATIONS[net.option("normalize", NORMALIZATIONS)])
    if "pixel_mean" in net or "pixel_std" in net:
        mean = net.numbers("pixel_mean", low=-1e6, high=1e6)
        stated = replace(stated, normalize=Normalization.of(mean, net.numbers("pixel_std", low=1e-6, high=1e6)))
    if "channel_order" in net:
        stated = replace(stated, channels=Channels(net.option("channel_order", list(Channels))))
    if "letter_box" in net:
        stated = replace(stated, resize=Resize.LETTERBOX if net.switch("letter_box") else Resize.STRETCH)
    if "resize_mode" in net:
        stated = replace(stated, resize=Resize(net.option("resize_mode", list(Resize))))
    if "interpolation" in net:
        stated = replace(stated, interpolation=Interpolation(net.option("interpolation", list(Interpolation))))
    if "score_thresh" in net:
        stated = replace(stated, score=net.number("score_thresh", low=0, high=1))
    if "nms_thresh" in net:
        stated = replace(stated, nms=net.number("nms_thresh", low=0, high=1))
    return stated


def parse_cfg(text: str, name: str) -> Cfg:
    """Read a cfg's text. Whatever could change the result and is not understood is refused, with its line."""
    sections = read_sections(text, name)
    if not sections or sections[0].kind != "net":
        raise cfg_refusal(name, sections[0].line if sections else 1, "a Darknet cfg starts with [net]")
    net, *rest = sections
    if len(rest) > MAX_LAYERS:
        raise cfg_refusal(name, rest[MAX_LAYERS].line, f"the limit is {MAX_LAYERS} layers")
    layers: list[Layer] = []
    nms_kind = None
    for index, section in enumerate(rest):
        layer = replace(_layer(section, index), place=f"line {section.line}")
        if any(source != IMAGE and isinstance(layers[source], AnchorHead) for source in layer.sources):
            raise section.refusal("", "reading the output of a [yolo] layer is not supported")
        if isinstance(layer, AnchorHead) and section.text("nms_kind", "default") != "default":
            nms_kind = section.text("nms_kind")
        section.refuse_unused()
        layers.append(layer)
    _leave_logistic_to_decoding(layers, rest)
    planes = net.integer("channels", 3)
    if planes not in (1, 3):
        raise net.refusal("channels", f"channels={planes} is not supported; 1 and 3 are")
    assumed = tuple(net.text("assumed", "").replace(",", " ").split())
    return Cfg(Network(tuple(layers), planes, name), _stated(net), nms_kind, assumed)
