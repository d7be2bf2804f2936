"""Everything about a model that its weights do not store, each with its origin; and the whole `Model`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, at_least, fraction
from yolotiny.network.blocks import Part, Weights
from yolotiny.network.layers import NORM_EPSILON, Conv
from yolotiny.network.network import Network
from yolotiny.spec.class_names import ClassScoresLike, parse_class_scores, spell_class_scores
from yolotiny.spec.partial_settings import PartialSettings, spell_anchors, spell_masks, spell_numbers
from yolotiny.spec.preprocessing import GREY, NORMALIZATIONS, Preprocessing
from yolotiny.string_enum import StringEnum

# In every model file that we write.
INPUT_NAME = "image"
MAX_SIDE = 4096
DEFAULT_MAX_BOXES = 300
# No IoU is above this, so as a threshold it suppresses nothing.
NO_NMS = 1.0
_SAME_OBJECT_WITHOUT_NMS = 0.7


class Origin(StringEnum):
    """Where a setting came from: the user, a file, the weights, or a default that nobody confirmed."""

    GIVEN = "given"
    READ = "read"
    INFERRED = "inferred"
    ASSUMED = "assumed"


@dataclass(frozen=True)
class Spec:
    """A network with its labels, its preprocessing and its default thresholds."""

    network: Network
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

    def __post_init__(self) -> None:
        self.network.check_size(*self.size)
        fraction("score", self.score)
        fraction("nms", self.nms)
        at_least("max_boxes", self.max_boxes, 1)
        if len(self.class_scores) not in (0, len(self.labels)):
            raise YolotinyError(f"{len(self.labels)} classes cannot have {len(self.class_scores)} thresholds.")

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.width, self.preprocessing.height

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
        is_usual = {"padding": self.preprocessing.padding == GREY, "multilabel": self.multilabel}
        return name in self.origins or not is_usual[name]

    def with_preprocessing(self, **changes: Any) -> "Spec":
        """Return these settings with some fields of the preprocessing changed."""
        return replace(self, preprocessing=replace(self.preprocessing, **changes))

    def with_thresholds(self, score: float | None, nms: float | None, max_boxes: int | None) -> "Spec":
        """Return these settings with each threshold that is not None changed. A `score` is for every class."""
        if score is None and nms is None and max_boxes is None:
            return self
        return replace(
            self,
            score=self.score if score is None else score,
            nms=self.nms if nms is None else nms,
            max_boxes=self.max_boxes if max_boxes is None else max_boxes,
            class_scores=self.class_scores if score is None else (),
        )

    def with_class_scores(self, given: ClassScoresLike | None) -> "Spec":
        """Return these settings with a confidence threshold of their own for some classes."""
        if not given:
            return self
        chosen = parse_class_scores(given, self.labels)
        before = self.class_scores or [self.score] * len(self.labels)
        return replace(self, class_scores=tuple(chosen.get(place, score) for place, score in enumerate(before)))

    def stated(self) -> PartialSettings:
        """Return every setting, as a source of settings for another freeze."""
        steps = self.preprocessing
        return PartialSettings(
            labels=self.labels,
            size=self.size,
            anchors=self.network.anchors or None,
            masks=self.network.masks or None,
            normalize=steps.normalize,
            channels=steps.channels,
            resize=steps.resize,
            interpolation=steps.interpolation,
            score=self.score,
            nms=self.nms,
            max_boxes=self.max_boxes,
            formula=self.network.formula,
            clip_before_nms=self.clip_before_nms or None,
            padding=steps.padding if self._is_notable("padding") else None,
            multilabel=self.multilabel if self._is_notable("multilabel") else None,
            family=self.family,
            license=self.license,
            class_score=self.class_scores or None,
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
        network = self.network
        anchors = {"anchors": spell_anchors(network.anchors), "masks": spell_masks(network.masks)}
        own_scores = {place: score for place, score in enumerate(self.class_scores) if score != self.score}
        class_scores = {"class_score": ",".join(spell_class_scores(own_scores, self.labels))} if own_scores else {}
        rare = {"padding": str(steps.padding), "multilabel": "yes" if self.multilabel else "no"}
        return {
            "size": f"{steps.width}x{steps.height}",
            **(anchors if network.anchors else {}),
            "formula": network.formula,
            **normalization,
            "channels": steps.channels.value,
            "resize": steps.resize.value,
            "interpolation": steps.interpolation.value,
            "score": f"{self.score:g}",
            **class_scores,
            "nms": f"{self.nms:g}",
            **{name: value for name, value in rare.items() if every or self._is_notable(name)},
        }


@dataclass(frozen=True)
class Model:
    """A network with its weights and settings. Importers return one, and writers take one."""

    spec: Spec
    weights: Weights

    @property
    def network(self) -> Network:
        return self.spec.network

    def folded(self) -> "Model":
        """Return the same function with each batch norm folded into its convolution, which then has a bias."""
        layers = [
            replace(layer, bias=True, batch_norm=False, epsilon=NORM_EPSILON) if isinstance(layer, Conv) else layer
            for layer in self.network.layers
        ]
        network = replace(self.network, layers=tuple(layers), aliases={})
        weights = {}
        for old, new in zip(self.network.live_blocks, network.live_blocks, strict=True):
            weights[new.kernel], weights[new.names[Part.BIAS]] = old.folded(self.weights)
        return Model(replace(self.spec, network=network), weights)

    def at_size(self, size: tuple[int, int]) -> "Model":
        """Return the model with another input size."""
        return replace(self, spec=self.spec.with_preprocessing(width=size[0], height=size[1]))
