"""Run part of yolotiny in a child process, for libraries that abort where they should raise."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from yolotiny.errors import YolotinyError, gist

T = TypeVar("T")
_TIME_LIMIT_SECONDS = 1200


class ChildFailedError(YolotinyError):
    """A library raised an error, crashed or hung in a child process. The message is its last words."""


def in_child(function: Callable[..., T], *arguments: object) -> T:
    """Return what a module-level function returns in a new process. A YolotinyError is raised again here."""
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        call = Path(scratch, "call")
        answer = Path(scratch, "answer")
        call.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-m", __name__, str(call), str(answer)]
        try:
            child = subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT_SECONDS, check=False, cwd=scratch)
        except subprocess.TimeoutExpired:
            raise ChildFailedError(f"it did not finish in {_TIME_LIMIT_SECONDS} seconds") from None
        if not answer.exists():
            last_words = gist(child.stderr.decode(errors="replace")[-600:] or "no message")
            raise ChildFailedError(f"it ended with status {child.returncode}: {last_words}")
        # Our own child wrote this, in a folder that only this user can open.
        result, error = pickle.loads(answer.read_bytes())
    if error:
        raise error
    return result


def _answer(call: Path) -> tuple[Any, YolotinyError | None]:
    # Run as a program, this module is not the one that the parent knows the error by.
    from yolotiny.concurrency.children import ChildFailedError

    function, arguments = pickle.loads(call.read_bytes())
    try:
        return function(*arguments), None
    except YolotinyError as error:
        return None, error
    except Exception as error:  # Each library has error types of its own.
        return None, ChildFailedError(gist(error))


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(_answer(Path(sys.argv[1]))))
