"""Layers that are said in the operations which every writer has, each in one file."""

from yolotiny.model.composites.attention import Attention
from yolotiny.model.composites.channel_shuffle import ChannelShuffle
from yolotiny.model.composites.composite import Composite
from yolotiny.model.composites.space_to_depth import SpaceToDepth

COMPOSITE_KINDS: tuple[type[Composite], ...] = (ChannelShuffle, SpaceToDepth, Attention)
