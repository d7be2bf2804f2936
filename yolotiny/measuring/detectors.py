"""A detector is anything that gives boxes for an image: a bundle, an export folder, or stored detections."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from yolotiny.bundle.bundle import Bundle, NotABundleError, is_export
from yolotiny.bundle.names import MANIFEST, ONNX_MODEL
from yolotiny.datasets.dataset import Dataset
from yolotiny.datasets.formats import read_dataset
from yolotiny.errors import YolotinyError, at_least, fraction, log
from yolotiny.files.disk import PathLike
from yolotiny.measuring.accuracy import USUAL_THRESHOLD, Accuracy, Thresholds, for_scoring
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import EVAL_MAX_BOXES, EVAL_SCORE
from yolotiny.measuring.stored.classes import on_classes
from yolotiny.measuring.stored.detection_files import Form, read_stored, stored_files, stored_form
from yolotiny.measuring.stored.images import on_images
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, Runnable, open_engine, open_runnable
from yolotiny.predicting.predictor import Predictor, loaded_by
from yolotiny.spec.spec import Spec

# Stored detections that all score above this were cut at a threshold that costs AP.
_NOTABLE_CUT = 0.1


@dataclass(frozen=True)
class Scoring:
    """Which detections AP counts. Without `nms`, a model keeps its own. `max_boxes` is for each image and class."""

    # Without it, a model is run down to EVAL_SCORE, and all stored detections count.
    score: float | None = None
    nms: float | None = None
    max_boxes: int = EVAL_MAX_BOXES

    def __post_init__(self) -> None:
        fraction("score", self.score or 0)
        at_least("max_boxes", self.max_boxes, 1)


@dataclass(frozen=True)
class Measured:
    """A detector's result on a data set, whose classes are numbered as the result's are."""

    detector: "Detector"
    dataset: Dataset
    accuracy: Accuracy
    backend: str
    precision: str
    scoring: Scoring
    # The images that stored detections do not mention: nothing was found there, or they were never run.
    unlisted: Sequence[int] = ()
    # The lowest score of stored detections that were cut at a threshold.
    cut_at: float = 0
    # The settings at which a model was run.
    scored_with: Spec | None = None


class Detector(ABC):
    """Something that can be scored."""

    path: Path
    _last: tuple[Dataset, Scoring, Measured] | None = None

    @property
    @abstractmethod
    def inputs(self) -> list[Path]:
        """The files that it reads."""

    @property
    def built_in_score(self) -> float:
        """The score at which it is known to drop boxes, whatever it is asked."""
        return 0

    @abstractmethod
    def _measure(self, dataset: Dataset, scoring: Scoring) -> Measured: ...

    def measure(self, dataset: Dataset, scoring: Scoring) -> Measured:
        """Score it on a data set. Asking the same again costs nothing."""
        if self._last is None or self._last[0] is not dataset or self._last[1] != scoring:
            self._last = dataset, scoring, self._measure(dataset, scoring)
        return self._last[2]


class ModelDetector(Detector):
    """A bundle, or an export folder in its own runtime."""

    def __init__(self, model: Runnable, choices: EngineChoices) -> None:
        self.path = model.name
        self.model = model
        self._choices = choices

    @property
    def inputs(self) -> list[Path]:
        return self.model.paths

    @property
    def built_in_score(self) -> float:
        return self.model.spec.built_in_score

    @cached_property
    def engine(self) -> Engine:
        return open_engine(self.model, self._choices)

    def _measure(self, dataset: Dataset, scoring: Scoring) -> Measured:
        spec = for_scoring(self.model.spec).with_thresholds(scoring.score, scoring.nms, scoring.max_boxes)
        matched = dataset.matched(spec.labels)
        if self.built_in_score > spec.score:
            log.warning(
                "%s drops boxes at or below %g in its graph, so its AP is lower than it would be without that.",
                *(self.path, self.built_in_score),
            )
        accuracy = Accuracy.measure(self.engine, matched.samples, spec)
        plan = self.engine.plan
        return Measured(self, matched, accuracy, plan.backend.value, str(plan.precision), scoring, scored_with=spec)


class PredictorDetector(ModelDetector):
    """A bundle as the user has already loaded it."""

    def __init__(self, predictor: Predictor) -> None:
        model, self.engine = loaded_by(predictor)
        super().__init__(model, EngineChoices())


class StoredDetector(Detector):
    """Detections in files."""

    def __init__(self, path: Path, form: Form) -> None:
        self.path = path
        self.form = form

    @property
    def inputs(self) -> list[Path]:
        return stored_files(self.path, self.form)

    def _measure(self, dataset: Dataset, scoring: Scoring) -> Measured:
        if scoring.nms is not None:
            raise YolotinyError(f"{self.path} holds final boxes, to which --nms does not apply. Leave it out.")
        stored = read_stored(self.path, self.form)
        found, unlisted = on_images(stored, dataset)
        labels, places = on_classes(stored, dataset)
        del stored
        log.info("%s: %s; %d detections.", self.path, self.form, len(found))
        if unlisted:
            log.warning("%s does not mention %d images, which count as showing nothing.", self.path, len(unlisted))
        lowest = float(found.scores.min()) if len(found) else 0
        cut_at = lowest if lowest > _NOTABLE_CUT and (scoring.score or 0) < _NOTABLE_CUT else 0
        if cut_at:
            log.warning(
                "%s has no score below %.2f. AP also counts weaker boxes: store them down to %g for all of it.",
                *(self.path, lowest, EVAL_SCORE),
            )
        cutoff = -math.inf if scoring.score is None else scoring.score
        count = len(found)
        found = found.renumbered(places).above(min(cutoff, USUAL_THRESHOLD))
        scored = found.above(cutoff).best_of_each_class(scoring.max_boxes)
        if len(scored) < count:
            log.info("AP leaves out %d of them, by --ap-cutoff and --max-boxes.", count - len(scored))
        matched = dataset.renumbered(range(dataset.class_count), labels)
        outcomes = Outcomes.of(matched.samples, labels, scored)
        lowest_score = min(scoring.score or 0, USUAL_THRESHOLD)
        accuracy = Accuracy(outcomes, found, Thresholds.same(USUAL_THRESHOLD, len(labels)), lowest_score)
        return Measured(self, matched, accuracy, "stored", self.form.value, scoring, unlisted, cut_at)


def _form_of_detections(path: PathLike) -> Form | None:
    """A bundle's folder is a bundle, whatever else the user keeps in it."""
    is_model = is_export(path) or any((Path(path) / name).is_file() for name in (MANIFEST, ONNX_MODEL))
    return None if is_model else stored_form(Path(path))


def holds_detections(path: PathLike) -> bool:
    return _form_of_detections(path) is not None


def open_detector(
    path: PathLike | Predictor,
    choices: EngineChoices,
    *,
    only_for_bundles: bool = False,
    open_model: Callable[[PathLike], Runnable] = open_runnable,
) -> Detector:
    """Open whatever detector a path holds. It refuses choices that it cannot follow, unless `only_for_bundles`."""
    if isinstance(path, Predictor):
        if not only_for_bundles and choices != EngineChoices():
            raise YolotinyError(f"{path} is already loaded. Leave out backend, device and precision.")
        return PredictorDetector(path)
    if form := _form_of_detections(path):
        if not only_for_bundles and replace(choices, device="auto") != EngineChoices():
            raise YolotinyError(
                f"{path} holds stored detections, so nothing is run. Leave out --backend and --number-format."
            )
        return StoredDetector(Path(path), form)
    try:
        model = open_model(path)
    except NotABundleError as error:
        raise NotABundleError(
            f"{error} Stored detections would do too, as `predict`'s JSON lines, COCO results or YOLO text files."
        ) from error
    return ModelDetector(model, EngineChoices() if only_for_bundles and not isinstance(model, Bundle) else choices)


def read_validation_set(data: PathLike, images: PathLike | None, split: str | None, *detectors: Detector) -> Dataset:
    """Read the data to score some detectors on. Stored detections need no image files."""
    needs_images = not all(isinstance(detector, StoredDetector) for detector in detectors)
    dataset = read_dataset(data, images, split, needs_images=needs_images)
    if not all(sample.coco_id and sample.coco_id.isdecimal() for sample in dataset.samples):
        return dataset
    # Among equal scores, pycocotools ranks the image with the lower id first.
    return replace(dataset, samples=tuple(sorted(dataset.samples, key=lambda sample: int(sample.coco_id or 0))))
