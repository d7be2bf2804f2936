"""Every kind of layer: the basic ones, the composites and the heads."""

from typing import get_args

from yolotiny.model.composites import COMPOSITE_KINDS
from yolotiny.model.composites.composite import Composite
from yolotiny.model.heads import HEAD_KINDS
from yolotiny.model.heads.head import Head
from yolotiny.model.layers import BasicLayer

Layer = BasicLayer | Composite | Head
# By the name under which a manifest stores each.
LAYER_KINDS: dict[str, type[Layer]] = {
    kind.kind(): kind for kind in (*get_args(BasicLayer), *COMPOSITE_KINDS, *HEAD_KINDS)
}
