"""The outcome of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from yolotiny.errors import CheckFailedError, YolotinyError, gist

Status = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


def run_check(name: str, test: Callable[[], str]) -> Check:
    """`test` returns what it found, or raises. A framework that chokes on a file fails the check too."""
    try:
        return Check(name, "pass", test())
    except YolotinyError as error:
        return Check(name, "fail", str(error))
    except Exception as error:
        return Check(name, "fail", f"{name} could not be run: {gist(error)}")


def require_passed(checks: list[Check], subject: str, advice: str) -> None:
    if failed := [f"{check.name}: {check.detail}" for check in checks if check.status == "fail"]:
        raise CheckFailedError("\n".join([subject, *failed, advice]))
