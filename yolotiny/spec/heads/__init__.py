"""The kinds of head. Only this package knows what a head's channels mean."""

from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.spec.heads.head import Head

# Where a graph's outputs leave the kind open, the earlier one is assumed.
HEAD_KINDS: tuple[type[Head], ...] = (AnchorHead, CentreSizeHead, DistanceHead)
# Each name that `--formula` takes, and the kind that it belongs to.
FORMULAS = {name: kind for kind in HEAD_KINDS for name in kind.formulas}
