"""Closed sets of words, such as the values of a flag."""

from collections.abc import Sequence
from enum import Enum

from typing_extensions import Self

from yolotiny.errors import choose


class StringEnum(str, Enum):
    """An enumeration whose members print, compare and go into JSON as their plain words."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, pattern: str) -> str:
        return format(self.value, pattern)

    @classmethod
    def parse(cls, setting: str, text: str) -> Self:
        """Return the member that a user's `text` names, or refuse it with the list of members."""
        return cls(choose(setting, text, [member.value for member in cls]))

    @classmethod
    def parse_all(cls, setting: str, texts: str | Sequence[str]) -> list[Self]:
        """Return the members named by a flag that may be repeated, and may list several between commas."""
        entries = [texts] if isinstance(texts, str) else map(str, texts)
        return [cls.parse(setting, name) for entry in entries for name in entry.split(",")]
