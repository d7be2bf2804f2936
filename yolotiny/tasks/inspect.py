"""What `inspect` reports: the tensors of any checkpoint, and the differences between two."""

from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import MisfitError, Tensor
from yolotiny.formats.tensor_files import payload
from yolotiny.importing.loading import recorded_settings
from yolotiny.importing.scanning import MANIFEST, RUN_RECORD, kind_of, locate
from yolotiny.importing.survey import Survey, survey
from yolotiny.importing.values import not_finite
from yolotiny.model.network import Network
from yolotiny.support.files import PathLike, protect_inputs


def _statistics(array: np.ndarray) -> dict[str, float | None]:
    finite = np.isfinite(array)
    values = (array if finite.all() else array[finite]).real
    if not values.size:
        return dict.fromkeys(("min", "max", "mean", "std"))
    with np.errstate(all="ignore"):
        found = {
            "min": values.min(),
            "max": values.max(),
            "mean": values.mean(dtype=float),
            "std": values.std(dtype=float),
        }
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def _row(tensor: Tensor, role: str, values: bool) -> dict[str, Any]:
    row = {
        "name": tensor.name,
        "role": role,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "payload_bytes": tensor.payload_bytes,
        "stored_bytes": tensor.stored_bytes,
        **_statistics(tensor.array),
    }
    if values:  # JSON has no NaN.
        row["values"] = np.where(np.isfinite(tensor.array), tensor.array.real, np.array(None)).tolist()
    return row


def _architecture(network: Network) -> dict[str, Any]:
    return {
        "name": network.name,
        "classes": network.classes,
        "size": list(network.size),
        "flops": network.flops(*network.size),
        "heads": [
            {"stride": head.stride, "anchors": [list(anchor) for anchor in head.anchors]} for head in network.heads
        ],
        "unread_layers": [block.name for block in network.unread_blocks],
    }


def _claims_to_be_detector(found: Survey, arch: PathLike | None) -> bool:
    """Another kind of model is not at fault for being one."""
    checkpoint = found.checkpoint
    misfit = found.misfit
    if arch or checkpoint.darknet or checkpoint.cfg:
        return True
    return isinstance(misfit, MisfitError) and len(misfit.partly) > max(2 * misfit.distance, 12)


def list_checkpoint(path: PathLike, arch: PathLike | None = None, *, values: bool = False) -> dict[str, Any]:
    found = survey(path, arch)
    checkpoint = found.checkpoint
    entries = sorted(found.entries(), key=lambda entry: str(entry[0].name))
    problems = list(checkpoint.problems)
    notes = list(checkpoint.notes)
    if found.misfit and _claims_to_be_detector(found, arch):
        problems.append(str(found.misfit))
    elif found.misfit:
        notes.append("It fits no built-in network. If it is a YOLO, --arch with its cfg says what differs.")
    if not problems:
        arrays = {str(tensor.name): tensor.array for tensor, role in entries if role in ("parameter", "statistic")}
        problems += not_finite(arrays, checkpoint.path)
    recorded = recorded_settings(checkpoint) if found.weights else None
    return {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "architecture": _architecture(found.weights.network) if found.weights else None,
        "settings": recorded and {"labels": list(recorded.labels), **recorded.spelled()},
        "tensors": [_row(tensor, role, values) for tensor, role in entries],
        "totals": {
            "tensors": len(entries),
            "values": sum(tensor.array.size for tensor, _ in entries),
            "payload_bytes": sum(tensor.payload_bytes for tensor, _ in entries),
            "stored_bytes": sum(tensor.stored_bytes for tensor, _ in entries),
        },
        "problems": problems,
        "notes": notes,
    }


def protect_checkpoints(target: PathLike, *sources: PathLike | None) -> None:
    """Refuse to write a report over any part of a model, whether or not that file was named."""
    for path in (locate(source) for source in sources if source is not None):
        protect_inputs(
            target, path, path / MANIFEST, path / RUN_RECORD, path.with_suffix(".cfg") if path.name else None
        )
    if kind_of(Path(target)) not in ("absent", "unknown", "empty"):
        raise YolotinyError(
            f"{target} is a model file or a picture, which a report must not overwrite. Choose another path."
        )


def _difference(first: Tensor, second: Tensor) -> str | None:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return f"{first.dtype} {list(first.shape)} against {second.dtype} {list(second.shape)}"
    if payload(first.array) == payload(second.array):
        return None
    with np.errstate(all="ignore"):
        gaps = np.abs(first.array.real.astype(float) - second.array.real)
    return f"{np.count_nonzero(gaps):,} of {gaps.size:,} values differ, by up to {gaps.max():.3g}"


def compare_checkpoints(first: PathLike, second: PathLike, arch: PathLike | None = None) -> dict[str, Any]:
    """Two checkpoints that both bind are compared by their places in the network, whatever their own names."""
    surveys = [survey(path, arch) for path in (first, second)]
    if all(one.weights for one in surveys):
        ours, theirs = (one.reading for one in surveys)
    else:
        ours, theirs = ({str(tensor.name): tensor for tensor, _ in one.entries()} for one in surveys)
    shared = sorted(ours.keys() & theirs.keys())
    changed = [{"name": name, "detail": detail} for name in shared if (detail := _difference(ours[name], theirs[name]))]
    return {
        "same": len(shared) - len(changed),
        "changed": changed,
        "only_in_first": sorted(ours.keys() - theirs.keys()),
        "only_in_second": sorted(theirs.keys() - ours.keys()),
        "problems": [
            *(problem for one in surveys for problem in one.checkpoint.problems),
            *(str(one.misfit) for one in surveys if one.misfit and one.checkpoint.darknet),
        ],
    }
