"""Freeze, verify, export and run YOLOv3-tiny and other small detectors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolotiny.errors import YolotinyError
from yolotiny.version import __version__ as __version__

if TYPE_CHECKING:
    from yolotiny import boxes as boxes
    from yolotiny import grids as grids
    from yolotiny import testing as testing
    from yolotiny.importing.survey import read_checkpoint
    from yolotiny.measuring.outcome_table import OutcomeTable
    from yolotiny.predicting.detections import Detections
    from yolotiny.predicting.predictor import Predictor
    from yolotiny.tasks.bench import Benchmark, bench
    from yolotiny.tasks.compare import Comparison, compare
    from yolotiny.tasks.convert import Conversion, convert
    from yolotiny.tasks.diagnose import Diagnosis, diagnose
    from yolotiny.tasks.evaluate import Evaluation, evaluate
    from yolotiny.tasks.export import Exported, export_model
    from yolotiny.tasks.freeze import Frozen, freeze
    from yolotiny.tasks.inspect import CheckpointDiff, Inspection, inspect
    from yolotiny.tasks.optimize import Optimization, optimize
    from yolotiny.tasks.slim import SlimResult, slim
    from yolotiny.tasks.train import TrainingRun, train
    from yolotiny.tasks.verify import verify
    from yolotiny.verifying.checks import Check
    from yolotiny.verifying.reports import Verdict


__all__ = [
    "Benchmark",
    "Check",
    "CheckpointDiff",
    "Comparison",
    "Conversion",
    "Detections",
    "Diagnosis",
    "Evaluation",
    "Exported",
    "Frozen",
    "Inspection",
    "Optimization",
    "OutcomeTable",
    "Predictor",
    "SlimResult",
    "TrainingRun",
    "Verdict",
    "YolotinyError",
    "bench",
    "compare",
    "convert",
    "diagnose",
    "evaluate",
    "export_model",
    "freeze",
    "inspect",
    "optimize",
    "read_checkpoint",
    "slim",
    "train",
    "verify",
]

# Names load on first use, so that a program pays only for the parts it calls.
_HOMES = {
    "Benchmark": "tasks.bench",
    "Check": "verifying.checks",
    "CheckpointDiff": "tasks.inspect",
    "Comparison": "tasks.compare",
    "Conversion": "tasks.convert",
    "Detections": "predicting.detections",
    "Diagnosis": "tasks.diagnose",
    "Evaluation": "tasks.evaluate",
    "Exported": "tasks.export",
    "Frozen": "tasks.freeze",
    "Inspection": "tasks.inspect",
    "Optimization": "tasks.optimize",
    "OutcomeTable": "measuring.outcome_table",
    "Predictor": "predicting.predictor",
    "SlimResult": "tasks.slim",
    "TrainingRun": "tasks.train",
    "Verdict": "verifying.reports",
    "bench": "tasks.bench",
    "compare": "tasks.compare",
    "convert": "tasks.convert",
    "diagnose": "tasks.diagnose",
    "evaluate": "tasks.evaluate",
    "export_model": "tasks.export",
    "freeze": "tasks.freeze",
    "inspect": "tasks.inspect",
    "optimize": "tasks.optimize",
    "read_checkpoint": "importing.survey",
    "slim": "tasks.slim",
    "train": "tasks.train",
    "verify": "tasks.verify",
}

# Hidden from type checkers, which would otherwise let any misspelled name pass.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"yolotiny.{_HOMES[name]}"), name)
        if name in ("boxes", "grids", "testing"):
            return import_module(f"yolotiny.{name}")
        raise AttributeError(f"module 'yolotiny' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
