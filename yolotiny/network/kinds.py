"""Every kind of layer: the basic ones, the composites and the heads."""

from typing import get_args

from yolotiny.network.composites import COMPOSITE_KINDS
from yolotiny.network.layers import BasicLayer
from yolotiny.network.operations import Composite
from yolotiny.spec.heads import HEAD_KINDS
from yolotiny.spec.heads.head import Head

Layer = BasicLayer | Composite | Head
# By the name under which a manifest stores each.
LAYER_KINDS: dict[str, type[Layer]] = {
    kind.kind(): kind for kind in (*get_args(BasicLayer), *COMPOSITE_KINDS, *HEAD_KINDS)
}
