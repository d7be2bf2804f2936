"""The result of `verify`, as JSON, JUnit XML and Markdown."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any
from xml.etree import ElementTree

from yolotiny.errors import some
from yolotiny.files.private_paths import without_private_folders
from yolotiny.files.text import printable
from yolotiny.results import Result, Table
from yolotiny.verifying.checks import Check, Status, checks_as_table, count_checks

# How both kinds of file start.
SIGNATURE = rb'### yolotiny verify |<testsuites>\s*<testsuite name="yolotiny verify '


def _plain_text(text: str) -> str:
    return printable(without_private_folders(text))


def _markdown_text(text: str) -> str:
    """Escape whatever Markdown, or GitHub's additions to it, would act on."""
    return re.sub(
        r"[\\`*_\[\]<>|&~#!$@:]",
        lambda match: f"&#{ord(match[0])};" if match[0] in "<>&" else f"\\{match[0]}",
        _plain_text(text),
    ).replace("\n", " ")


@dataclass(frozen=True, repr=False)
class Verdict(Result):
    """The result of `verify`. Its `checks` each have a `name`, a `status` (pass, fail or skip) and a `detail`."""

    subject: str
    checks: list[Check]

    @property
    def passed(self) -> bool:
        """Whether no check failed. The verdict itself is true only then."""
        return all(check.status is not Status.FAIL for check in self.checks)

    def __bool__(self) -> bool:
        # `assert verify(bundle)` must be able to fail.
        return self.passed

    @property
    def summary(self) -> str:
        """The outcome in one line."""
        return f"{'PASSED' if self.passed else 'FAILED'}: {count_checks(self.checks)}"

    def _headline(self) -> str:
        failed = [check.title for check in self.checks if check.status is Status.FAIL]
        return f"{self.subject} {self.summary}" + (f". Failed: {some(failed)}" if failed else "")

    def _table(self) -> Table:
        return checks_as_table(self.checks)

    def to_json(self) -> dict[str, Any]:
        """Return what `verify --json` prints."""
        return {"subject": self.subject, "passed": self.passed, "checks": [asdict(check) for check in self.checks]}

    def to_junit(self) -> str:
        """Return the checks as JUnit XML."""
        counts = Counter(check.status for check in self.checks)
        totals = {
            "tests": len(self.checks),
            "failures": counts[Status.FAIL],
            "errors": 0,
            "skipped": counts[Status.SKIP],
        }
        root = ElementTree.Element("testsuites")
        attributes = {
            "name": f"yolotiny verify {_plain_text(self.subject)}",
            **{key: str(n) for key, n in totals.items()},
        }
        suite = ElementTree.SubElement(root, "testsuite", attributes)
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname="yolotiny.verify", name=_plain_text(check.name))
            if check.status is Status.PASS:
                ElementTree.SubElement(case, "system-out").text = _plain_text(check.detail)
            else:
                ElementTree.SubElement(
                    case, "failure" if check.status is Status.FAIL else "skipped", message=_plain_text(check.detail)
                )
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"

    def to_markdown(self) -> str:
        """Return the checks as a Markdown table."""
        marks = {Status.PASS: "pass", Status.FAIL: "**fail**", Status.SKIP: "skip"}
        rows = [
            f"| {marks[check.status]} | {_markdown_text(check.title)} | {_markdown_text(check.detail)} |"
            for check in self.checks
        ]
        heading = [f"### yolotiny verify {_markdown_text(self.subject)}", "", self.summary, ""]
        return "\n".join([*heading, "| Status | Check | Detail |", "|---|---|---|", *rows, ""])
