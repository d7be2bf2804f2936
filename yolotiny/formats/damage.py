"""Tell a file's kind from its first bytes, and recognise the common ways in which files get damaged."""

import re
import struct
from collections.abc import Sequence

from yolotiny.formats.checkpoint import COPY_AGAIN
from yolotiny.formats.records import read_header

SNIFF_BYTES = 1024

_SIGNATURES = {
    "lfs": rb"(\xef\xbb\xbf)?version https://git-lfs",
    "html": rb"(?is)(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?<(!doctype|html|head|body|script|meta)",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "gzip": rb"\x1f\x8b\x08",
    "tar": rb"(?s).{257}ustar",
    "safetensors": rb'(?s).{4}\0{4}\{\s*["}]',
    "pickle": rb"\x80[\x02-\x05]",
    "pir": rb'(?s)(\xef\xbb\xbf)?\s*\{.*"base_code"',
    "program": rb"(?s)\r?\x0a.{1,5}\x08\x00\x10",
    "onnx": rb"\x08[\x03-\x14][\x12\x1a\x22\x28\x32\x3a]",
    "hdf5": rb"\x89HDF",
    "picture": rb"\xff\xd8\xff|\x89PNG",
    "cfg": rb"(?s)(\xef\xbb\xbf)?(\s*#[^\n]*\n)*\s*\[net",
}
NOT_CHECKPOINTS = {
    "empty": f"is empty (0 bytes). {COPY_AGAIN}",
    "lfs": "is a Git LFS pointer, not the weights it stands for. Run `git lfs pull` in its repository.",
    "html": "is an HTML page, saved in place of the weights. Download it again from the direct (raw) link.",
    "zeros": f"is zero-filled: space was reserved but nothing was written. {COPY_AGAIN}",
    "hdf5": "is an HDF5 (Keras) file, which is not supported. Save the weights as safetensors or npz.",
    "picture": "is a picture, not a checkpoint. Check the order of the arguments.",
    "cfg": "is a cfg file, not a checkpoint. Give it as --arch, and the weights as --weights.",
    "unknown": "is not a checkpoint in any known format (Paddle, Darknet, safetensors, npz, zip, tar). Check the path.",
}


def sniff(head: bytes) -> str:
    if not head:
        return "empty"
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return kind
    try:
        read_header(head, 0)
    except (ValueError, struct.error):
        if re.match(rb"(?s)[\x00-\x02]\0{3}[\x00-\x09]\0{3}[\x00-\x63]\0{3}", head) and any(head[:8]):
            return "darknet"
        if not any(head):
            return "zeros"
        return "records" if head.startswith(bytes(12)) else "unknown"
    return "records"


def zero_tail(data: bytes) -> int:
    return len(data) - len(data.rstrip(b"\0"))


def zero_tail_problem(path: str, count: int, place: str = "") -> str:
    return (
        f"{path} has a zero-filled tail: its last {count:,} bytes{place} are zero, as after a crash, a full disk "
        f"or an unfinished download. {COPY_AGAIN}"
    )


def text_mode_problem(data: bytes, path: str) -> str | None:
    """Recognise converted line ends in a file that has already proved unreadable."""
    feeds = data.count(b"\n")
    pairs = data.count(b"\r\n")
    # In binary data a CR stands before an LF by chance, about once in 65,536 bytes.
    by_chance = feeds * data.count(b"\r") / max(len(data), 1)
    if feeds >= 2 and pairs == feeds:
        change = f"a CR stands before every one of its {feeds:,} LF bytes"
    elif by_chance > 10 and pairs < by_chance / 20:
        change = "its CR LF pairs have become lone LFs"
    elif data.count("\ufffd".encode()) > max(len(data) // 100, 3):
        change = "its bytes were re-encoded as text"
    else:
        return None
    return (
        f"{path} has text-mode line-end damage: {change}, as after an FTP transfer in text mode or Git's autocrlf. "
        "Copy the original again in binary mode, and mark it `-text` in .gitattributes."
    )


def shift_of(expected: Sequence[object], found: Sequence[object]) -> str | None:
    """Say "late" or "early" where most misplaced tensors match their neighbour's description."""
    wrong = [place for place, (one, other) in enumerate(zip(expected, found, strict=False)) if one != other]
    for word, step in (("late", -1), ("early", 1)):
        explained = sum(0 <= place + step < len(expected) and found[place] == expected[place + step] for place in wrong)
        if explained >= 3 and explained > 0.6 * len(wrong):
            return word
    return None


def shift_advice(direction: str) -> str:
    return (
        f"The tensors are shifted: each sits one place {direction}, as when a training checkpoint with a "
        "learning-rate counter is loaded by position. Freeze the original checkpoint instead."
    )
