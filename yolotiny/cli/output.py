"""Print JSON and plain tables. Users' text is never taken for markup."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yolotiny.verifying.checks import Check


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def print_written(path: str, as_json: bool) -> None:
    """Say that one file was written."""
    if as_json:
        print_json({"written": [path]})
    else:
        print(f"Wrote {path}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> str:
    """Align columns without wrapping or cutting, so that logs can be searched. `right` lists the columns of numbers."""
    from rich.cells import cell_len

    from yolotiny.files.text import printable

    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(padded(*entry) for entry in enumerate(row)).rstrip() for row in cells)


def figure(value: float | None, pattern: str = ".3f") -> str:
    """Spell a number, or a dash for none."""
    return "-" if value is None else format(value, pattern)


def checks_table(checks: Iterable["Check"]) -> str:
    """Lay out checks, one on each line."""
    return table(("status", "check", "detail"), ((check.status, check.title, check.detail) for check in checks))
