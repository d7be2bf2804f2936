"""What `inspect` reports: the tensors of any checkpoint, and the differences between two."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.arrays import Shape, payload
from yolotiny.bundle.names import MANIFEST, RUN_RECORD
from yolotiny.bundle.versions import recorded_blueprint
from yolotiny.errors import YolotinyError, gist
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import require_place
from yolotiny.formats.checkpoint import Checkpoint, Format, MismatchError, NotLiftedError, Tensor
from yolotiny.formats.kinds import Kind, kind_of, locate
from yolotiny.importing.binding import Binding
from yolotiny.importing.choices import Choices
from yolotiny.importing.choosing import choose_settings
from yolotiny.importing.survey import Role, Survey, survey
from yolotiny.importing.values import not_finite
from yolotiny.results import Result, Table
from yolotiny.spec.heads.anchors import Anchors

if TYPE_CHECKING:
    from yolotiny.formats.onnx.graphs import OnnxSummary


@dataclass(frozen=True)
class TensorRow:
    """One tensor. The statistics cover its finite values, and are None if it has none."""

    name: str
    role: Role
    shape: Shape
    dtype: str
    payload_bytes: int
    stored_bytes: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    values: object = None


@dataclass(frozen=True)
class HeadRow:
    stride: int
    anchors: Anchors
    kind: str
    formula: str


@dataclass(frozen=True)
class NetworkSummary:
    """The network that a checkpoint fits."""

    name: str
    classes: int
    size: tuple[int, int]
    flops: int
    heads: list[HeadRow]
    unread_layers: list[str]
    # For an ONNX model from another tool.
    family: str | None


@dataclass(frozen=True)
class Totals:
    tensors: int
    values: int
    payload_bytes: int
    stored_bytes: int


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    """All that `inspect` says about a checkpoint."""

    path: str
    format: Format
    architecture: NetworkSummary | None
    settings: dict[str, str | list[str]] | None
    tensors: list[TensorRow]
    totals: Totals
    problems: list[str]
    notes: list[str]
    # What an ONNX model from another tool says about itself, whether or not it can be frozen.
    onnx: "OnnxSummary | None"

    def _headline(self) -> str:
        network = self.architecture
        fit = f"fits {network.name} with {network.classes} classes" if network else "fits no known network"
        health = f"{len(self.problems)} problems, first: {gist(self.problems[0])}" if self.problems else "no problems"
        return f"{self.path} ({self.format}) has {self.totals.tensors:,} tensors and {fit}; {health}"

    def _table(self) -> Table:
        return Table.of(TensorRow, self.tensors, without=["values"])

    def to_json(self) -> dict[str, Any]:
        """Return plain data, in which a tensor has `values` only if they were asked for."""
        rows = [
            {key: value for key, value in vars(row).items() if key != "values" or value is not None}
            for row in self.tensors
        ]
        return {**asdict(replace(self, tensors=[])), "tensors": rows}


@dataclass(frozen=True)
class ChangedTensor:
    name: str
    detail: str


@dataclass(frozen=True, repr=False)
class CheckpointDiff(Result):
    """How two checkpoints differ."""

    same: int
    changed: list[ChangedTensor]
    only_in_first: list[str]
    only_in_second: list[str]
    problems: list[str]

    def _headline(self) -> str:
        return f"{self.same} tensors are identical; {len(self._table().rows)} differ"

    def _table(self) -> Table:
        rows = [(change.name, change.detail) for change in self.changed]
        rows += [(name, "only in the first") for name in self.only_in_first]
        rows += [(name, "only in the second") for name in self.only_in_second]
        return Table(("name", "difference"), sorted(rows))

    def to_json(self) -> dict[str, Any]:
        """Return what `inspect --diff --json` prints."""
        return asdict(self)


def _statistics(array: np.ndarray) -> tuple[float | None, float | None, float | None, float | None]:
    """Return the least, the greatest, the mean and the standard deviation of the finite values."""
    finite = np.isfinite(array)
    values = (array if finite.all() else array[finite]).real
    if not values.size:
        return None, None, None, None
    with np.errstate(all="ignore"):
        found = values.min(), values.max(), values.mean(dtype=float), values.std(dtype=float)
    least, greatest, mean, std = (float(value) if np.isfinite(value) else None for value in found)
    return least, greatest, mean, std


def _row(tensor: Tensor, role: Role, with_values: bool) -> TensorRow:
    # JSON has no NaN.
    values = np.where(np.isfinite(tensor.array), tensor.array.real, np.array(None)).tolist() if with_values else None
    sizes = tensor.payload_bytes, tensor.stored_bytes
    return TensorRow(str(tensor.name), role, tensor.shape, tensor.dtype, *sizes, *_statistics(tensor.array), values)


def _architecture(binding: Binding, checkpoint: Checkpoint) -> NetworkSummary:
    network = binding.network
    size = binding.architecture.stated.size
    if size is None or binding.trace:
        model = choose_settings(binding, checkpoint, Choices(), labels_matter=False)
        network = model.network
        size = model.spec.size
    heads = [
        HeadRow(head.stride, head.layer.runner_facts().get("anchors", ()), head.layer.title, head.layer.formula)
        for head in network.heads
    ]
    unread = [block.name for block in network.unread_blocks]
    architecture = binding.architecture
    family = architecture.family.name if architecture.family and architecture.is_onnx else None
    return NetworkSummary(network.name, network.classes, size, network.flops(*size), heads, unread, family or None)


def _claims_to_be_detector(found: Survey, arch: PathLike | None) -> bool:
    """Say whether a mismatch is a problem. Another kind of model is not at fault for being one."""
    checkpoint = found.checkpoint
    mismatch = found.mismatch
    if arch or checkpoint.darknet or checkpoint.cfg:
        return True
    return isinstance(mismatch, MismatchError) and len(mismatch.partly) > max(2 * mismatch.distance, 12)


def list_checkpoint(path: PathLike, arch: PathLike | None = None, *, values: bool = False) -> Inspection:
    """List any checkpoint's tensors, the network that it fits, and its problems."""
    found = survey(path, arch)
    checkpoint = found.checkpoint
    entries = sorted(found.entries(), key=lambda entry: str(entry[0].name))
    problems = list(checkpoint.problems)
    notes = list(checkpoint.notes)
    if found.mismatch and _claims_to_be_detector(found, arch):
        problems.append(str(found.mismatch))
    elif isinstance(found.mismatch, NotLiftedError) and checkpoint.onnx:
        notes.append(
            f"Its layers cannot be read: {found.mismatch.cause}. If it ends in boxes, `freeze` keeps its graph."
        )
    elif found.mismatch and (checkpoint.graph or checkpoint.onnx or checkpoint.own_graph):
        notes.append(str(found.mismatch))
    elif found.mismatch:
        notes.append("It fits no built-in network. If it is a YOLO, --arch with its cfg says what differs.")
    if not problems:
        used = {str(tensor.name): tensor.array for tensor, role in entries if role in (Role.PARAMETER, Role.STATISTIC)}
        problems += not_finite(used, checkpoint.path)
    recorded = recorded_blueprint(checkpoint) if found.binding else None
    tensors = [tensor for tensor, _ in entries]
    return Inspection(
        path=checkpoint.path,
        format=checkpoint.format,
        architecture=_architecture(found.binding, checkpoint) if found.binding else None,
        settings={"labels": list(recorded.spec.labels), **recorded.spec.spelled()} if recorded else None,
        tensors=[_row(tensor, role, values) for tensor, role in entries],
        totals=Totals(
            tensors=len(tensors),
            values=sum(tensor.array.size for tensor in tensors),
            payload_bytes=sum(tensor.payload_bytes for tensor in tensors),
            stored_bytes=sum(tensor.stored_bytes for tensor in tensors),
        ),
        problems=problems,
        notes=notes,
        onnx=checkpoint.onnx.summary if checkpoint.onnx else None,
    )


def protect_checkpoints(target: PathLike, *sources: PathLike | None) -> None:
    """Refuse to write a report over any part of a model, whether or not that file was named."""
    for path in (locate(source) for source in sources if source is not None):
        require_place(target, path, path / MANIFEST, path / RUN_RECORD, path.with_suffix(".cfg") if path.name else None)
    if kind_of(Path(target)) not in (Kind.ABSENT, Kind.UNKNOWN, Kind.EMPTY, Kind.STUB):
        raise YolotinyError(
            f"{target} is a model file or an image, which a report must not overwrite. Choose another path."
        )


def _difference(first: Tensor, second: Tensor) -> str | None:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return f"{first.dtype} {list(first.shape)} against {second.dtype} {list(second.shape)}"
    if payload(first.array) == payload(second.array):
        return None
    with np.errstate(all="ignore"):
        gaps = np.abs(first.array.real.astype(float) - second.array.real)
    return f"{np.count_nonzero(gaps):,} of {gaps.size:,} values differ, by up to {gaps.max():.3g}"


def _compare_checkpoints(first: PathLike, second: PathLike, arch: PathLike | None = None) -> CheckpointDiff:
    """Compare two checkpoints: by their places in the network if both fit one, or else by their own names."""
    surveys = [survey(path, arch) for path in (first, second)]
    if all(one.binding for one in surveys):
        ours, theirs = (one.mapping for one in surveys)
    else:
        ours, theirs = ({str(tensor.name): tensor for tensor, _ in one.entries()} for one in surveys)
    shared = sorted(ours.keys() & theirs.keys())
    changed = [ChangedTensor(name, detail) for name in shared if (detail := _difference(ours[name], theirs[name]))]
    problems = [problem for one in surveys for problem in one.checkpoint.problems]
    problems += [str(one.mismatch) for one in surveys if one.mismatch and one.checkpoint.darknet]
    return CheckpointDiff(
        same=len(shared) - len(changed),
        changed=changed,
        only_in_first=sorted(ours.keys() - theirs.keys()),
        only_in_second=sorted(theirs.keys() - ours.keys()),
        problems=problems,
    )


@overload
def inspect(path: PathLike, *, arch: PathLike | None = None, values: bool = False, diff: None = None) -> Inspection: ...


@overload
def inspect(
    path: PathLike, *, arch: PathLike | None = None, values: bool = False, diff: PathLike
) -> CheckpointDiff: ...


@checks_arguments
def inspect(
    path: PathLike, *, arch: PathLike | None = None, values: bool = False, diff: PathLike | None = None
) -> Inspection | CheckpointDiff:
    """List a checkpoint's tensors and the network that it fits, or with `diff` how another checkpoint differs.

    A damaged checkpoint is listed as far as it goes, and `problems` says what is wrong with it.
    The arguments are the flags of `yolotiny inspect`.
    """
    return list_checkpoint(path, arch, values=values) if diff is None else _compare_checkpoints(path, diff, arch)
