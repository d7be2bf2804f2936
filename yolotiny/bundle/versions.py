"""The format versions of manifests and training checkpoints, and the migration from each to the next."""

from collections.abc import Mapping
from typing import Any

from yolotiny.bundle.records import layer_record, settings_from_plain, settings_to_plain
from yolotiny.errors import NoNetworkError, YolotinyError, gist
from yolotiny.files.disk import PathLike
from yolotiny.formats.cfg.parsing import parse_cfg
from yolotiny.formats.checkpoint import MALFORMED, Checkpoint
from yolotiny.network.model import Blueprint
from yolotiny.network.network import Network
from yolotiny.spec.preprocessing import NORMALIZATIONS
from yolotiny.spec.spec import Spec

FORMAT_VERSION = 4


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


def _from_version_2(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 2 stored its layers as a cfg, had only anchor heads, and clipped boxes after NMS."""
    try:
        network = parse_cfg(record["network"], str(record["architecture"])).network
    except YolotinyError as error:
        raise ValueError(str(error)) from error
    origins = record["origins"]
    # A graph that did not state its anchors did not state its formula either.
    was_assumed = origins.get("arch") == "read" and origins.get("anchors") == "assumed"
    formula_origin = "inferred" if origins.get("arch") == "inferred" else "read"
    return {
        **record,
        "formula": network.layout.formula,
        "clip_before_nms": False,
        "origins": {**origins, "formula": "assumed" if was_assumed else formula_origin},
        "planes": network.planes,
        "layers": [layer_record(layer) for layer in network.layers],
    }


def _from_version_3(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Every model of version 3 had a network, and pruning recorded only the drop that it had measured."""
    if slimmed := record.get("slimmed"):
        slimmed = {**slimmed, "spent": {"ap50": max(slimmed["ap50_before"] - slimmed["ap50_after"], 0)}}
    return {**record, "without_network": None, "slimmed": slimmed}


def migrated(record: Mapping[str, Any], path: PathLike) -> Mapping[str, Any]:
    """Return a manifest, or the settings in a training checkpoint, in today's layout."""
    check_format_version(record, path)
    for version, migrate in enumerate((_from_version_1, _from_version_2, _from_version_3), 1):
        if record["format_version"] <= version:
            record = migrate(record)
    return record


def settings_record(spec: Spec, network: Network | None = None) -> Mapping[str, object]:
    """Return settings as a checkpoint's metadata holds them."""
    return {"format_version": FORMAT_VERSION, **settings_to_plain(spec, network)}


def recorded_blueprint(checkpoint: Checkpoint) -> Blueprint | None:
    """Return the network and the spec that a bundle or a training run stored with its weights."""
    if checkpoint.recorded is None:
        return None
    try:
        record = migrated(checkpoint.recorded, checkpoint.path)
        spec, network = settings_from_plain(record)
        if network is None:
            raise NoNetworkError(checkpoint.path, record["without_network"])
    except MALFORMED as error:
        raise YolotinyError(f"{checkpoint.path} has damaged settings ({gist(error)}). Copy it again.") from error
    return Blueprint(spec, network)
