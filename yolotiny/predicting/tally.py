"""Account for every input of a run: what was read, and what was skipped and why."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from yolotiny.errors import some


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


@dataclass
class Tally:
    """The counts of one run."""

    images: int = 0
    frames: int = 0
    # By what they are, such as "frame", and why they were skipped.
    _skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    _examples: dict[tuple[str, str], dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def skip(self, thing: str, why: str, count: int = 1, example: str | None = None) -> None:
        if count:
            self._skipped[thing, why] += count
        if example:
            self._examples[thing, why][example] = None

    @property
    def skipped(self) -> str:
        """Say what was skipped, and why."""
        parts = []
        for (thing, why), count in self._skipped.items():
            examples = self._examples[thing, why]
            parts.append(f"{_counted(count, thing)} {why}" + (f" ({some(examples)})" if examples else ""))
        return "; ".join(parts)

    def __str__(self) -> str:
        read = f"Read {_counted(self.images, 'image')} and {_counted(self.frames, 'frame')}."
        return f"{read} Skipped {self.skipped or 'nothing'}."
