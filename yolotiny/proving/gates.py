"""The checks that a team asks for: the source, accuracy, a baseline, and budgets."""

import statistics
from dataclasses import dataclass
from functools import cached_property

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import ONNX_MODEL, PADDLE_PARAMETERS, TensorEntry
from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import CheckFailedError, some
from yolotiny.importing.binding import bind
from yolotiny.importing.scanning import scan
from yolotiny.measuring.timing import latencies_ms, sample_images
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.support.files import PathLike
from yolotiny.tasks.evaluate import for_scoring, measure

_LATENCY_RUNS = 30


def _require(holds: bool, detail: str) -> str:
    if not holds:
        raise CheckFailedError(detail)
    return detail


@dataclass
class Gates:
    bundle: Bundle
    dataset: Dataset | None
    device: str | int

    @cached_property
    def engine(self) -> Engine:
        """As it would be deployed: in the precision that `auto` picks."""
        return Engine(self.bundle, EngineChoices(device=self.device))

    @cached_property
    def ap50(self) -> float:
        assert self.dataset is not None
        settings = self.bundle.manifest.settings
        return measure(self.engine, self.dataset.matched(settings.labels), for_scoring(settings))[0].ap50

    def source(self, weights: PathLike) -> str:
        manifest = self.bundle.manifest
        arrays = bind(manifest.settings.network, scan(weights)).live
        wrong = [entry.name for entry in manifest.tensors if TensorEntry.of(entry.name, arrays[entry.name]) != entry]
        _require(
            not wrong,
            f"{self.bundle.path} was not frozen from {weights}: {len(wrong)} parameters differ: {some(wrong, 3)}.",
        )
        return f"{len(arrays)} parameters equal {weights} bit for bit"

    def accuracy(self, floor: float) -> str:
        return _require(
            self.ap50 >= floor, f"AP50 {self.ap50:.4f} in {self.engine.plan.precision}; the floor is {floor:g}"
        )

    def baseline(self, other: Bundle, max_drop: float) -> str:
        ours = self.bundle.manifest
        theirs = other.manifest
        if self.dataset is None:
            same = ours.tensors == theirs.tensors and ours.settings == theirs.settings
            _require(
                same, f"its weights or settings differ from {other.path}'s. Give --data to compare their accuracy."
            )
            return f"the same weights and settings as {other.path}"
        before = Gates(other, self.dataset, self.device).ap50
        detail = f"AP50 {self.ap50:.4f} against {before:.4f} for {other.path}; it may drop by {max_drop:g}"
        return _require(before - self.ap50 <= max_drop, detail)

    def size(self, budget_mb: float) -> str:
        entries = self.bundle.manifest.files
        names = [ONNX_MODEL] if ONNX_MODEL in entries else [self.bundle.paddle_graph or "", PADDLE_PARAMETERS]
        size = sum(entries[name].bytes for name in names) / 1e6
        return _require(size <= budget_mb, f"{' + '.join(names)}: {size:.2f} MB; the budget is {budget_mb:g}")

    def latency(self, budget_ms: float) -> str:
        paths = [sample.path for sample in self.dataset.samples] if self.dataset else sample_images(None)
        median = statistics.median(latencies_ms(self.engine, paths, _LATENCY_RUNS))
        plan = self.engine.plan
        return _require(
            median <= budget_ms,
            f"median {median:.1f} ms on {plan.backend} in {plan.precision}; the budget is {budget_ms:g}",
        )
