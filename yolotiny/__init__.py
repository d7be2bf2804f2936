"""Freeze, prove, export and run PaddlePaddle YOLOv3-tiny models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolotiny.errors import YolotinyError

if TYPE_CHECKING:
    from yolotiny.checkpoints.arrays import read_checkpoint
    from yolotiny.checks.diagnosis import diagnose
    from yolotiny.checks.evaluation import evaluate
    from yolotiny.checks.optimization import optimize
    from yolotiny.checks.verification import verify
    from yolotiny.freezing.pipeline import freeze
    from yolotiny.runtime.detections import Detections
    from yolotiny.runtime.predictor import Predictor

__version__ = "0.1.0"

__all__ = [
    "Detections",
    "Predictor",
    "YolotinyError",
    "diagnose",
    "evaluate",
    "freeze",
    "optimize",
    "read_checkpoint",
    "verify",
]

# Names load on first use, so that a program pays only for the parts it calls.
_HOMES = {
    "Detections": "runtime.detections",
    "Predictor": "runtime.predictor",
    "diagnose": "checks.diagnosis",
    "evaluate": "checks.evaluation",
    "freeze": "freezing.pipeline",
    "optimize": "checks.optimization",
    "read_checkpoint": "checkpoints.arrays",
    "verify": "checks.verification",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"yolotiny.{_HOMES[name]}"), name)
    if name in ("boxes", "grids", "testing"):
        return import_module(f"yolotiny.{name}")
    raise AttributeError(f"module 'yolotiny' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
