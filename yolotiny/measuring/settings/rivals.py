"""The other values that a model may have been trained with, for each setting that its weights do not store."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import permutations, product

from yolotiny.spec.partial_settings import parse_anchors
from yolotiny.spec.preprocessing import GREY, NORMALIZATIONS, Channels, Resize
from yolotiny.spec.spec import MAX_SIDE, Spec

COMMON_ANCHORS = tuple(
    map(
        parse_anchors,
        (
            # YOLOv3-tiny; most Paddle 1.x tutorials; Yolo-Fastest.
            "10,14,23,27,37,58,81,82,135,169,344,319",
            "6,8,13,15,22,34,48,50,81,100,205,191",
            "12,18,37,49,52,132,115,73,119,199,242,238",
            # YOLOv3; YOLOv4; PP-YOLO tiny; YOLOv3-tiny with three heads.
            "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326",
            "12,16,19,36,40,28,36,75,76,55,72,146,142,110,192,243,459,401",
            "10,15,24,36,72,42,35,87,102,96,60,170,220,125,128,222,264,266",
            "4,7,7,15,13,25,25,42,41,67,75,94,91,162,158,205,250,332",
        ),
    )
)
_COMMON_PADDINGS = (0, 114, GREY)
_ONLY_OTHER_SCORES = ("yolov7", "yolox-paddle")
_USUAL_SIDES = (96, 128, 160, 192, 224, 256, 320, 416, 512, 640, 768, 1024, 1280)
# Sizes within this factor are tried together, since one step may gain too little to show.
_NEAR = 1.7
# Where the size may be far off, these show in which direction to look.
_SPREAD_SIDES = (160, 256, 416, 640)


def other_colours(spec: Spec, names: Collection[str]) -> Iterator[Spec]:
    """Yield every pair of a normalisation and a channel order, since each may help only with the other."""
    steps = spec.preprocessing
    scales = NORMALIZATIONS.values() if "normalize" in names else ()
    orders = Channels if "channels" in names and steps.planes == 3 else [steps.channels]
    for normalize, channels in product([steps.normalize, *scales], orders):
        yield spec.with_preprocessing(normalize=normalize, channels=channels)


def other_resizing(spec: Spec, names: Collection[str]) -> Iterator[Spec]:
    """Yield each way to resize, and each grey around the image."""
    if "resize" in names:
        yield from (spec.with_preprocessing(resize=mode) for mode in Resize)
    # Two greys that are nearly the same could never be told apart.
    greys = (grey for grey in _COMMON_PADDINGS if abs(grey - spec.preprocessing.padding) > GREY / 2)
    if "padding" in names and spec.preprocessing.keeps_aspect and (grey := next(greys, None)) is not None:
        yield spec.with_preprocessing(padding=grey)


def other_sizes(spec: Spec, *, far: bool = False) -> Iterator[Spec]:
    """Yield the usual sizes nearby, or some `far` apart, in the shape of the spec's own."""
    step = spec.size_step
    longer = max(spec.size)
    near = [side for side in _USUAL_SIDES if 1 / _NEAR <= side / longer <= _NEAR and side != longer]
    for side in (_SPREAD_SIDES if far else near) if step else ():
        width, height = (max(round(own * side / longer / step), 1) * step for own in spec.size)
        if max(width, height) <= MAX_SIDE:
            yield spec.at_size((width, height))


def other_masks(spec: Spec) -> Iterator[Spec]:
    """Yield the heads' masks in each other order, and each mask moved along the anchors."""
    if (heads := spec.heads) is None:
        return
    masks = heads.masks
    choices = list(permutations(masks)) if 0 < len(masks) <= 3 and len(set(map(len, masks))) == 1 else []
    for place, mask in enumerate(masks):
        for start in range(len(heads.anchors) - len(mask) + 1):
            choices.append((*masks[:place], tuple(range(start, start + len(mask))), *masks[place + 1 :]))
    for other in dict.fromkeys(choices):
        if other != masks:
            yield replace(spec, layout=heads.with_anchors(masks=other))


def common_anchors(spec: Spec) -> Iterator[Spec]:
    """Yield each set of anchors in common use that has as many as the model's."""
    heads = spec.heads
    for anchors in COMMON_ANCHORS:
        if heads and len(anchors) == len(heads.anchors) and anchors != heads.anchors:
            yield replace(spec, layout=heads.with_anchors(anchors))


def other_formulas(spec: Spec) -> Iterator[Spec]:
    """Yield each other formula for this kind of head that gives other boxes. Scores that only rise tell nothing."""
    heads = spec.heads
    for name in heads.first_head.formulas if heads else ():
        if heads and name not in (heads.formula, *_ONLY_OTHER_SCORES):
            yield replace(spec, layout=heads.with_formula(name))
