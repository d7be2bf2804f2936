"""The networks that are built in."""

import json
from dataclasses import replace
from functools import cache

from yolotiny.files.disk import packaged
from yolotiny.formats.cfg.parsing import Cfg, parse_cfg
from yolotiny.network.network import Network

# Recognised by the shapes of a checkpoint's tensors, whatever their names.
TINY_PRESETS = ("paddle-tiny", "yolov3-tiny")
# PaddleDetection's, recognised by the names that it gives the tensors.
NAMED_PRESETS = ("ppyolo-tiny", "yolov3-mobilenet-v1", "yolov3-mobilenet-v3")
PRESETS = TINY_PRESETS + NAMED_PRESETS


@cache
def preset(name: str) -> Cfg:
    """Return a built-in network with its default settings."""
    cfg = parse_cfg(packaged(f"{name}.cfg").read_text(encoding="utf-8"), name)
    aliases = {}
    if name in NAMED_PRESETS:
        names = json.loads(packaged(f"{name}.names.json").read_bytes())
        aliases = {ours: (theirs,) for ours, theirs in names.items()}
    return replace(cfg, network=replace(cfg.network, built_in=True, aliases=aliases))


def built_in(name: str) -> Network:
    """Return a built-in network."""
    return preset(name).network
