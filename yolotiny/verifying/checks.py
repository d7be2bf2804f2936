"""The outcome of one check, and the driver that runs a series of them."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from yolotiny.errors import CheckFailedError, UnavailableError, YolotinyError, gist
from yolotiny.results import Table
from yolotiny.string_enum import StringEnum


@dataclass(frozen=True)
class Measurement:
    """What a test found, in words and in numbers, and whether that is within its limits."""

    detail: str
    values: dict[str, float]
    holds: bool = True


# Returns what it found, or raises.
Test = Callable[[], str | Measurement]


class Status(StringEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True)
class Check:
    """What was checked, how it came out, and the evidence or the reason in words. `values` has its numbers."""

    name: str
    status: Status
    detail: str
    values: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def title(self) -> str:
        """The name for people. Programs know a number format's check as `precision`, which is also a metric."""
        return self.name.replace("precision ", "number format ", 1)


def checks_as_table(checks: Collection[Check]) -> Table:
    return Table.of(Check, checks, without=["values"])


def count_checks(checks: Collection[Check]) -> str:
    """Say how many checks passed, failed and were skipped."""
    counts = Counter(check.status for check in checks)
    return f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed, {counts[Status.SKIP]} skipped"


def run_check(name: str, test: Test) -> Check:
    """Run a test. It is skipped if something that it needs is not there, and any other error fails it."""
    try:
        found = test()
    except UnavailableError as error:
        return Check(name, Status.SKIP, str(error))
    except YolotinyError as error:
        return Check(name, Status.FAIL, str(error))
    except Exception as error:  # A framework that chokes on a file fails the check too.
        return Check(name, Status.FAIL, f"{name} could not be run: {gist(error)}")
    if isinstance(found, str):
        return Check(name, Status.PASS, found)
    return Check(name, Status.PASS if found.holds else Status.FAIL, found.detail, found.values)


def require_that(holds: bool, detail: str) -> str:
    """Return `detail` as a test's finding, or fail the test with it."""
    if not holds:
        raise CheckFailedError(detail)
    return detail


def require_passed(checks: list[Check], subject: str, advice: str) -> None:
    """Raise the failed checks, if there are any, between a first line and a last."""
    if failed := [f"{check.name}: {check.detail}" for check in checks if check.status is Status.FAIL]:
        raise CheckFailedError("\n".join([subject, *failed, advice]))


class CheckRunner:
    """Runs checks in order, for `freeze`, `verify` and `export` alike.

    A framework may crash on a damaged file. So a file that has failed one check is never handed to a later one.
    """

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.damaged: set[str] = set()

    def attempt(self, name: str, test: Test, *, needs: Collection[str] = ()) -> Check:
        """Run a test on the files that it `needs`, without recording it."""
        if damaged := [file for file in needs if file in self.damaged]:
            return Check(name, Status.SKIP, f"not run, since {damaged[0]} is damaged")
        return run_check(name, test)

    def run_or_fail(self, name: str, test: Test) -> None:
        """Run a test that was asked for, and record it. One that could not be run must not let the model through."""
        check = self.attempt(name, test)
        self.checks.append(replace(check, status=Status.FAIL) if check.status is Status.SKIP else check)

    def run(self, name: str, test: Test, *, needs: Collection[str] = (), vouches_for: Collection[str] = ()) -> Check:
        """Run a test and record it. If it fails, the files that it `vouches_for` count as damaged."""
        check = self.attempt(name, test, needs=needs)
        if check.status is Status.FAIL:
            self.damaged.update(vouches_for)
        self.checks.append(check)
        return check
