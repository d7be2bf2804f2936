"""Open a model by its path: a bundle, or an export folder."""

from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.exporting.targets.export_folder import ExportFolder, is_export, open_export
from yolotiny.exporting.targets.target import Outputs
from yolotiny.files.disk import PathLike
from yolotiny.predicting.box_engine import BoxEngine
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.predicting.file_engine import export_engine

Runnable = Bundle | ExportFolder


def open_runnable(path: PathLike) -> Runnable:
    """Read a model's record, without loading the model."""
    return open_export(path) if is_export(path) else open_bundle(path).require_sealed()


def load_engine(model: Runnable, choices: EngineChoices) -> BoxEngine:
    return Engine(model, choices) if isinstance(model, Bundle) else export_engine(model, choices)


def built_in_score(model: Runnable) -> float:
    """Return the score at which a model's own graph drops boxes, so that no lower threshold can show them."""
    return model.spec.lowest_score if isinstance(model, ExportFolder) and model.outputs is Outputs.BOXES else 0


def weight_hashes(model: Runnable) -> list[str]:
    """Return hashes that change whenever a model's weights do."""
    if isinstance(model, Bundle):
        return [entry.sha256 for entry in model.manifest.tensors]
    return [model.files[name].sha256 for name in model.model_files]
