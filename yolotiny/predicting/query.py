"""All that one call asks of a model, parsed once."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import partial

from yolotiny.images.loading import ImageLike, LoadedImage, load_with_size
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules, class_rules
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.tiles import check_tile, detect_tiled
from yolotiny.predicting.work import T, Task
from yolotiny.spec.class_names import ClassesLike, ClassScoresLike
from yolotiny.spec.spec import Spec

# An image that is cut into tiles is held whole only once, so it may be larger than others.
MAX_TILED_PIXELS = 170_000_000


@dataclass(frozen=True)
class Query:
    """The thresholds, the rules for each class, and the tiling."""

    spec: Spec
    rules: ClassRules = ANY_CLASS
    tile: int | None = None
    # The limit on boxes that the user gave. Without one, a tiled image has the bundle's limit for each tile.
    max_boxes: int | None = None

    @classmethod
    def of(
        cls,
        spec: Spec,
        score: float | None = None,
        nms: float | None = None,
        max_boxes: int | None = None,
        classes: ClassesLike | None = None,
        class_score: ClassScoresLike | None = None,
        agnostic: bool = False,
        tile: int | None = None,
    ) -> "Query":
        chosen = spec.with_thresholds(score, nms, max_boxes)
        return cls(chosen, class_rules(chosen, classes, class_score, agnostic), check_tile(tile), max_boxes)

    def load(self, engine: Engine, image: ImageLike) -> LoadedImage:
        """Load an image: in full if it is to be tiled."""
        return load_with_size(image, most_pixels=MAX_TILED_PIXELS) if self.tile else engine.load(image)

    def detect(self, engine: Engine, image: LoadedImage) -> Detections:
        if self.tile:
            return detect_tiled(engine, image, self.tile, self.spec, self.rules, self.max_boxes)
        return engine.detect(image, self.spec, self.rules)

    def one_by_one(self, engine: Engine, tasks: Iterable[Task[Detections, T]]) -> Generator[T, None, None]:
        """Yield each task's result, with every core on one image at a time."""
        return (task.run(partial(self.load, engine), partial(self.detect, engine)) for task in tasks)

    def work_through(self, engine: Engine, tasks: Iterable[Task[Detections, T]]) -> Generator[T, None, None]:
        """Yield each task's result in order, by the fastest way."""
        # One image's tiles already keep every core busy.
        if self.tile or (isinstance(tasks, list) and len(tasks) == 1):
            return self.one_by_one(engine, tasks)
        return engine.work_through(tasks, self.spec, self.rules)
