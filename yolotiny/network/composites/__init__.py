"""Layers that are said in the operations which every writer has, each in one file."""

from yolotiny.network.composites.attention import Attention
from yolotiny.network.composites.channel_shuffle import ChannelShuffle
from yolotiny.network.composites.space_to_depth import SpaceToDepth
from yolotiny.network.operations import Composite

COMPOSITE_KINDS: tuple[type[Composite], ...] = (ChannelShuffle, SpaceToDepth, Attention)
