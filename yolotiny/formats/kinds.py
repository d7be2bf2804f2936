"""Tell a file's kind from its first bytes, and say what it is where we do not read it."""

import os
import re
import struct
from enum import Enum, auto
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike, packaged
from yolotiny.formats.checkpoint import COPY_AGAIN
from yolotiny.formats.records import read_header

DEMO = "demo"
_DEMO_WEIGHTS = "single-sgd-schedule"
GRAPH_SUFFIXES = (".pdmodel", ".json")
VALUE_SUFFIXES = (".pdiparams", ".pdparams")
_SNIFF_BYTES = 1024


class Kind(Enum):
    """What a file's first bytes say that it is."""

    ABSENT = auto()
    # Those that we read.
    RECORDS = auto()
    PROGRAM = auto()
    PIR = auto()
    PICKLE = auto()
    SAFETENSORS = auto()
    DARKNET = auto()
    ONNX = auto()
    ZIP = auto()
    GZIP = auto()
    TAR = auto()
    # What a failed download or copy leaves.
    EMPTY = auto()
    STUB = auto()
    ZEROS = auto()
    LFS = auto()
    HTML = auto()
    SERVER_ERROR = auto()
    # Healthy files of other kinds.
    OTHER_ARCHIVE = auto()
    HDF5 = auto()
    LITERT = auto()
    NCNN = auto()
    OPENVINO = auto()
    COMPILED = auto()
    NPY = auto()
    IMAGE = auto()
    CFG = auto()
    UNKNOWN = auto()


GRAPHS = (Kind.PROGRAM, Kind.PIR)
ARCHIVES = (Kind.ZIP, Kind.GZIP, Kind.TAR)
PLACEHOLDERS = (Kind.EMPTY, Kind.STUB, Kind.ZEROS, Kind.LFS, Kind.HTML, Kind.SERVER_ERROR)

_BOM = rb"(\xef\xbb\xbf)?"
_SIGNATURES = {
    Kind.LFS: _BOM + rb"version https://git-lfs",
    Kind.HTML: _BOM + rb"(?i:\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype|html|head|body|script|meta|title))",
    Kind.SERVER_ERROR: rb'(<\?xml[^>]*>\s*)?<Error>|\{\s*"(error|message)"|(40\d:? )?(Not Found|Entry not found)',
    Kind.ZIP: rb"PK(\x03\x04|\x05\x06)",
    Kind.GZIP: rb"\x1f\x8b\x08",
    Kind.TAR: rb".{257}ustar",
    Kind.SAFETENSORS: rb'.{4}\0{4}\{\s*["}]',
    Kind.PICKLE: rb"\x80[\x02-\x05]",
    Kind.PIR: _BOM + rb'\s*\{.*"base_code"',
    Kind.PROGRAM: rb"\r?\x0a.{1,5}\x08\x00\x10",
    Kind.ONNX: rb"\x08[\x03-\x14][\x12\x1a\x22\x28\x32\x3a]",
    Kind.OTHER_ARCHIVE: rb"7z\xbc\xaf|Rar!|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd",
    Kind.HDF5: rb"\x89HDF",
    Kind.LITERT: rb".{4}TFL3",
    Kind.NCNN: rb"7767517\s",
    Kind.OPENVINO: rb"<\?xml[^>]*>\s*<net\b",
    Kind.COMPILED: rb"GGUF|RKNN|[pf]trt",
    Kind.NPY: rb"\x93NUMPY",
    Kind.IMAGE: rb"\xff\xd8\xff|\x89PNG",
    Kind.CFG: _BOM + rb"(\s*#[^\n]*\n)*\s*\[net",
}
_DARKNET_HEADER = rb"[\x00-\x02]\0{3}[\x00-\x09]\0{3}[\x00-\x63]\0{3}"
# Files that end before their signature does: the start of each format that we read, in the order above.
_STUBS = (
    rb"P(K[\x03]?)?|\x1f\x8b?|[\w./-]{1,99}\0{1,99}(0[0-7]{0,6}.{0,160})?|.{1,3}\0{1,7}\{?|\x80"
    rb'|\{("(b(a(s(e(_(c(o(de?)?)?)?)?)?)?)?)?)?|\x0a[\x80-\xff]{0,4}([\x01-\x7f](\x08\x00?)?)?|\x08[\x03-\x14]?'
    rb"|\0{1,19}|\0{4}[\x01\x02]\0{0,3}([\x00-\x09]\0{0,2})?"
)
_MADE_FROM = "Give the checkpoint that it was made from, or check it with `yolotiny verify BUNDLE --candidate`."
# What to say of each kind that holds nothing we can read.
NOT_CHECKPOINTS = {
    Kind.EMPTY: f"is empty (0 bytes). {COPY_AGAIN}",
    Kind.STUB: f"is truncated: it ends within the first bytes of a checkpoint. {COPY_AGAIN}",
    Kind.ZEROS: f"is zero-filled: space was reserved but nothing was written. {COPY_AGAIN}",
    Kind.LFS: "is a Git LFS pointer, not the weights it stands for. Run `git lfs pull` in its repository.",
    Kind.HTML: "is an HTML page, saved in place of the weights. Download it again from the direct (raw) link.",
    Kind.SERVER_ERROR: "is a server's error message, saved in place of the weights. Check the link, and download it.",
    Kind.OTHER_ARCHIVE: "is a 7z, rar, bzip2, xz or zstd archive. Unpack it, and give the checkpoint inside.",
    Kind.HDF5: "is an HDF5 (Keras) file, which is not supported. Save the weights as safetensors or npz.",
    Kind.LITERT: f"is a LiteRT (TensorFlow Lite) model. {_MADE_FROM}",
    Kind.NCNN: f"is an ncnn model. {_MADE_FROM}",
    Kind.OPENVINO: f"is an OpenVINO model. {_MADE_FROM}",
    Kind.COMPILED: "is a TensorRT, RKNN or GGUF model. Give the checkpoint that it was made from.",
    Kind.NPY: "is a single NumPy array, not a checkpoint. Save all the tensors by name, as npz.",
    Kind.IMAGE: "is an image, not a checkpoint. Check the order of the arguments.",
    Kind.CFG: "is a cfg file, not a checkpoint. Give it as --arch, and the weights as --weights.",
    Kind.UNKNOWN: "is not a checkpoint in any known format "
    "(Paddle, ONNX, Darknet, PyTorch, safetensors, npz, zip, tar). Check the path.",
}


def _starts_with_record(head: bytes) -> bool:
    try:
        read_header(head, 0)
    except (ValueError, struct.error):
        return False
    return True


def _has_weights_after_zeros(head: bytes) -> bool:
    """Tell a Darknet file of version 0.0 from damaged records: ordinary floats follow its header at once."""
    if len(head) < 84:
        return False
    sizes = [abs(value) for value in struct.unpack_from("<16f", head, 20)]
    return sizes[0] > 0 and all(size == 0 or 1e-12 < size < 1e4 for size in sizes)


def sniff(head: bytes) -> Kind:
    """Tell a file's kind from its first bytes."""
    if not head:
        return Kind.EMPTY
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    if _starts_with_record(head):
        return Kind.RECORDS
    if re.match(_DARKNET_HEADER, head) and (any(head[:8]) or _has_weights_after_zeros(head)):
        return Kind.DARKNET
    if re.fullmatch(_STUBS, head, re.DOTALL):
        return Kind.STUB
    if not any(head):
        return Kind.ZEROS
    return Kind.RECORDS if head.startswith(bytes(12)) else Kind.UNKNOWN


def kind_of(path: Path) -> Kind:
    """Tell the kind of the file at `path`."""
    try:
        if not path.is_file():
            return Kind.ABSENT
        with path.open("rb") as file:
            return sniff(file.read(_SNIFF_BYTES))
    except OSError:
        return Kind.UNKNOWN


def holds_model(path: Path) -> bool:
    """Say whether a file, or any file in a folder, is of a kind that we read."""
    kinds = map(kind_of, path.iterdir() if path.is_dir() else [path])
    return any(kind is not Kind.ABSENT and kind not in NOT_CHECKPOINTS for kind in kinds)


def _has_own_demo() -> bool:
    """Say whether the user has a model of the name `demo` here. A bundle of the built-in one is none."""
    manifest = Path(DEMO, "manifest.json")
    is_built_in = manifest.is_file() and f'"{_DEMO_WEIGHTS}"'.encode() in manifest.read_bytes()
    return holds_model(Path(DEMO)) and not is_built_in


def locate(source: PathLike) -> Path:
    """Return the file or folder that `source` means: itself, the demo, or the model with that prefix."""
    if source == DEMO and not _has_own_demo():
        return packaged(f"{DEMO}/{_DEMO_WEIGHTS}")
    for suffix in ("", *GRAPH_SUFFIXES, *VALUE_SUFFIXES):
        with_suffix = os.fspath(source) + suffix
        if os.path.exists(with_suffix):
            return Path(with_suffix)
    raise YolotinyError(f"{source} does not exist. Check the path.")
