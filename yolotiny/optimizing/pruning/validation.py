"""Hold a pruned model to the accuracy gate, on images that it was not fitted to."""

from dataclasses import dataclass

from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.model import Model
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import unsaved_session
from yolotiny.verifying.accuracy_gate import Gate, Limits, Loss
from yolotiny.verifying.evidence import MOST_EXCUSED

_FINEST_DROP = 0.001


@dataclass(frozen=True)
class PrunedModel:
    """A candidate, and how it did."""

    model: Model
    loss: Loss

    @property
    def drop(self) -> float:
        return self.loss.spent.ap50

    @property
    def passed(self) -> bool:
        """Whether it passed the gate, with an interval that ends little above the limit."""
        return self.loss.is_safe(min(self.loss.limits.ap50, MOST_EXCUSED))

    @property
    def objections(self) -> list[str]:
        """Describe each limit that it has passed by more than the images' noise explains."""
        loss = self.loss
        limit = loss.limits.ap50
        is_doubtful = self.drop - loss.expected.error <= limit and loss.spent.f1 - loss.expected_f1.reach <= limit
        return loss.excesses_by_class_or_ap if is_doubtful else loss.excesses

    @property
    def flops(self) -> int:
        return self.model.network.flops(*self.model.spec.size)


class Validator:
    """The gate for models that have no files yet."""

    def __init__(self, original: Model, images: ImageSet, limits: Limits, name: object) -> None:
        self.max_drop = limits.ap50
        self.images = images
        self.gate = Gate.on(Engine([unsaved_session(original)]), images, limits, name)
        self.original = PrunedModel(original, self.gate.loss(self.gate.reference))

    def __call__(self, model: Model) -> PrunedModel:
        return PrunedModel(model, self.gate.loss(self.gate.measure(Engine([unsaved_session(model)]))))

    def images_to_tell(self, trial: PrunedModel) -> int | None:
        """Return about how many images would show that the limit is kept, or None if these already do."""
        measured = trial.loss.by_labels
        if measured.drop + measured.reach <= self.max_drop:
            return None
        # Next to the limit no number of images would do, so this asks for an interval of half of it.
        room = max(self.max_drop - max(measured.drop, 0), self.max_drop / 2, _FINEST_DROP)
        count = len(self.images.samples)
        return int(float(f"{max(count * (measured.reach / room) ** 2, 2 * count):.2g}"))
