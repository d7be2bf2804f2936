"""The errors a user can cause, and the log that warnings go to."""

import logging
from collections.abc import Collection, Iterable
from typing import SupportsFloat

log = logging.getLogger("yolotiny")


class YolotinyError(Exception):
    """Unusable input or usage. The message names the file, the cause and the next step."""

    exit_status = 2


class CheckFailedError(YolotinyError):
    """A model did not pass a check."""

    exit_status = 1


class WrongArgumentError(YolotinyError, TypeError):
    """A function was called with an unknown, missing or wrongly typed argument."""


class DamagedBundleError(YolotinyError):
    """A bundle's files are not the ones that were frozen."""


class UnavailableError(YolotinyError):
    """A package, a device or a file that a step needs is not there. A check that meets this is skipped."""


class NoNetworkError(YolotinyError):
    """A step needs a model's list of layers, and the model is only a graph."""

    def __init__(self, model: object, obstacle: str, purpose: str = "This command") -> None:
        super().__init__(model, obstacle, purpose)

    def __str__(self) -> str:
        model, obstacle, purpose = self.args
        return (
            f"{purpose} needs the layers of {model}, which could not be read from its graph: {obstacle}. "
            "Export the model without that. As it is, it can be run, evaluated, quantized, and exported to onnx or "
            "openvino."
        )


def choose(setting: str, value: str, options: Collection[str]) -> str:
    """Return `value` in its standard spelling, or refuse it with the list of options."""
    spelled = str(value).strip().lower()
    if spelled not in options:
        raise YolotinyError(f"{setting} cannot be {value!r}. Use one of: {', '.join(options)}.")
    return spelled


def fraction(setting: str, value: float) -> float:
    """Return `value` if it lies from 0 to 1, or refuse it."""
    if not isinstance(value, SupportsFloat) or not 0 <= value <= 1:
        raise YolotinyError(f"{setting} cannot be {value}. Give a number from 0 to 1.")
    return float(value)


def at_least(setting: str, value: int, lowest: int) -> int:
    """Return `value` if it is `lowest` or more, or refuse it."""
    if value < lowest:
        raise YolotinyError(f"{setting} cannot be {value}. Give {lowest} or more.")
    return value


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items and count the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def gist(error: object) -> str:
    """Shorten a library's message, which can run to pages, to one line."""
    line = " ".join(str(error).split()) or type(error).__name__
    return line if len(line) <= 300 else f"{line[:120]} ... {line[-170:]}"
