"""The `Spec`: how to feed a model file and how to read it, with the origin of each setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, at_least, fraction
from yolotiny.spec.box_rules import PLAIN_RULE, BoxRule
from yolotiny.spec.class_names import ClassScoresLike, parse_class_scores, spell_class_scores
from yolotiny.spec.layout import Layout
from yolotiny.spec.partial_settings import PartialSettings, spell_anchors, spell_masks, spell_numbers
from yolotiny.spec.preprocessing import GREY, NORMALIZATIONS, Preprocessing
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.tables import TableLayout
from yolotiny.string_enum import StringEnum

# In every model file that we write.
INPUT_NAME = "image"
MAX_SIDE = 4096
DEFAULT_MAX_BOXES = 300
# No IoU is above this, so as a threshold it suppresses nothing.
NO_NMS = 1.0
_SAME_OBJECT_WITHOUT_NMS = 0.7
NO_BACKGROUND = "none"
# In place of the number that a class had before, if it had none.
NEW = -1
# A wrong guess at one of these makes a model wrong, and no check of the copy can see it.
NEED_CONFIRMING = ("size", "anchors", "masks", "formula", "normalize", "channels", "resize", "padding")


class Origin(StringEnum):
    """Where a setting came from: the user, a file, the weights, or a default that nobody confirmed."""

    GIVEN = "given"
    READ = "read"
    INFERRED = "inferred"
    ASSUMED = "assumed"


@dataclass(frozen=True)
class Spec:
    """A model's labels, preprocessing, output layout and default thresholds. It knows no layers."""

    layout: Layout
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    score: float
    nms: float
    max_boxes: int = DEFAULT_MAX_BOXES
    # Whether boxes are clipped to the image before NMS, as Paddle's `yolo_box` does, and not only after it.
    clip_before_nms: bool = False
    # By the name of each setting's flag.
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    # For each setting that was read, the name of the file that stated it.
    read_from: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Whether a box is reported for every class whose score passes, and not only for its best.
    multilabel: bool = True
    # What the model is, such as YOLOv8, and the licence that its file stated.
    family: str | None = field(default=None, compare=False)
    license: str | None = field(default=None, compare=False)
    # A confidence threshold for each class, in place of `score`. Empty where all have that.
    class_scores: tuple[float, ...] = ()

    # The number that the input's sides must be multiples of. With 0, the file runs at its own size only.
    size_step: int = field(default=0, compare=False)
    # For a model without a network: how the user's own file lays out what ours puts out in `layout`.
    source_layout: TableLayout | None = field(default=None, compare=False)
    rule: BoxRule = PLAIN_RULE
    # Whether the user's own file had Ultralytics' layout, which their code may then expect.
    came_as_ultralytics: bool = field(default=False, compare=False)
    # On import: the settings for which not even a family has a default. No bundle is made while they are assumed.
    guesses: tuple[str, ...] = field(default=(), compare=False)
    # Whether `max_boxes` is for each class of an image, as COCO's AP has it. It is never stored.
    limits_each_class: bool = False

    def __post_init__(self) -> None:
        self.check_size(*self.size)
        fraction("score", self.score)
        fraction("nms", self.nms)
        at_least("max_boxes", self.max_boxes, 1)
        if len(self.class_scores) not in (0, len(self.labels)):
            raise YolotinyError(f"{len(self.labels)} classes cannot have {len(self.class_scores)} thresholds.")
        if self.rule.background not in (None, *range(len(self.labels))):
            raise YolotinyError(f"{len(self.labels)} classes cannot have {self.rule.background} as their background.")

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.width, self.preprocessing.height

    @property
    def heads(self) -> HeadLayout | None:
        """Its raw heads, if it ends at those."""
        return self.layout if isinstance(self.layout, HeadLayout) else None

    @property
    def built_in_score(self) -> float:
        """The score at which the graph drops boxes, so that no lower threshold can show them."""
        return self.layout.built_in_score if isinstance(self.layout, TableLayout) else 0

    def check_size(self, width: int, height: int) -> None:
        """Refuse an input size that the file cannot take, naming the nearest that work."""
        step = self.size_step
        if max(width, height) > MAX_SIDE:
            raise YolotinyError(f"The input size {width}x{height} is past the limit of {MAX_SIDE}. Use a smaller one.")
        if not step and (width, height) != self.size:
            raise YolotinyError(f"This model runs only at {self.size[0]}x{self.size[1]}. Use that size.")
        if step and (min(width, height) < 1 or width % step or height % step):
            below = "x".join(str(max(step, side - side % step)) for side in (width, height))
            above = "x".join(str(max(step, side + -side % step)) for side in (width, height))
            raise YolotinyError(
                f"The input size {width}x{height} does not suit {self.heads.name if self.heads else 'this model'}, "
                f"whose strides need multiples of {step}. Use {' or '.join(dict.fromkeys((below, above)))}."
            )

    def at_size(self, size: tuple[int, int]) -> "Spec":
        """Return this spec with another input size."""
        self.check_size(*size)
        return self.with_preprocessing(width=size[0], height=size[1])

    @property
    def floors(self) -> np.ndarray:
        """The confidence threshold of each class."""
        return np.array(self.class_scores or [self.score] * len(self.labels), np.float32)

    @property
    def lowest_score(self) -> float:
        """The score below which no class is reported."""
        return min(self.class_scores, default=self.score)

    @property
    def same_object_iou(self) -> float:
        """The IoU above which two boxes of a class are taken to show one object."""
        return _SAME_OBJECT_WITHOUT_NMS if self.nms == NO_NMS else self.nms

    def _is_notable(self, name: str) -> bool:
        """Say whether a setting that few models need is worth showing: something stated it, or it is not the usual."""
        is_usual = {
            "padding": self.preprocessing.padding == GREY,
            "multilabel": self.multilabel,
            "agnostic": not self.rule.agnostic,
            "background": self.rule.background is None,
        }
        return name in self.origins or not is_usual[name]

    def with_preprocessing(self, **changes: Any) -> "Spec":
        """Return these settings with some fields of the preprocessing changed."""
        return replace(self, preprocessing=replace(self.preprocessing, **changes))

    def with_thresholds(self, score: float | None, nms: float | None, max_boxes: int | None) -> "Spec":
        """Return these settings with each threshold that is not None changed.

        A `score` is for every class, and an `nms` asks for plain NMS.
        """
        if score is None and nms is None and max_boxes is None:
            return self
        return replace(
            self,
            score=self.score if score is None else score,
            nms=self.nms if nms is None else nms,
            max_boxes=self.max_boxes if max_boxes is None else max_boxes,
            class_scores=self.class_scores if score is None else (),
            rule=self.rule if nms is None else replace(self.rule, matrix_sigma=None),
        )

    def with_class_scores(self, given: ClassScoresLike | None) -> "Spec":
        """Return these settings with a confidence threshold of their own for some classes."""
        if not given:
            return self
        chosen = parse_class_scores(given, self.labels)
        before = self.class_scores or [self.score] * len(self.labels)
        return replace(self, class_scores=tuple(chosen.get(place, score) for place, score in enumerate(before)))

    def with_classes(self, classes: Sequence[int], labels: Sequence[str]) -> "Spec":
        """Return these settings for other labels. `classes` has the number that each had before, or `NEW`."""
        floors = dict(enumerate(self.class_scores))
        scores = tuple(floors.get(class_id, self.score) for class_id in classes)
        has_own = set(scores) != {self.score}
        background = self.rule.background
        place = classes.index(background) if background is not None and background in classes else None
        return replace(
            self,
            labels=tuple(labels),
            class_scores=scores if has_own else (),
            rule=replace(self.rule, background=place),
            origins={name: origin for name, origin in self.origins.items() if has_own or name != "class_score"},
        )

    def stated(self) -> PartialSettings:
        """Return every setting, as a source of settings for another freeze."""
        steps = self.preprocessing
        heads = self.heads
        return PartialSettings(
            labels=self.labels,
            size=self.size,
            anchors=(heads and heads.anchors) or None,
            masks=(heads and heads.masks) or None,
            normalize=steps.normalize,
            channels=steps.channels,
            resize=steps.resize,
            interpolation=steps.interpolation,
            score=self.score,
            nms=self.nms,
            max_boxes=self.max_boxes,
            formula=heads.formula if heads else None,
            clip_before_nms=self.clip_before_nms or None,
            padding=steps.padding if self._is_notable("padding") else None,
            multilabel=self.multilabel if self._is_notable("multilabel") else None,
            family=self.family,
            license=self.license,
            came_as_ultralytics=self.came_as_ultralytics or None,
            class_score=self.class_scores or None,
            agnostic=self.rule.agnostic or None,
            background=self.rule.background,
            matrix_sigma=self.rule.matrix_sigma,
        )

    @property
    def assumed(self) -> list[str]:
        """The names of the settings that nobody has confirmed."""
        return [name for name, origin in self.origins.items() if origin is Origin.ASSUMED]

    def spelled(self, *, every: bool = False) -> dict[str, str]:
        """Return the settings as `freeze` takes them on the command line. `every` adds those that few models need."""
        steps = self.preprocessing
        normalization = {"normalize": steps.normalize.name}
        if steps.normalize.name not in NORMALIZATIONS:
            normalization = {"mean": spell_numbers(steps.normalize.mean), "std": spell_numbers(steps.normalize.std)}
        decoding = {}
        if heads := self.heads:
            anchors = {"anchors": spell_anchors(heads.anchors), "masks": spell_masks(heads.masks)}
            decoding = {**(anchors if heads.anchors else {}), "formula": heads.formula}
        own_scores = {place: score for place, score in enumerate(self.class_scores) if score != self.score}
        class_scores = {"class_score": ",".join(spell_class_scores(own_scores, self.labels))} if own_scores else {}
        rule = self.rule
        rare = {
            "padding": str(steps.padding),
            "multilabel": "yes" if self.multilabel else "no",
            "agnostic": "yes" if rule.agnostic else "no",
            "background": NO_BACKGROUND if rule.background is None else self.labels[rule.background],
        }
        matrix = f"matrix, sigma {rule.matrix_sigma:g}" if rule.matrix_sigma else "matrix, linear"
        return {
            "size": f"{steps.width}x{steps.height}",
            **decoding,
            **normalization,
            "channels": steps.channels.value,
            "resize": steps.resize.value,
            "interpolation": steps.interpolation.value,
            "score": f"{self.score:g}",
            **class_scores,
            "nms": matrix if rule.is_matrix else f"{self.nms:g}",
            **{name: value for name, value in rare.items() if every or self._is_notable(name)},
        }
