"""How results show themselves: in one line, as a table in a notebook, and as a DataFrame."""

import base64
import html
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from typing_extensions import Self

from yolotiny.extras import require
from yolotiny.files.text import printable

MOST_ROWS_SHOWN = 100


def _text(value: object) -> str:
    """Spell a value for a page, on which users' text stays text."""
    if value is None or value != value:
        return ""
    return html.escape(printable(f"{value:.4g}" if isinstance(value, float) else value))


@dataclass(frozen=True)
class Table:
    """Named columns of plain values."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    @classmethod
    def of(cls, kind: Any, items: Iterable[object], without: Sequence[str] = ()) -> Self:
        """Give each instance of the dataclass `kind` a row."""
        columns = [one.name for one in fields(kind) if one.name not in without]
        return cls(columns, [[getattr(item, column) for column in columns] for item in items])

    def to_html(self) -> str:
        """Return the first rows as HTML."""
        header = "".join(f"<th>{_text(column)}</th>" for column in self.columns)
        shown = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in self.rows[:MOST_ROWS_SHOWN])
        body = "".join(f"<tr>{cells}</tr>" for cells in shown)
        note = f"<p>The first {MOST_ROWS_SHOWN} rows are shown.</p>" if len(self.rows) > MOST_ROWS_SHOWN else ""
        return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>{note}"


class Result(ABC):
    """What a job returns. It prints as one line, and shows as a table in a notebook."""

    @abstractmethod
    def _headline(self) -> str:
        """Say the outcome in a few words."""

    @abstractmethod
    def _table(self) -> Table: ...

    def _jpeg_or_png(self) -> bytes | None:
        """Return an image to show above the table, if there is one."""
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self._headline())}>"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        # IPython would spell out a result that is a list or a dict.
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{type(self).__name__}</b>: {_text(self._headline())}</p>"]
        if image := self._jpeg_or_png():
            kind = "png" if image.startswith(b"\x89PNG") else "jpeg"
            parts.append(f'<img alt="" src="data:image/{kind};base64,{base64.b64encode(image).decode()}">')
        return "".join([*parts, self._table().to_html()])

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame. It needs pandas."""
        table = self._table()
        return require("pandas", "to_pandas").DataFrame(list(table.rows), columns=list(table.columns))
