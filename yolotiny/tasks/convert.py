"""Write a checkpoint in another format, and select, rename or drop keys on the way."""

import math
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from yolotiny.arguments import as_list, checks_arguments
from yolotiny.arrays import payload
from yolotiny.bundle.versions import recorded_blueprint, settings_record
from yolotiny.errors import CheckFailedError, YolotinyError, log, some
from yolotiny.files.disk import PathLike, write_file
from yolotiny.files.outputs import FolderKind, OutputFile, require_place
from yolotiny.files.text import read_text
from yolotiny.formats.cfg.parsing import parse_cfg
from yolotiny.formats.cfg.writing import beyond_cfg, beyond_darknet, write_cfg
from yolotiny.formats.checkpoint import MismatchError
from yolotiny.formats.kinds import locate
from yolotiny.formats.records import write_record
from yolotiny.formats.tensor_files import safetensors_bytes
from yolotiny.importing.binding import Binding, is_classifier
from yolotiny.importing.checkpoints.by_length import write_darknet
from yolotiny.importing.choices import Choices
from yolotiny.importing.choosing import choose_settings
from yolotiny.importing.scanning import scan
from yolotiny.importing.survey import Role, Survey, survey
from yolotiny.importing.values import not_finite
from yolotiny.results import Result, Table
from yolotiny.string_enum import StringEnum


class CheckpointFormat(StringEnum):
    """The formats that `convert` writes."""

    DARKNET = "darknet"
    PDPARAMS = "pdparams"
    SAFETENSORS = "safetensors"
    FOLDER = "folder"


class Reason(StringEnum):
    """Why a tensor was left out."""

    OPTIMIZER_STATE = "optimizer state"
    NOT_SELECTED = "not selected"
    DROP = "--drop"
    NOT_BACKBONE = "not backbone"
    AFTER_A_GAP = "after a gap"


_SUFFIXES = {
    ".weights": CheckpointFormat.DARKNET,
    ".pdparams": CheckpointFormat.PDPARAMS,
    ".safetensors": CheckpointFormat.SAFETENSORS,
    "": CheckpointFormat.FOLDER,
}
_HEAD_NAME = re.compile(r"(^|[./])(yolo_)?(heads?|output)_?\d*([./]|$)")


@dataclass(frozen=True)
class _KeyEdits:
    """What to do to the keys."""

    select: Sequence[str] = ()
    strip: Sequence[str] = ()
    drop: Sequence[str] = ()
    backbone: bool = False


@dataclass(repr=False)
class Conversion(Result):
    """What was written, and what happened to the keys."""

    format: CheckpointFormat
    written: list[str]
    tensors: int = 0
    renamed: dict[str, str] = field(default_factory=dict)
    # Each name that was left out, with the reason.
    dropped: dict[str, Reason] = field(default_factory=dict)

    def _headline(self) -> str:
        return f"wrote {self.tensors} tensors ({self.format}) to {', '.join(self.written)}"

    def _table(self) -> Table:
        rows = [(old, "renamed", new) for old, new in self.renamed.items()]
        rows += [(name, "dropped", str(reason)) for name, reason in self.dropped.items()]
        return Table(("name", "change", "detail"), rows)


def _has_part(name: str, part: str) -> bool:
    return f".{part.strip('.')}." in f".{name.replace('/', '.')}."


def _edited(found: Survey, edits: _KeyEdits, report: Conversion) -> dict[str, np.ndarray]:
    """Return the arrays that the edits keep, under their new names, and note the rest in `report`."""
    blocks = found.binding.network.head_blocks if found.binding else ()
    heads = {found.mapping[name].name or name for block in blocks for name in block.shapes if name in found.mapping}
    kept: dict[str, np.ndarray] = {}
    origins: dict[str, str] = {}
    entries = list(found.entries())
    for tensor, role in entries:
        name = str(tensor.name)
        is_head = name in heads if found.binding else _HEAD_NAME.search(name)
        if role is Role.OPTIMIZER_STATE:
            report.dropped[name] = Reason.OPTIMIZER_STATE
        elif edits.select and not name.startswith(tuple(edits.select)):
            report.dropped[name] = Reason.NOT_SELECTED
        elif any(_has_part(name, part) for part in edits.drop):
            report.dropped[name] = Reason.DROP
        elif edits.backbone and (is_head or is_classifier(name)):
            report.dropped[name] = Reason.NOT_BACKBONE
        else:
            new = name
            for prefix in edits.strip:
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
    for part in edits.drop:
        if not any(_has_part(name, part) for name in report.dropped):
            log.warning("--drop %s matched nothing: it must equal whole dot-separated parts of a name.", part)
    report.renamed = {old: new for new, old in origins.items() if old != new}
    return kept


_TENSOR_FOLDER = FolderKind("a folder that `convert` made")


def _write_named(
    arrays: dict[str, np.ndarray],
    out: Path,
    kind: CheckpointFormat,
    record: Mapping[str, object] | None,
    overwrite: bool,
) -> None:
    unsafe = [name for name in arrays if re.search(r"[/\\:\0]|^\.", name)]
    if kind is CheckpointFormat.FOLDER and unsafe:
        raise YolotinyError(f"{out} cannot hold a file named {some(unsafe)}. Strip that prefix, or use .pdparams.")
    if kind is CheckpointFormat.FOLDER:
        writing = _TENSOR_FOLDER.writing(out, overwrite=overwrite)
    else:
        writing = OutputFile(out, overwrite).writing()
    with writing as draft:
        if kind is CheckpointFormat.FOLDER:
            for name, array in arrays.items():
                (draft / name).write_bytes(write_record(array))
        elif kind is CheckpointFormat.PDPARAMS:
            draft.write_bytes(pickle.dumps({name: np.array(array) for name, array in arrays.items()}, protocol=4))
        else:
            draft.write_bytes(safetensors_bytes(arrays, record))
        stored = {tensor.name: (tensor.shape, payload(tensor.array)) for tensor in scan(draft).tensors}
        if stored != {name: (array.shape, payload(array)) for name, array in arrays.items()}:
            raise CheckFailedError(f"{out} did not read back as it was written, so it was not kept. Check the disk.")


def _write_darknet(binding: Binding, out: Path, report: Conversion, images_seen: int, overwrite: bool) -> None:
    """Write a Darknet file. The format has no names, so it must end at the first layer that is missing."""
    stored = {name: tensor.name or name for name, tensor in binding.tensors.items()}
    kept = {name: array for name, array in binding.arrays.items() if stored[name] not in report.dropped}
    gap = next((block.index for block in binding.network.live_blocks if block.kernel not in kept), math.inf)
    for block in binding.network.blocks:
        if block.index >= gap:
            report.dropped |= {
                stored[name]: Reason.AFTER_A_GAP for name in block.shapes if kept.pop(name, None) is not None
            }
        elif block.kernel in kept and (lost := [name for name in block.shapes if name not in kept]):
            raise YolotinyError(f"{out} cannot be written without {some(lost)}: Darknet stores whole layers.")
    if not kept:
        raise YolotinyError(f"{out} would be empty: a Darknet file must start with the first layer. Keep it.")
    report.tensors = len(kept)
    report.renamed = {}
    if unknown := beyond_darknet(binding.network):
        log.warning("The cfg of %s uses %s, which yolotiny reads and Darknet does not.", out, some(unknown))
    OutputFile(out, overwrite).write(write_darknet(binding.network, kept, images_seen))


def _needs_cfg(found: Survey, report: Conversion) -> bool:
    """Say whether the tensors alone would lose something: the network, or the anchors that a graph held."""
    if found.binding is None or report.format is CheckpointFormat.DARKNET:
        return found.binding is not None
    whole = set(report.dropped.values()) <= {Reason.OPTIMIZER_STATE}
    has_anchors = found.binding.trace and found.binding.trace.decodes
    # A cfg does not hold a graph's names for the tensors, so it could not find them again.
    named_by_graph = found.binding.network.aliases and found.checkpoint.recorded is None
    needed = found.checkpoint.darknet or has_anchors or not found.binding.network.built_in
    return whole and bool(needed) and not named_by_graph and not beyond_cfg(found.binding.network)


def _cfg_beside(found: Survey, out: Path) -> tuple[Path, str | None]:
    """Return where the cfg goes and its text, or no text if an equal one is there already."""
    assert found.binding is not None
    model = choose_settings(found.binding, found.checkpoint, Choices(), labels_matter=False)
    spec = model.spec
    path = out.with_suffix(".cfg")
    if not path.exists():
        return path, write_cfg(model.network, spec.stated(), [name for name in spec.assumed if name != "labels"])
    if parse_cfg(read_text(path), str(path)).network != model.network:
        raise YolotinyError(f"{path} exists and describes another network, so it is left alone. Choose another --out.")
    return path, None


@checks_arguments
def convert(
    path: PathLike,
    out: PathLike,
    *,
    to: str | None = None,
    arch: PathLike | None = None,
    select: str | Sequence[str] = (),
    strip: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    backbone: bool = False,
    overwrite: bool = False,
) -> Conversion:
    """Write a checkpoint in the format that `to` or the name of `out` asks for, without its optimizer state.

    The arguments are the flags of `yolotiny convert`.
    """
    edits = _KeyEdits(as_list(select), as_list(strip), as_list(drop), backbone)
    target = Path(out)
    suffix = "" if str(out).endswith(os.sep) else target.suffix.lower()
    kind = CheckpointFormat.parse("--to", to) if to else _SUFFIXES.get(suffix)
    if kind is None:
        raise YolotinyError(f"{out} does not name a format. End it in {some(filter(None, _SUFFIXES))}, or add --to.")
    found = survey(path, arch, partial=True)
    checkpoint = found.checkpoint
    report = Conversion(kind, [str(out)])
    checkpoint.require_sound()
    require_place(target, locate(path), checkpoint.path, arch, checkpoint.graph.path if checkpoint.graph else None)
    damaged = isinstance(found.mismatch, MismatchError) and found.mismatch.distance == 0 and found.mismatch.partly
    if found.mismatch and (kind is CheckpointFormat.DARKNET or checkpoint.darknet or checkpoint.nameless or damaged):
        raise found.mismatch
    if found.binding and kind is CheckpointFormat.DARKNET and (unsaid := beyond_cfg(found.binding.network)):
        raise YolotinyError(
            f"{checkpoint.path} has {' and '.join(unsaid)}, which Darknet does not have. "
            "Convert it to .pdparams or .safetensors, or use `yolotiny export`."
        )
    arrays = _edited(found, edits, report)
    if problems := not_finite(arrays, checkpoint.path):
        raise YolotinyError(problems[0])
    report.tensors = len(arrays)
    cfg, cfg_text = _cfg_beside(found, target) if _needs_cfg(found, report) else (target, None)
    if found.binding and kind is CheckpointFormat.DARKNET:
        _write_darknet(found.binding, target, report, checkpoint.images_seen or 0, overwrite)
    else:
        recorded = recorded_blueprint(checkpoint)
        _write_named(
            arrays, target, kind, settings_record(recorded.spec, recorded.network) if recorded else None, overwrite
        )
    if cfg_text:
        write_file(cfg, cfg_text)
        report.written.append(str(cfg))
    return report
