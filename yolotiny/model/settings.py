"""Everything about a model that its weights do not store, each with its origin; and the whole `Model`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from yolotiny.errors import YolotinyError, at_least, fraction
from yolotiny.model.blocks import Part, Weights
from yolotiny.model.cfg import parse_cfg
from yolotiny.model.cfg_writing import write_cfg
from yolotiny.model.layers import NORM_EPSILON, Conv
from yolotiny.model.network import Network
from yolotiny.model.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Preprocessing, Resize
from yolotiny.model.stated import Stated, spell_anchors, spell_masks, spell_numbers
from yolotiny.support.words import Word

DEFAULT_MAX_BOXES = 300


class Origin(Word):
    """Where a setting came from: the user, a file, the weights, or a default that nobody confirmed."""

    GIVEN = "given"
    READ = "read"
    INFERRED = "inferred"
    ASSUMED = "assumed"


@dataclass(frozen=True)
class Settings:
    """A network with its labels, its preprocessing and its default thresholds."""

    network: Network
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    score: float
    nms: float
    max_boxes: int = DEFAULT_MAX_BOXES
    # By the name of each setting's flag.
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    # For each setting that was read, the name of the file that stated it.
    read_from: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self.network.check_size(*self.size)
        fraction("score", self.score)
        fraction("nms", self.nms)
        at_least("max_boxes", self.max_boxes, 1)

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.width, self.preprocessing.height

    def with_preprocessing(self, **changes: Any) -> "Settings":
        """Return these settings with some fields of the preprocessing changed."""
        return replace(self, preprocessing=replace(self.preprocessing, **changes))

    def with_thresholds(self, score: float | None, nms: float | None, max_boxes: int | None) -> "Settings":
        """Return these settings with each threshold that is not None changed."""
        if score is None and nms is None and max_boxes is None:
            return self
        return replace(
            self,
            score=self.score if score is None else score,
            nms=self.nms if nms is None else nms,
            max_boxes=self.max_boxes if max_boxes is None else max_boxes,
        )

    def stated(self) -> Stated:
        """Return every setting, as a source of settings for another freeze."""
        steps = self.preprocessing
        return Stated(
            labels=self.labels,
            size=self.size,
            anchors=self.network.anchors,
            masks=self.network.masks,
            normalize=steps.normalize,
            channels=steps.channels,
            resize=steps.resize,
            interpolation=steps.interpolation,
            score=self.score,
            nms=self.nms,
            max_boxes=self.max_boxes,
        )

    def spelled(self) -> dict[str, str]:
        """Return each setting as `freeze` takes it on the command line."""
        steps = self.preprocessing
        normalization = {"normalize": steps.normalize.name}
        if steps.normalize.name not in NORMALIZATIONS:
            normalization = {"mean": spell_numbers(steps.normalize.mean), "std": spell_numbers(steps.normalize.std)}
        return {
            "size": f"{steps.width}x{steps.height}",
            "anchors": spell_anchors(self.network.anchors),
            "masks": spell_masks(self.network.masks),
            **normalization,
            "channels": steps.channels.value,
            "resize": steps.resize.value,
            "interpolation": steps.interpolation.value,
            "score": f"{self.score:g}",
            "nms": f"{self.nms:g}",
        }

    def to_json(self) -> dict[str, Any]:
        """Return the settings as a manifest and a training checkpoint record them."""
        steps = self.preprocessing
        return {
            "architecture": re.split(r"[/\\]", self.network.name)[-1],
            "labels": list(self.labels),
            "anchors": [list(anchor) for anchor in self.network.anchors],
            "masks": [list(mask) for mask in self.network.masks],
            "preprocessing": {
                "width": steps.width,
                "height": steps.height,
                "resize": steps.resize.value,
                "interpolation": steps.interpolation.value,
                "normalize": steps.normalize.name,
                "mean": list(steps.normalize.mean),
                "std": list(steps.normalize.std),
                "channels": steps.channels.value,
            },
            "thresholds": {"score": self.score, "nms": self.nms, "max_boxes": self.max_boxes},
            "origins": {name: origin.value for name, origin in self.origins.items()},
            "read_from": dict(self.read_from),
            "network": write_cfg(self.network, Stated(size=self.size)),
            "aliases": {name: list(others) for name, others in self.network.aliases.items()},
        }

    @classmethod
    def from_json(cls, record: Any) -> "Settings":
        """Read what `to_json` wrote. Raises ValueError for anything else."""
        try:
            aliases = {name: tuple(map(str, others)) for name, others in record["aliases"].items()}
            network = replace(parse_cfg(record["network"], str(record["architecture"])).network, aliases=aliases)
            labels = tuple(map(str, record["labels"]))
            if len(labels) != network.classes:
                raise ValueError("the labels do not fit the network")
            return cls(
                network,
                labels,
                _preprocessing(record["preprocessing"], network.planes),
                **record["thresholds"],
                origins={name: Origin(origin) for name, origin in record["origins"].items()},
                read_from=dict(record["read_from"]),
            )
        except KeyError as error:
            raise ValueError(f"{error} is missing") from error
        except (TypeError, AttributeError, YolotinyError) as error:
            raise ValueError(str(error)) from error


def _preprocessing(record: Any, planes: int) -> Preprocessing:
    if not isinstance(record["width"], int) or not isinstance(record["height"], int):
        raise ValueError("the size is not in whole pixels")
    return Preprocessing(
        record["width"],
        record["height"],
        Resize(record["resize"]),
        Normalization.of(record["mean"], record["std"]),
        Channels(record["channels"]),
        planes,
        Interpolation(record["interpolation"]),
    )


@dataclass(frozen=True)
class Model:
    """A network with its weights and settings. Importers return one, and writers take one."""

    settings: Settings
    weights: Weights

    @property
    def network(self) -> Network:
        return self.settings.network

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
        return Model(replace(self.settings, network=network), weights)

    def at_size(self, size: tuple[int, int]) -> "Model":
        """Return the model with another input size."""
        return replace(self, settings=self.settings.with_preprocessing(width=size[0], height=size[1]))
