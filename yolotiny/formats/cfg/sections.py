"""Split a Darknet cfg into sections, and read their values with the line to blame for each."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from yolotiny.errors import YolotinyError
from yolotiny.network.layers import IMAGE
from yolotiny.network.network import MAX_LAYERS

_ALIASES = {"conv": "convolutional", "max": "maxpool", "avg": "avgpool", "network": "net"}
_TRAINING_KEYS = re.compile(
    r"jitter|random|resize|max|max_delta|(ignore|truth|iou)_thresh|iou_thresh_kind|iou_loss|(iou|cls|obj|delta)_normalizer"
    r"|focal_loss|label_smooth_eps|counters_per_class|objectness_smooth|beta_nms|stopbackward|onlyforward|dont_update"
    r"|burnin_update|train_only_bn|learning_rate|smooth|show_details|dropblock(_size(_abs)?)?"
)
# The keys of [net] that say anything about inference. All but the first three are our own, which Darknet passes over.
_NET_KEYS = re.compile(
    r"width|height|channels|normalize|pixel_(mean|std)|resize_mode|interpolation|channel_order|(score|nms)_thresh"
)
# Features that we lack, with the value that turns each off.
_NEUTRAL_VALUES = {"dilation": "1", "scale": "1", "antialiasing": "0", "binary": "0", "xnor": "0", "scale_wh": "0"}


def cfg_refusal(file: str, line: int, cause: str) -> YolotinyError:
    return YolotinyError(f"{file}, line {line}: {cause}. Correct the cfg, or use another network.")


@dataclass
class Section:
    """One `[kind]` and its `key=value` lines. It remembers which keys were read."""

    file: str
    kind: str
    line: int
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refusal(self, key: str, cause: str) -> YolotinyError:
        """Blame the line of `key`, or the section's own if it has no such key."""
        return cfg_refusal(self.file, self.lines.get(key, self.line), cause)

    def put(self, key: str, value: str, line: int) -> None:
        """Add a line. As in Darknet the first of two wins, but two that disagree on inference are refused."""
        self.lines.setdefault(key, line)
        if self.values.setdefault(key, value) == value:
            return
        # Training keys repeat in real files, where one of two blocks was meant to be commented out.
        matters = _NET_KEYS.fullmatch(key) if self.kind == "net" else not _TRAINING_KEYS.fullmatch(key)
        if matters:
            raise cfg_refusal(self.file, line, f"{key[:60]} was already set to another value on line {self.lines[key]}")

    def text(self, key: str, default: object = None) -> str:
        self.used.add(key)
        if key not in self and default is None:
            raise self.refusal(key, f"[{self.kind}] has no {key}=")
        return self.values.get(key, str(default))

    def numbers(self, key: str, default: object = None, *, low: float, high: float) -> list[float]:
        text = self.text(key, default)
        try:
            values = [float(part) for part in text.rstrip(", ").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(low <= value <= high for value in values):
            raise self.refusal(key, f"{key}={text[:60]} must be comma-separated numbers from {low:g} to {high:g}")
        return values

    def integers(self, key: str, default: object = None, *, low: int, high: int) -> list[int]:
        values = self.numbers(key, default, low=low, high=high)
        if not all(value.is_integer() for value in values):
            raise self.refusal(key, f"{key} must be whole numbers")
        return [int(value) for value in values]

    def number(self, key: str, default: float | None = None, *, low: float = -1e6, high: float = 1e6) -> float:
        value, *others = self.numbers(key, default, low=low, high=high)
        if others:
            raise self.refusal(key, f"{key}={self.text(key)[:60]} must be one number, with a point for decimals")
        return value

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 65536) -> int:
        self.number(key, default, low=low, high=high)
        return self.integers(key, default, low=low, high=high)[0]

    def switch(self, key: str, default: bool = False) -> bool:
        return bool(self.integer(key, int(default), low=0))

    def option(self, key: str, options: Collection[str], default: str | None = None) -> str:
        value = self.text(key, default)
        if value not in options:
            raise self.refusal(key, f"{key}={value[:60]} is not supported; {', '.join(options)} are")
        return value

    def sources(self, key: str, index: int) -> tuple[int, ...]:
        """Read layer numbers, which count back from `index` where they are negative. One before 0 is the image."""
        given = self.integers(key, low=-MAX_LAYERS, high=MAX_LAYERS)
        found = tuple(source + index if source < 0 else source for source in given)
        if not all(IMAGE <= source < index for source in found):
            raise self.refusal(key, f"{key}={self.text(key)} names a layer that does not come before layer {index}")
        return found

    def refuse_unused(self) -> None:
        """Refuse any key that was not read and could change what the layer computes."""
        for key, value in self.values.items():
            if key not in self.used and not _TRAINING_KEYS.fullmatch(key) and value != _NEUTRAL_VALUES.get(key):
                raise self.refusal(key, f"{key[:60]}={value[:60]} is not supported in [{self.kind}]")


def read_sections(text: str, file: str) -> list[Section]:
    """Split a cfg's text into its sections, in lower case and without comments."""
    sections: list[Section] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = re.split("[#;]", raw)[0].strip().lower()
        key, equals, value = line.partition("=")
        if not line:
            continue
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip()
            sections.append(Section(file, _ALIASES.get(kind, kind), number))
        elif not equals or not sections:
            raise cfg_refusal(file, number, f"{raw.strip()[:60]!r} is neither a [section] nor a key=value inside one")
        elif re.match(r"[^#;]*\d;\s*-?\d", raw):
            raise cfg_refusal(file, number, "a semicolon starts a comment here; separate numbers with commas")
        else:
            sections[-1].put(key.strip(), value.strip(), number)
    return sections
