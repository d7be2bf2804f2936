"""The user's flags for a model's settings, and the merging of every source that states one into a `Spec`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from yolotiny.errors import YolotinyError, choose, fraction, log
from yolotiny.files.disk import PathLike
from yolotiny.files.labels import read_labels
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.importing.families import Family
from yolotiny.importing.input_evidence import InputEvidence
from yolotiny.importing.paddle.deploy_configs import read_deploy_config
from yolotiny.spec.box_rules import BoxRule
from yolotiny.spec.class_names import ClassScoresLike, parse_classes
from yolotiny.spec.heads import FORMULAS
from yolotiny.spec.layout import Layout
from yolotiny.spec.partial_settings import (
    AnchorsLike,
    MasksLike,
    NumbersLike,
    PartialSettings,
    SizeLike,
    parse_anchors,
    parse_masks,
    parse_mean_and_std,
    parse_normalization,
    parse_size,
)
from yolotiny.spec.preprocessing import (
    GREY,
    NORMALIZATIONS,
    Channels,
    Interpolation,
    Normalization,
    Preprocessing,
    Resize,
)
from yolotiny.spec.spec import DEFAULT_MAX_BOXES, NO_BACKGROUND, Origin, Spec

_DEFAULTS = PartialSettings(
    size=(416, 416),
    normalize=NORMALIZATIONS["unit"],
    channels=Channels.RGB,
    resize=Resize.LETTERBOX,
    interpolation=Interpolation.LINEAR,
    score=0.25,
    nms=0.45,
)


@dataclass(frozen=True)
class Choices:
    """What the user gave, still unparsed. None leaves a setting to the files, the weights or the defaults."""

    arch: PathLike | None = None
    labels: PathLike | Sequence[str] | None = None
    size: SizeLike | None = None
    anchors: AnchorsLike | None = None
    masks: MasksLike | None = None
    normalize: str | None = None
    channels: str | None = None
    resize: str | None = None
    score: float | None = None
    nms: float | None = None
    interpolation: str | None = None
    mean: NumbersLike | None = None
    std: NumbersLike | None = None
    formula: str | None = None
    padding: int | None = None
    multilabel: bool | None = None
    class_score: ClassScoresLike | None = None
    agnostic: bool | None = None
    background: str | int | None = None
    # Whether labelled images will name the classes, so that a file's list which does not fit can be passed over.
    has_data: bool = False

    def _normalization(self) -> Normalization | None:
        if self.mean is None and self.std is None:
            return None if self.normalize is None else parse_normalization(self.normalize)
        if self.mean is None or self.std is None or self.normalize is not None:
            raise YolotinyError("--mean and --std go together, in place of --normalize. Give both, or that alone.")
        return parse_mean_and_std(self.mean, self.std)

    def stated(self) -> PartialSettings:
        """Parse the choices."""
        return PartialSettings(
            labels=None if self.labels is None else read_labels(self.labels),
            size=None if self.size is None else parse_size(self.size),
            anchors=None if self.anchors is None else parse_anchors(self.anchors),
            masks=None if self.masks is None else parse_masks(self.masks),
            normalize=self._normalization(),
            channels=None if self.channels is None else Channels.parse("channels", self.channels),
            resize=None if self.resize is None else Resize.parse("resize", self.resize),
            interpolation=None
            if self.interpolation is None
            else Interpolation.parse("interpolation", self.interpolation),
            score=None if self.score is None else _threshold("score", self.score),
            nms=None if self.nms is None else _threshold("nms", self.nms),
            formula=None if self.formula is None else choose("--formula", self.formula, FORMULAS),
            padding=self.padding,
            multilabel=self.multilabel,
            agnostic=self.agnostic,
        )


def _threshold(name: str, value: float | str) -> float:
    try:
        return fraction(name, float(value))
    except ValueError:
        raise YolotinyError(f"{name} cannot be {value!r}. Give a number from 0 to 1.") from None


def _wrong_label_count(count: int, source: str, classes: int, path: str) -> YolotinyError:
    return YolotinyError(
        f"{source} has {count} labels, but {path} holds weights for {classes} classes. "
        "Give the labels it was trained with: --labels a,b,c, or --labels FILE with one on each line."
    )


class Chosen:
    """Settings with their origins. A later offer overrules an earlier one."""

    def __init__(self, defaults: PartialSettings = _DEFAULTS) -> None:
        self.stated = PartialSettings()
        self.origins: dict[str, Origin] = {}
        self.files: dict[str, str] = {}
        # Some flags name classes, and so can be read only once the labels are known.
        self._choices = Choices()
        # The settings for which the defaults are no more than a guess.
        self.guesses: set[str] = set()
        for assumed in (_DEFAULTS, defaults):
            self.offer(assumed, Origin.ASSUMED)

    def offer(self, stated: PartialSettings, origin: Origin, file: str = "") -> None:
        for name in (field.name for field in fields(PartialSettings)):
            if (value := getattr(stated, name)) is not None:
                self.stated = replace(self.stated, **{name: value})
                self.origins[name] = origin
                self.files[name] = file

    def withdraw(self, name: str) -> None:
        self.stated = replace(self.stated, **{name: None})
        self.origins.pop(name, None)

    def keep_assumed(self, names: Iterable[str], offered: PartialSettings) -> None:
        """What was only assumed when a file of ours was written is still only assumed."""
        self.origins |= {name: Origin.ASSUMED for name in names if getattr(offered, name, None) is not None}

    def offer_recorded(self, recorded: Spec, stated: PartialSettings, file: str) -> None:
        self.offer(stated, Origin.READ, file)
        self.keep_assumed(recorded.assumed, stated)

    def offer_evidence(self, evidence: InputEvidence, family: Family | None) -> None:
        """Let what a model shows of its input overrule whatever was only assumed."""
        shown, is_guess = evidence.against(self.stated, family)
        if self.origins["channels"] is Origin.ASSUMED:
            self.offer(PartialSettings(channels=shown.channels), Origin.INFERRED)
        if self.origins["normalize"] is Origin.ASSUMED:
            self.offer(PartialSettings(normalize=shown.normalize), Origin.ASSUMED if is_guess else Origin.INFERRED)
        if is_guess and family:
            self.guesses.add("normalize")

    def offer_graph(self, stated: PartialSettings, path: str) -> None:
        """Offer what a graph fixes. Its threshold is for measuring AP where a file says at which users see boxes."""
        if stated.score is not None and stated.score < (self.stated.draw_threshold or 0):
            stated = replace(stated, score=None)
        self.offer(stated, Origin.READ, path)

    def offer_deploy_configs(self, sources: Iterable[Checkpoint | None]) -> None:
        for config in dict.fromkeys(source.deploy_config for source in sources if source and source.deploy_config):
            deployed, warnings = read_deploy_config(config)
            self.offer(deployed, Origin.READ, config.path)
            for warning in warnings:
                log.warning("%s", warning)

    def offer_choices(self, choices: Choices) -> None:
        """Offer the user's flags, which come last."""
        labels_file = str(choices.labels) if isinstance(choices.labels, str | os.PathLike) else ""
        self.offer(choices.stated(), Origin.GIVEN, labels_file)
        if choices.score is not None:
            # One score that is given is for every class, also for those that had their own.
            self.withdraw("class_score")
        if choices.class_score:
            self.origins["class_score"] = Origin.GIVEN
        if choices.nms is not None:
            self.withdraw("matrix_sigma")
        elif self.stated.matrix_sigma is not None:
            # It takes the place of the IoU threshold.
            self.origins["nms"] = self.origins.pop("matrix_sigma")
            self.files["nms"] = self.files["matrix_sigma"]
        if choices.background is not None:
            self.origins["background"] = Origin.GIVEN
        self._choices = choices

    def _rule(self, labels: Sequence[str]) -> BoxRule:
        background = self.stated.background
        given = self._choices.background
        if isinstance(given, str) and given.strip().lower() == NO_BACKGROUND:
            background = None
        elif given is not None:
            named = parse_classes(given, labels)
            if len(named) != 1:
                raise YolotinyError(f"--background cannot be {given!r}. Name one class, or write {NO_BACKGROUND}.")
            (background,) = named
        if background is not None and len(labels) == 1:
            raise YolotinyError(
                f"The model's only class, {labels[0]}, is dropped as the background, so it would find nothing. "
                f"Add --background {NO_BACKGROUND}."
            )
        return BoxRule(bool(self.stated.agnostic), background, self.stated.matrix_sigma)

    def preprocessing(self, planes: int) -> Preprocessing:
        final = self.stated
        assert final.size and final.normalize and final.channels and final.resize and final.interpolation
        padding = GREY if final.padding is None else final.padding
        return Preprocessing(
            *final.size, final.resize, final.normalize, final.channels, planes, final.interpolation, padding
        )

    def spec(self, layout: Layout, classes: int, planes: int, path: str, size_step: int = 0) -> Spec:
        """Return the spec of the model at `path`. Without labels, its classes are numbered."""
        if self.stated.labels is None:
            self.offer(PartialSettings(labels=tuple(map(str, range(classes)))), Origin.ASSUMED)
        final = self.stated
        assert final.labels is not None and final.score is not None and final.nms is not None
        if len(final.labels) != classes:
            raise _wrong_label_count(len(final.labels), self.files["labels"] or "The label list", classes, path)
        self.withdraw("draw_threshold")
        self.withdraw("came_as_ultralytics")
        read = [name for name, origin in self.origins.items() if origin is Origin.READ]
        return Spec(
            layout,
            final.labels,
            self.preprocessing(planes),
            final.score,
            final.nms,
            final.max_boxes or DEFAULT_MAX_BOXES,
            bool(final.clip_before_nms),
            origins=self.origins,
            read_from={name: Path(self.files[name]).name for name in read if self.files.get(name)},
            multilabel=final.multilabel is not False,
            family=final.family,
            license=final.license,
            came_as_ultralytics=bool(final.came_as_ultralytics),
            class_scores=final.class_score or (),
            size_step=size_step,
            rule=self._rule(final.labels),
            guesses=tuple(name for name in sorted(self.guesses) if self.origins[name] is Origin.ASSUMED),
        ).with_class_scores(self._choices.class_score)
