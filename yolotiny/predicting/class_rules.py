"""Which classes to report, from which score on, and whether boxes of different classes suppress each other."""

import math
from dataclasses import dataclass

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.spec.class_names import ClassesLike, ClassScoresLike, parse_classes
from yolotiny.spec.spec import Spec


@dataclass(frozen=True, eq=False)
class ClassRules:
    """The rules for one call."""

    # For each class, the score that it must exceed: infinite for one that is not wanted. None leaves it to the model.
    floors: np.ndarray | None = None
    agnostic: bool = False

    def lowest_score(self, spec: Spec) -> float:
        return spec.lowest_score if self.floors is None else float(self.floors.min())

    def floors_under(self, spec: Spec) -> np.ndarray | None:
        """Return each class's threshold, or None where all have the same."""
        return spec.floors if self.floors is None and spec.class_scores else self.floors


ANY_CLASS = ClassRules()


def class_rules(
    spec: Spec, classes: ClassesLike | None, class_score: ClassScoresLike | None, agnostic: bool
) -> ClassRules:
    """Parse the user's choices. An unknown class is refused with the nearest name."""
    if classes is None and not class_score:
        return ClassRules(None, agnostic=True) if agnostic else ANY_CLASS
    floors = spec.with_class_scores(class_score).floors
    if classes is not None:
        wanted = parse_classes(classes, spec.labels)
        if not wanted:
            raise YolotinyError("The list of classes is empty. Name at least one, or leave it out.")
        floors[np.setdiff1d(np.arange(len(floors)), wanted)] = math.inf
    return ClassRules(floors, agnostic)
