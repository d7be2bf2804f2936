"""The kinds of head. Only this package knows what a head's channels mean."""

from yolotiny.model.heads.anchors import AnchorHead
from yolotiny.model.heads.centre_size import CentreSizeHead
from yolotiny.model.heads.distances import DistanceHead
from yolotiny.model.heads.head import Head

# Where a graph's outputs leave the kind open, the earlier one is assumed.
HEAD_KINDS: tuple[type[Head], ...] = (AnchorHead, CentreSizeHead, DistanceHead)
# Each name that `--formula` takes, and the kind that it belongs to.
FORMULAS = {name: kind for kind in HEAD_KINDS for name in kind.formulas}
