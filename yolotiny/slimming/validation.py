"""Hold a pruned model to the accuracy gate, on images that it was not fitted to."""

from dataclasses import dataclass

from yolotiny.measuring.accuracy import agreement_score, as_truth
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.intervals import Resampled, standard_error
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import Scores
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.model.settings import Model
from yolotiny.slimming.running import Runner
from yolotiny.verifying.accuracy_gate import AccuracyGate, Limits, Loss


@dataclass(frozen=True)
class PrunedModel:
    """A candidate, and how it did."""

    model: Model
    outcomes: Outcomes
    loss: Loss

    @property
    def ap50(self) -> float:
        return self.loss.after.ap50

    @property
    def drop(self) -> float:
        return self.loss.ap50

    @property
    def passed(self) -> bool:
        return self.loss.passed

    @property
    def flops(self) -> int:
        return self.model.network.flops(*self.model.settings.size)


class Validator:
    """Holds the original's results on the validation set."""

    def __init__(self, original: Model, images: ImageSet, limits: Limits, name: object) -> None:
        self.max_drop = limits.ap50
        self._paths = images.paths
        found = list(map(Runner(original).detect, self._paths))
        truth = images.samples if images.labelled else as_truth(self._paths, found, agreement_score(original.settings))
        outcomes = Outcomes.of(truth, original.settings.labels, FoundBoxes.of(found))
        self.gate = AccuracyGate(outcomes, limits, name, images.source)
        self.original = PrunedModel(original, outcomes, self.gate.loss(self.gate.scores))

    def __call__(self, model: Model) -> PrunedModel:
        outcomes = self.gate.reference.with_found(FoundBoxes.of(map(Runner(model).detect, self._paths)))
        return PrunedModel(model, outcomes, self.gate.loss(Scores.of(outcomes)))

    def uncertainty(self, trial: PrunedModel) -> float:
        """Return two standard errors of the drop in AP50, by the bootstrap over images."""
        before, after = (Resampled.of(one.outcomes, only_ap50=True).ap50 for one in (self.original, trial))
        return 2 * standard_error(before - after)
