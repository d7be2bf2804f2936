"""Freeze, prove, export and run PaddlePaddle YOLOv3-tiny models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolotiny.errors import YolotinyError

if TYPE_CHECKING:
    from yolotiny.importing.survey import read_checkpoint
    from yolotiny.predicting.detections import Detections
    from yolotiny.predicting.predictor import Predictor
    from yolotiny.tasks.compare import compare
    from yolotiny.tasks.diagnose import diagnose
    from yolotiny.tasks.evaluate import evaluate
    from yolotiny.tasks.export import export_model
    from yolotiny.tasks.freeze import freeze
    from yolotiny.tasks.optimize import optimize
    from yolotiny.tasks.slim import slim
    from yolotiny.tasks.verify import verify

__version__ = "0.1.0"

__all__ = [
    "Detections",
    "Predictor",
    "YolotinyError",
    "compare",
    "diagnose",
    "evaluate",
    "export_model",
    "freeze",
    "optimize",
    "read_checkpoint",
    "slim",
    "verify",
]

# Names load on first use, so that a program pays only for the parts it calls.
_HOMES = {
    "Detections": "predicting.detections",
    "Predictor": "predicting.predictor",
    "compare": "tasks.compare",
    "diagnose": "tasks.diagnose",
    "evaluate": "tasks.evaluate",
    "export_model": "tasks.export",
    "slim": "tasks.slim",
    "freeze": "tasks.freeze",
    "optimize": "tasks.optimize",
    "read_checkpoint": "importing.survey",
    "verify": "tasks.verify",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"yolotiny.{_HOMES[name]}"), name)
    if name in ("boxes", "grids", "testing"):
        return import_module(f"yolotiny.{name}")
    raise AttributeError(f"module 'yolotiny' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
