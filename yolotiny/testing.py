"""Gate a bundle in your own tests."""

from typing import Any

from yolotiny.files.disk import PathLike
from yolotiny.tasks.verify import verify
from yolotiny.verifying.checks import Status

__all__ = ["assert_verified"]


def assert_verified(bundle: PathLike, **gates: Any) -> None:
    """Fail the test, naming each failed check, unless `yolotiny.verify(bundle, **gates)` passes."""
    __tracebackhide__ = True  # pytest then points at the caller's line.
    verdict = verify(bundle, **gates)
    if not verdict.passed:
        failed = (f"{check.title}: {check.detail}" for check in verdict.checks if check.status is Status.FAIL)
        raise AssertionError("\n".join([f"{bundle} {verdict.summary}", *failed]))
