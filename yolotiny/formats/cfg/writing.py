"""Write a network down as a cfg, in Darknet's own keys wherever they can say it."""

from collections.abc import Sequence
from dataclasses import replace

from typing_extensions import assert_never

from yolotiny.network.activations import (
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
    NORM_EPSILON,
    Activate,
    AveragePool,
    Bilinear,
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
from yolotiny.network.network import Network
from yolotiny.network.operations import Composite
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.head import Head
from yolotiny.spec.layer import WHOLE
from yolotiny.spec.partial_settings import PartialSettings, spell_anchors, spell_numbers
from yolotiny.spec.preprocessing import NORMALIZATIONS

_Entries = dict[str, object]
# What Darknet itself would pass over or fail on.
_OUR_KEYS = frozenset({"objectness_only", "input", "pad_before", "bias", "epsilon", "slope", "shift", "zero_padded"})
_OUR_WORDS = frozenset({"tile", "slice", "hard_swish", "hard_sigmoid", "scaled"})


def activation_entries(activation: Activation) -> _Entries:
    """Return the keys that spell an activation."""
    match activation:
        case Linear():
            return {"activation": "linear"}
        case Relu():
            return {"activation": "relu"}
        case Leaky(slope):
            return {"activation": "leaky"} if activation == Leaky() else {"activation": "leaky", "slope": slope}
        case Relu6():
            return {"activation": "relu6"}
        case HardSigmoid(slope, offset):
            return {"activation": "hard_sigmoid", "slope": slope, "shift": offset}
        case HardSwish():
            return {"activation": "hard_swish"}
        case Sigmoid():
            return {"activation": "logistic"}
        case Swish():
            return {"activation": "swish"}
        case Mish():
            return {"activation": "mish"}
        case Scaled(gain, shift):
            return {"activation": "scaled", "slope": gain, "shift": shift}
        case _:
            assert_never(activation)


def _conv_entries(conv: Conv) -> _Entries:
    entries: _Entries = {
        "batch_normalize": int(conv.batch_norm),
        "filters": conv.filters,
        "size": conv.size,
        "stride": conv.stride,
        "groups": conv.groups,
    }
    if not keeps_grid(conv.size, conv.stride, 2 * conv.padding):
        entries["pad_before"] = conv.padding
    elif conv.padding == conv.size // 2:
        entries["pad"] = 1
    else:
        entries["padding"] = conv.padding
    if conv.bias == conv.batch_norm:
        entries["bias"] = int(conv.bias)
    if conv.epsilon != NORM_EPSILON:
        entries["epsilon"] = conv.epsilon
    return entries | activation_entries(conv.activation)


def _pool_entries(pool: MaxPool | AveragePool) -> _Entries:
    entries: _Entries = {"size": pool.size, "stride": pool.stride}
    totals = [2 * pool.padding + 1, 2 * pool.padding]
    if fitting := [total for total in totals if keeps_grid(pool.size, pool.stride, total)]:
        entries["padding"] = fitting[0]
    else:
        entries["pad_before"] = pool.padding
    if pool.zero_padded:
        entries["zero_padded"] = 1
    return entries


def _yolo_entries(yolo: AnchorHead) -> _Entries:
    entries: _Entries = {
        "classes": yolo.classes,
        "anchors": spell_anchors(yolo.anchors),
        "num": len(yolo.anchors),
        "mask": spell_numbers(yolo.mask),
        "scale_x_y": yolo.scale_x_y,
    }
    if yolo.squared_sizes:
        entries["new_coords"] = 1
    if yolo.objectness_only:
        entries["objectness_only"] = 1
    return entries


def layer_entries(layer: Layer) -> tuple[str, _Entries] | None:
    """Return a layer's section and its keys, apart from those that name its sources. None if a cfg cannot say it."""
    match layer:
        case Conv():
            return "convolutional", _conv_entries(layer)
        case MaxPool():
            return "maxpool", _pool_entries(layer)
        case AveragePool():
            return "local_avgpool", _pool_entries(layer)
        case GlobalPool():
            return "avgpool", {}
        case Upsample():
            return "upsample", {"stride": layer.factor}
        case Tile():
            return "tile", {"stride": layer.factor}
        case Route():
            return "route", {"groups": layer.groups, "group_id": layer.group} if layer.groups > 1 else {}
        case Slice():
            return "slice", {"start": layer.start, "stop": layer.stop}
        case Shortcut():
            return "shortcut", activation_entries(layer.activation)
        case Multiply():
            return "scale_channels", {}
        case Activate():
            return "activation", activation_entries(layer.activation)
        case Dropout():
            return "dropout", {"probability": layer.probability}
        case AnchorHead():
            return ("yolo", _yolo_entries(layer)) if len(layer.sources) == 1 else None
        case Bilinear() | Composite() | Head():
            return None
        case _:
            assert_never(layer)


def _source_entries(layer: Layer, index: int) -> _Entries:
    steps = [source - index for source in layer.sources]
    if isinstance(layer, Route):
        return {"layers": spell_numbers(steps)}
    # Darknet's [scale_channels] follows the gate, and names what it scales.
    main, *others = steps[::-1] if isinstance(layer, Multiply) else steps
    entries: _Entries = {}
    if main != -1:
        entries["input"] = main
    if others:
        entries["from"] = spell_numbers(others)
    return entries


def beyond_cfg(network: Network) -> list[str]:
    """Name each kind of layer in a network that a cfg cannot say."""
    unsaid = [layer for layer in network.layers if layer_entries(layer) is None]
    names = (f"{layer.title} heads" if isinstance(layer, Head) else layer.kind().replace("_", " ") for layer in unsaid)
    return list(dict.fromkeys(names))


def _sections(network: Network) -> list[tuple[str, _Entries]]:
    logistic = {layer.sources[0] for layer in network.layers if isinstance(layer, AnchorHead) and layer.squared_sizes}
    sections = []
    for index, layer in enumerate(network.layers):
        if index in logistic and isinstance(layer, Conv):
            layer = replace(layer, activation=Sigmoid())
        section = layer_entries(layer)
        assert section, "callers ask `beyond_cfg` first"
        kind, entries = section
        if isinstance(layer, Multiply) and network.strides[layer.sources[1]] != WHOLE:
            kind = "sam"
        sections.append((kind, _source_entries(layer, index) | entries))
    return sections


def _net_entries(network: Network, stated: PartialSettings) -> _Entries:
    width, height = stated.size or (None, None)
    entries: _Entries = {"width": width, "height": height, "channels": network.planes}
    if stated.normalize and stated.normalize.name in NORMALIZATIONS:
        entries["normalize"] = stated.normalize.name
    elif stated.normalize:
        entries["pixel_mean"] = spell_numbers(stated.normalize.mean)
        entries["pixel_std"] = spell_numbers(stated.normalize.std)
    entries |= {
        "resize_mode": stated.resize,
        "interpolation": stated.interpolation,
        "channel_order": stated.channels,
        "score_thresh": stated.score,
        "nms_thresh": stated.nms,
    }
    return {key: value for key, value in entries.items() if value is not None}


def write_cfg(network: Network, stated: PartialSettings, assumed: Sequence[str] = ()) -> str:
    """Return the cfg of a network, with the size and whatever else of `stated` a cfg can hold.

    `assumed` names the settings that nobody has confirmed.
    """
    net = _net_entries(network, stated)
    if assumed:
        net["assumed"] = ",".join(assumed)
    texts = []
    for kind, entries in [("net", net), *_sections(network)]:
        texts.append(f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in entries.items()))
    return "\n".join(texts)


def beyond_darknet(network: Network) -> list[str]:
    """List the keys and words in a network's cfg that Darknet itself does not know."""
    found: set[str] = set()
    for kind, entries in _sections(network):
        found |= _OUR_KEYS & entries.keys()
        found |= _OUR_WORDS & {kind, str(entries.get("activation"))}
    return sorted(found)
