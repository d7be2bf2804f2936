"""Write a checkpoint in another format, with optional surgery on its keys."""

import json
import math
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import CheckFailedError, YolotinyError, choose, log, some
from yolotiny.formats.checkpoint import MisfitError
from yolotiny.formats.records import write_record
from yolotiny.formats.tensor_files import RECORD_KEY, payload, values_sha256
from yolotiny.importing.binding import Weights, is_classifier
from yolotiny.importing.by_length import write_darknet
from yolotiny.importing.loading import FORMAT_VERSION, Choices, choose_settings, recorded_settings
from yolotiny.importing.scanning import locate, scan
from yolotiny.importing.survey import OPTIMIZER_STATE, Survey, survey
from yolotiny.importing.values import not_finite
from yolotiny.model.cfg import parse_cfg, write_cfg
from yolotiny.support.files import PathLike, protect_inputs, replacing, require_empty, write_file
from yolotiny.support.text import read_text

FORMATS = ("darknet", "pdparams", "safetensors", "folder")
_SUFFIXES = {".weights": "darknet", ".pdparams": "pdparams", ".safetensors": "safetensors", "": "folder"}
_HEAD_NAME = re.compile(r"(^|[./])(yolo_)?(heads?|output)_?\d*([./]|$)")


@dataclass(frozen=True)
class Surgery:
    select: Sequence[str] = ()
    strip: Sequence[str] = ()
    drop: Sequence[str] = ()
    backbone: bool = False


@dataclass
class Conversion:
    format: str
    written: list[str]
    tensors: int = 0
    renamed: dict[str, str] = field(default_factory=dict)
    # Each name that was left out, with the reason.
    dropped: dict[str, str] = field(default_factory=dict)


def safetensors_bytes(arrays: Mapping[str, np.ndarray], record: dict[str, Any] | None) -> bytes:
    from safetensors.numpy import save

    plain = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    if record is None:
        return save(plain)
    sealed = {"format_version": FORMAT_VERSION, **record, "values_sha256": values_sha256(plain)}
    return save(plain, {RECORD_KEY: json.dumps(sealed)})


def _has_part(name: str, part: str) -> bool:
    return f".{part.strip('.')}." in f".{name.replace('/', '.')}."


def _operate(found: Survey, surgery: Surgery, report: Conversion) -> dict[str, np.ndarray]:
    blocks = found.weights.network.head_blocks if found.weights else ()
    heads = {found.reading[name].name or name for block in blocks for name in block.shapes if name in found.reading}
    kept: dict[str, np.ndarray] = {}
    origins: dict[str, str] = {}
    entries = list(found.entries())
    for tensor, role in entries:
        name = str(tensor.name)
        is_head = name in heads if found.weights else _HEAD_NAME.search(name)
        if role == OPTIMIZER_STATE:
            report.dropped[name] = OPTIMIZER_STATE
        elif surgery.select and not name.startswith(tuple(surgery.select)):
            report.dropped[name] = "not selected"
        elif any(_has_part(name, part) for part in surgery.drop):
            report.dropped[name] = "--drop"
        elif surgery.backbone and (is_head or is_classifier(name)):
            report.dropped[name] = "not backbone"
        else:
            new = name
            for prefix in surgery.strip:
                new = new[len(prefix) :].lstrip("./") if new.startswith(prefix) else new
            if not new or new in kept:
                clash = f"would make {origins[new]} and {name} collide as {new}" if new else f"leaves {name} no name"
                raise YolotinyError(f"{found.checkpoint.path}: --strip {clash}. Narrow it with --select or --drop.")
            kept[new] = tensor.array
            origins[new] = name
    if not kept:
        raise YolotinyError(
            f"Nothing of {found.checkpoint.path} is left: the result would be empty. Its names are like "
            f"{some((tensor.name for tensor, _ in entries), 3)}; prefixes match at the start."
        )
    for part in surgery.drop:
        if not any(_has_part(name, part) for name in report.dropped):
            log.warning("--drop %s matched nothing: it must equal whole dot-separated parts of a name.", part)
    report.renamed = {old: new for new, old in origins.items() if old != new}
    return kept


def _write_named(arrays: dict[str, np.ndarray], out: Path, kind: str, record: dict[str, Any] | None) -> None:
    if kind == "folder":
        require_empty(out)
        if unsafe := [name for name in arrays if re.search(r"[/\\:\0]|^\.", name)]:
            raise YolotinyError(f"{out} cannot hold a file named {some(unsafe)}. Strip that prefix, or use .pdparams.")
    with replacing(out, folder=kind == "folder") as draft:
        if kind == "folder":
            for name, array in arrays.items():
                (draft / name).write_bytes(write_record(array))
        elif kind == "pdparams":
            draft.write_bytes(pickle.dumps({name: np.array(array) for name, array in arrays.items()}, protocol=4))
        else:
            draft.write_bytes(safetensors_bytes(arrays, record))
        stored = {tensor.name: (tensor.shape, payload(tensor.array)) for tensor in scan(draft).tensors}
        if stored != {name: (array.shape, payload(array)) for name, array in arrays.items()}:
            raise CheckFailedError(f"{out} did not read back as it was written, so it was not kept. Check the disk.")


def _write_darknet(weights: Weights, out: Path, report: Conversion) -> None:
    """The format has no names, so it must end at the first layer that is missing."""
    stored = {name: tensor.name or name for name, tensor in weights.tensors.items()}
    kept = {name: array for name, array in weights.arrays.items() if stored[name] not in report.dropped}
    gap = next((block.index for block in weights.network.live_blocks if block.kernel not in kept), math.inf)
    for block in weights.network.blocks:
        if block.index >= gap:
            report.dropped |= {stored[name]: "after a gap" for name in block.shapes if kept.pop(name, None) is not None}
        elif block.kernel in kept and (lost := [name for name in block.shapes if name not in kept]):
            raise YolotinyError(f"{out} cannot be written without {some(lost)}: Darknet stores whole layers.")
    if not kept:
        raise YolotinyError(f"{out} would be empty: a Darknet file must start with the first layer. Keep it.")
    report.tensors = len(kept)
    report.renamed = {}
    write_file(out, write_darknet(weights.network, kept))


def _needs_cfg(found: Survey, report: Conversion) -> bool:
    """Whether the tensors alone would lose something: the network, or the anchors that a graph held."""
    if found.weights is None or report.format == "darknet":
        return found.weights is not None
    whole = set(report.dropped.values()) <= {OPTIMIZER_STATE}
    return whole and bool(
        found.checkpoint.darknet or found.weights.graph.decoders or not found.weights.network.built_in
    )


def _cfg_beside(found: Survey, out: Path) -> tuple[Path, str | None]:
    """The cfg to put beside `out`; no text if an equal one is there already."""
    assert found.weights is not None
    settings = choose_settings(found.weights, found.checkpoint, Choices(), "read")
    stated = {name: value for name, value in settings.spelled().items() if name not in ("size", "anchors", "masks")}
    network = replace(settings.network, size=settings.size, stated=stated)
    path = out.with_suffix(".cfg")
    if not path.exists():
        return path, write_cfg(network)
    if parse_cfg(read_text(path), str(path)) != network:
        raise YolotinyError(f"{path} exists and describes another network. Remove it, or choose another --out.")
    return path, None


def convert(
    source: PathLike, out: PathLike, surgery: Surgery, *, arch: PathLike | None = None, to: str | None = None
) -> Conversion:
    target = Path(out)
    kind = (
        choose("--to", to, FORMATS) if to else _SUFFIXES.get("" if str(out).endswith(os.sep) else target.suffix.lower())
    )
    if kind is None:
        raise YolotinyError(f"{out} does not name a format. End it in {some(filter(None, _SUFFIXES))}, or add --to.")
    found = survey(source, arch, partial=True)
    checkpoint = found.checkpoint
    report = Conversion(kind, [str(out)])
    checkpoint.require_sound()
    protect_inputs(target, locate(source), checkpoint.path, arch, checkpoint.graph.path if checkpoint.graph else None)
    damaged = isinstance(found.misfit, MisfitError) and found.misfit.distance == 0 and found.misfit.partly
    if found.misfit and (kind == "darknet" or checkpoint.darknet or checkpoint.nameless or damaged):
        raise found.misfit
    arrays = _operate(found, surgery, report)
    if problems := not_finite(arrays, checkpoint.path):
        raise YolotinyError(problems[0])
    report.tensors = len(arrays)
    cfg, cfg_text = _cfg_beside(found, target) if _needs_cfg(found, report) else (target, None)
    if found.weights and kind == "darknet":
        _write_darknet(found.weights, target, report)
    else:
        recorded = recorded_settings(checkpoint)
        _write_named(arrays, target, kind, recorded.to_json() if recorded else None)
    if cfg_text:
        write_file(cfg, cfg_text)
        report.written.append(str(cfg))
    return report
