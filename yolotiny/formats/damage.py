"""Recognise the common ways in which files get damaged."""

from collections.abc import Sequence

from yolotiny.formats.checkpoint import COPY_AGAIN, Checkpoint

_LEAST_ZERO_TAIL = 32


def zero_tail_problem(path: str, count: int, place: str = "") -> str:
    """Word the damage of a file that ends in `count` zero bytes."""
    return (
        f"{path} has a zero-filled tail: its last {count:,} bytes{place} are zero, as after a crash, a full disk "
        f"or an unfinished download. {COPY_AGAIN}"
    )


def text_mode_problem(data: bytes, path: str) -> str | None:
    """Recognise converted line ends in a file that could not be read."""
    feeds = data.count(b"\n")
    pairs = data.count(b"\r\n")
    # In binary data a CR stands before an LF by chance, about once in 65,536 bytes, and as often after one.
    # In weights that were once rounded to half precision or to 8 bits, neither happens.
    by_chance = min(feeds * data.count(b"\r") / max(len(data), 1), 2 * data.count(b"\n\r"))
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
    """Word the damage of tensors that all sit one place late or early."""
    return (
        f"The tensors are shifted: each sits one place {direction}, as when a training checkpoint with a "
        "learning-rate counter is loaded by position. Freeze the original checkpoint instead."
    )


def blame_transfer(checkpoint: Checkpoint, data: bytes) -> Checkpoint:
    """Where a bad copy explains why a file could not be read, put that cause in the place of its symptoms."""
    if not checkpoint.problems:
        return checkpoint
    zeros = len(data) - len(data.rstrip(b"\0"))
    if converted := text_mode_problem(data, checkpoint.path):
        checkpoint.problems = [converted]
    elif zeros >= _LEAST_ZERO_TAIL and not checkpoint.truncated:
        checkpoint.problems.insert(0, zero_tail_problem(checkpoint.path, zeros))
    return checkpoint
