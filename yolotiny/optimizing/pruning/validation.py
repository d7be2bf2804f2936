"""Hold a pruned model to the allowed drop, on images that it was not fitted to."""

from dataclasses import dataclass, replace

from yolotiny.measuring.accuracy import agreement_score, as_truth, for_scoring
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.measuring.outcomes import Outcomes
from yolotiny.measuring.scoring import Scores
from yolotiny.measuring.tables import FoundBoxes
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.evidence import Estimate, allowed_disagreement, disagreement
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import unsaved_session
from yolotiny.verifying.accuracy_gate import Gate, Limits, Loss

_A_BOX_OR_TWO = 2
_FINEST_DROP = 0.001
# However few and noisy the images are, they excuse no more AP50 than this beyond the limit.
_MOST_EXCUSED = 0.02


@dataclass(frozen=True)
class PrunedModel:
    """A candidate, and how it did."""

    model: Model
    loss: Loss
    # The drop in AP50 on these images, and what all the evidence suggests for others.
    measured: Estimate
    expected: Estimate
    # The measured drop over the classes that have more than a box or two.
    watched_drop: float

    @property
    def drop(self) -> float:
        return self.expected.drop

    @property
    def passed(self) -> bool:
        """Whether it is expected to keep the limit, with an interval that ends little above it."""
        limit = self.loss.limits.ap50
        is_within = self.drop <= limit and self.drop + self.expected.reach <= limit + min(limit, _MOST_EXCUSED)
        return is_within and not self.loss.other_excesses

    @property
    def objections(self) -> list[str]:
        """Describe each limit that it has passed by more than the images' noise explains."""
        limit = self.loss.limits.ap50
        measured = self.measured
        if max(measured.drop - measured.reach, self.watched_drop - _MOST_EXCUSED) > limit:
            return [f"AP50 fell by {measured.drop:.3f} ± {measured.reach:.3f}", *self.loss.other_excesses]
        if self.drop - self.expected.error > limit:
            return [f"it is so unlike the original that AP50 falls by about {self.drop:.3f}", *self.loss.other_excesses]
        return self.loss.other_excesses

    @property
    def flops(self) -> int:
        return self.model.network.flops(*self.model.spec.size)


class Validator:
    """Holds the original's results on some images."""

    def __init__(self, original: Model, images: ImageSet, limits: Limits, name: object) -> None:
        self.max_drop = limits.ap50
        self.images = images
        spec = original.spec
        detections = self._detections(original)
        found = FoundBoxes.of(detections)
        own = as_truth(images.paths, detections, agreement_score(spec))
        self._own = Outcomes.of(own, spec.labels, found)
        if not images.labelled:
            limits = replace(limits, usual_ap_drop=allowed_disagreement(limits.ap50))
        truth = Outcomes.of(images.samples, spec.labels, found) if images.labelled else self._own
        self.gate = Gate(truth, limits, name, images.source)
        self.original = self._validated(original, found)

    def _detections(self, model: Model) -> list[Detections]:
        return list(Engine([unsaved_session(model)]).stream(self.images.paths, for_scoring(model.spec)))

    def _validated(self, model: Model, found: FoundBoxes) -> PrunedModel:
        reference = self.gate.reference
        outcomes = reference.with_found(found)
        expected = measured = Estimate.measured(reference, outcomes)
        classes = reference.box_counts > 0
        if self.images.labelled and self._own.box_counts[classes].any():
            unlike = disagreement(self._own.with_found(found), classes)
            expected = measured.joined(Estimate.from_disagreement(unlike, self.gate.scores.ap50))
        loss = self.gate.loss(Scores.of(outcomes))
        drops = (loss.before.class_ap50 - loss.after.class_ap50)[reference.box_counts > _A_BOX_OR_TWO]
        return PrunedModel(model, loss, measured, expected, float(drops.mean()) if len(drops) else 0)

    def __call__(self, model: Model) -> PrunedModel:
        return self._validated(model, FoundBoxes.of(self._detections(model)))

    def images_to_tell(self, trial: PrunedModel) -> int | None:
        """Return about how many images would show that the limit is kept, or None if these already do."""
        measured = trial.measured
        if measured.drop + measured.reach <= self.max_drop:
            return None
        # Next to the limit no number of images would do, so this asks for an interval of half of it.
        room = max(self.max_drop - max(measured.drop, 0), self.max_drop / 2, _FINEST_DROP)
        count = len(self.images.samples)
        return int(float(f"{max(count * (measured.reach / room) ** 2, 2 * count):.2g}"))
