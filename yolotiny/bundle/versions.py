"""The format versions of manifests and training checkpoints, and the migration from each to the next."""

from collections.abc import Mapping
from typing import Any

from yolotiny.errors import YolotinyError, gist
from yolotiny.formats.checkpoint import MALFORMED, Checkpoint
from yolotiny.model.preprocessing import NORMALIZATIONS
from yolotiny.model.settings import Settings
from yolotiny.support.files import PathLike

FORMAT_VERSION = 2


def check_format_version(record: Mapping[str, Any], path: PathLike) -> None:
    """Refuse a record that a later release wrote."""
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise YolotinyError(
            f"{path} has format version {version}, which is newer than this yolotiny reads (up to {FORMAT_VERSION}). "
            "Upgrade yolotiny."
        )


def _from_version_1(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 1 always interpolated linearly, and knew normalisations by name only."""
    steps = record["preprocessing"]
    normalization = NORMALIZATIONS[steps["normalize"]]
    return {
        **record,
        "preprocessing": {**steps, "interpolation": "linear", "mean": normalization.mean, "std": normalization.std},
        "origins": {**record["origins"], "interpolation": record["origins"].get("resize", "assumed")},
        "read_from": {},
        "aliases": {},
        "audit": None,
        "slimmed": None,
    }


def migrated(record: Mapping[str, Any], path: PathLike) -> Mapping[str, Any]:
    """Return a manifest, or the settings in a training checkpoint, in today's layout."""
    check_format_version(record, path)
    return _from_version_1(record) if record["format_version"] == 1 else record


def settings_record(settings: Settings) -> Mapping[str, object]:
    """Return settings as a checkpoint's metadata holds them."""
    return {"format_version": FORMAT_VERSION, **settings.to_json()}


def recorded_settings(checkpoint: Checkpoint) -> Settings | None:
    """Return the settings that a bundle or a training run stored with its weights."""
    if checkpoint.recorded is None:
        return None
    try:
        return Settings.from_json(migrated(checkpoint.recorded, checkpoint.path))
    except MALFORMED as error:
        raise YolotinyError(f"{checkpoint.path} has damaged settings ({gist(error)}). Copy it again.") from error
