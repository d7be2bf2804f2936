"""Tensors as a file holds them."""

import re
import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import Buffer
from yolotiny.formats.darknet import images_seen
from yolotiny.formats.programs import Graph
from yolotiny.string_enum import StringEnum

if TYPE_CHECKING:
    from yolotiny.formats.onnx.graphs import OnnxGraph

MAX_CHECKPOINT_BYTES = 2 << 30
MAX_TENSORS = 50_000
COPY_AGAIN = "Copy or download it again, in binary mode."
# What walking a damaged structure can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error)

_PROBLEMS_SHOWN = 5
_STATES = (
    r"velocity|moment\d?(_max)?|momentum|mean_square|mean_grad|inf_norm|beta\d_pow_acc|_avg_squared_(grad|update)"
    r"|squared|linear|sum_\d|(old_)?num_(accumulates|updates)|fp32_master|ema"
)
_OPTIMIZER_STATE = re.compile(
    rf"(^|(\.[wb]_\d+|_?weights?|_?bias|scale|offset)[._])({_STATES})_\d+(_\w+_\d+)?$"
    r"|^@.*@$|(^|\.)learning_rate(_\w+)?$|num_batches_tracked$|^(optimizer|optim|opt)(_state(_dict)?)?[./]"
)


def is_optimizer_state(name: str) -> bool:
    """Say whether a name is one that optimizers, schedules or weight averaging give their variables."""
    return _OPTIMIZER_STATE.search(name) is not None


class Format(StringEnum):
    """What a checkpoint was stored as."""

    PADDLE_FOLDER = "paddle-folder"
    PADDLE_SINGLE_FILE = "paddle-single-file"
    PADDLE_FROZEN = "paddle-frozen"
    PADDLE_FROZEN_PIR = "paddle-frozen-pir"
    PDPARAMS = "pdparams"
    PYTORCH = "pytorch"
    SAFETENSORS = "safetensors"
    NPZ = "npz"
    ONNX = "onnx"
    DARKNET = "darknet"
    BUNDLE = "bundle"
    # Archives that could not be opened.
    ZIP = "zip"
    GZIP = "gzip"
    TAR = "tar"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class SideFile:
    """A small text file that lies beside a checkpoint and may state its network or its settings."""

    path: str
    data: bytes


@dataclass(frozen=True, eq=False)
class Tensor:
    """One stored array, with what the file says about it."""

    name: str | None
    array: np.ndarray
    # The stored type. NumPy has no bfloat16, so `array` holds those values as float32.
    dtype: str
    stored_bytes: int
    offset: int | None = None
    ends_file: bool = False

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def payload_bytes(self) -> int:
        return self.array.size * item_size(self.dtype)

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)} ({self.stored_bytes:,} bytes)"


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Turn bfloat16 bit patterns into float32, exactly."""
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def array_from(payload: Buffer, dtype: str, shape: Shape) -> np.ndarray:
    """View little-endian bytes as an array."""
    if dtype == "bfloat16":
        return widen_bfloat16(np.frombuffer(payload, "<u2")).reshape(shape)
    return np.frombuffer(payload, np.dtype(dtype).newbyteorder("<")).reshape(shape)


@dataclass
class Checkpoint:
    """What could be read. Readers go as far as a damaged file allows, and list the damage in `problems`."""

    path: str
    format: Format
    tensors: list[Tensor] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # Whether one of the problems is that the file ends early.
    truncated: bool = False
    notes: list[str] = field(default_factory=list)
    # For a state dict that recorded them, the name that Paddle gave the variable behind each key.
    variable_names: dict[str, str] = field(default_factory=dict)
    # Whether the tensors stand in the order in which their layers were created.
    ordered: bool = False
    graph: Graph | None = None
    # The graph of an ONNX model from another tool.
    onnx: "OnnxGraph | None" = None
    # The ONNX file of a bundle without a network.
    own_graph: bytes | None = field(default=None, repr=False)
    # A Darknet file's bytes. Only a network can cut them into tensors.
    darknet: bytes | None = None
    cfg: SideFile | None = None
    # PaddleDetection's `infer_cfg.yml` or PaddleX's `model.yml`.
    deploy_config: SideFile | None = None
    # The JSON that a bundle or a training run recorded, still unparsed.
    recorded: dict[str, Any] | None = None

    @property
    def images_seen(self) -> int | None:
        """How many images its training had seen, where the file says so."""
        if self.darknet:
            return images_seen(self.darknet)
        recorded = self.recorded or {}
        if progress := recorded.get("progress"):
            return progress.get("images", 0) * len(progress.get("history", ()))
        return (recorded.get("source") or {}).get("images_seen")

    @property
    def nameless(self) -> bool:
        return any(tensor.name is None for tensor in self.tensors)

    def named(self) -> dict[str, Tensor]:
        """Return the named tensors that are not an optimizer's."""
        return {t.name: t for t in self.tensors if t.name is not None and not is_optimizer_state(t.name)}

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the values of every named tensor."""
        return {tensor.name: tensor.array for tensor in self.tensors if tensor.name is not None}

    def report_truncated(self, detail: str) -> None:
        """Add the problem that the file ends early."""
        self.truncated = True
        self.problems.append(f"{self.path} is truncated{detail}. {COPY_AGAIN}")

    def require_sound(self) -> None:
        """Raise the first few problems, if there are any."""
        lines = self.problems[:_PROBLEMS_SHOWN]
        if unshown := len(self.problems) - len(lines):
            lines.append(f"{unshown} more problems: run `yolotiny inspect`.")
        if lines:
            raise YolotinyError("\n".join(lines))


# The network's tensor names, each with the stored tensor that is taken for it.
TensorMapping = dict[str, Tensor]


class MismatchError(YolotinyError):
    """A checkpoint does not suit one network. Of several mismatches, the one at the least distance explains it best."""

    def __init__(self, message: str, distance: float = 0, partly: TensorMapping | None = None) -> None:
        super().__init__(message)
        self.distance = distance
        self.partly = partly or {}


class NotLiftedError(MismatchError):
    """A graph cannot be read as a network, for a `cause` that does not keep it from running."""

    def __init__(self, path: str, cause: str, advice: str) -> None:
        super().__init__(f"{path} cannot be read as a network: {cause}. {advice}", 400)
        self.cause = cause
