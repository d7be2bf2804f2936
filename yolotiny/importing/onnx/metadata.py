"""The settings that Ultralytics' exporters, and those modelled on them, write into an ONNX file."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from yolotiny.errors import log
from yolotiny.files.labels import names_in
from yolotiny.files.text import SMALL_TEXT_BYTES, clean_name, printable
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.spec import MAX_SIDE

T = TypeVar("T")
_LONGEST_LICENSE = 500


def _labels(value: Any) -> tuple[str, ...]:
    names = names_in({str(key): name for key, name in value.items()} if isinstance(value, dict) else value)
    if not names:
        raise ValueError("it lists no names")
    # An unnamed class keeps its place, or all after it would shift.
    return tuple(clean_name(name) or str(place) for place, name in enumerate(names))


def _listed_in_lines(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """PaddleOCR's converters keep a layout detector's classes under `character`, one on each line."""
    lines = metadata.get("character", "")[:SMALL_TEXT_BYTES].strip().splitlines()
    return _labels(lines) if lines else None


def _size(value: Any) -> tuple[int, int]:
    height, width = map(int, (value, value) if isinstance(value, int) else value)
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
        raise ValueError("it is out of range")
    return width, height


def _literal(metadata: Mapping[str, str], key: str, convert: Callable[[Any], T], path: str, flag: str) -> T | None:
    """Read an entry that holds a Python value as text. Nothing in it is run."""
    if key not in metadata:
        return None
    try:
        return convert(ast.literal_eval(metadata[key][:SMALL_TEXT_BYTES].strip()))
    except (*MALFORMED, SyntaxError, MemoryError):
        log.warning("%s: `%s` in its metadata cannot be read, and is not used. Give %s.", path, key, flag)
        return None


def stated_in(metadata: Mapping[str, str], path: str) -> PartialSettings:
    """Return the labels, the size and the licence, where the file states them."""
    license_text = " ".join(metadata.get("license", "").split())
    return PartialSettings(
        labels=_literal(metadata, "names", _labels, path, "--labels") or _listed_in_lines(metadata),
        size=_literal(metadata, "imgsz", _size, path, "--size"),
        license=printable(license_text[:_LONGEST_LICENSE]) or None,
    )
