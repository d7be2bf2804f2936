"""Hold a pruned model to the accuracy gate, on images that it was not fitted to."""

from dataclasses import dataclass
from functools import cached_property

from yolotiny.measuring.accuracy import Accuracy
from yolotiny.network.model import Model
from yolotiny.optimizing.pruning.widths import work_of
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.verifying.accuracy_gate import Gate, Loss
from yolotiny.verifying.evidence import MOST_EXCUSED
from yolotiny.verifying.stress_gate import StressGate, measure_copies

_FINEST_DROP = 0.001
_ROUNDING = 1e-9
# What a lost class, size of object or kind of copy counts as.
_STRAIN_OF_AN_EXCESS = 1.3


@dataclass(frozen=True, eq=False)
class PrunedModel:
    """A candidate, and how it did."""

    model: Model
    loss: Loss
    # What is left of its interval's width once the held-out images are added to these, at the end.
    narrowing: float = 1.0

    @property
    def drop(self) -> float:
        return self.loss.spent.ap50

    @property
    def _doubt(self) -> float:
        """Where its interval ends, as a share of how far it may: a little above the limit."""
        limit = self.loss.limits.ap50
        end = self.drop + self.narrowing * self.loss.expected.reach
        return end / max(limit + min(limit, MOST_EXCUSED), _ROUNDING)

    @property
    def passed(self) -> bool:
        """Whether it passed the gate, with an interval that ends little above the limit."""
        return self.loss.passed and self._doubt <= 1

    @property
    def strain(self) -> float:
        """The largest share of a limit that it takes. It has passed if this is at most 1."""
        loss = self.loss
        limit = max(loss.limits.ap50, _FINEST_DROP)
        return max(
            max(self.drop, loss.spent.f1) / limit,
            self._doubt,
            loss.spent.ap / max(loss.limits.ap, _FINEST_DROP),
            _STRAIN_OF_AN_EXCESS * bool(loss.classes or loss.classes_by_f1 or loss.sizes or loss.lost_copies),
        )

    @property
    def objections(self) -> list[str]:
        """Describe each limit that it has passed by more than the images' noise explains."""
        loss = self.loss
        limit = loss.limits.ap50
        is_doubtful = self.drop - loss.expected.error <= limit and loss.spent.f1 - loss.expected_f1.reach <= limit
        return loss.excesses_by_class_or_ap if is_doubtful else loss.excesses

    @property
    def doubts(self) -> list[str]:
        """Describe an interval that ends too far above the limit."""
        return [f"AP50 may fall by {self.drop + self.loss.expected.reach:.3f}"] if self._doubt > 1 else []

    @property
    def flops(self) -> int:
        return self.model.network.flops(*self.model.spec.size)

    @property
    def work(self) -> float:
        return work_of(self.model.network, self.model.spec.size)


class Validator:
    """The gate for models that have no files yet."""

    def __init__(self, original: Model, gate: Gate, narrowing: float = 1.0) -> None:
        self._narrowing = narrowing
        self.max_drop = gate.limits.ap50
        self.gate = gate
        self.original = PrunedModel(original, gate.loss(gate.reference))

    @cached_property
    def stress(self) -> StressGate:
        return StressGate(unsaved_engine(self.original.model), self.gate.reference.outcomes.samples, self.max_drop)

    def measure(self, model: Model) -> Accuracy:
        return self.gate.measure(unsaved_engine(model))

    def __call__(self, model: Model, result: Accuracy | None = None, *, on_copies: bool = False) -> PrunedModel:
        """Hold a model to the original. A `result` on these images and others saves a run. `on_copies` takes longer."""
        paths = (sample.path for sample in self.gate.reference.outcomes.samples)
        loss = self.gate.loss(result.on_paths(paths) if result else self.measure(model))
        if on_copies:
            loss = self.stress.added_to(loss, measure_copies(unsaved_engine(model), self.stress.copies))
        return PrunedModel(model, loss, self._narrowing)

    def images_to_tell(self, trial: PrunedModel) -> int | None:
        """Return about how many images would show that the limit is kept, or None if these already do."""
        measured = trial.loss.by_labels
        if measured.drop + measured.reach <= self.max_drop:
            return None
        # Next to the limit no number of images would do, so this asks for an interval of half of it.
        room = max(self.max_drop - max(measured.drop, 0), self.max_drop / 2, _FINEST_DROP)
        count = len(self.gate.reference.outcomes.samples)
        return int(float(f"{max(count * (measured.reach / room) ** 2, 2 * count):.2g}"))
