"""Text files as people save them, and label lists."""

import codecs
import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from yolotiny.errors import YolotinyError, log, some
from yolotiny.support.files import PathLike, read_bytes

SMALL_TEXT_BYTES = 1 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f]")


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return None


def _legacy_text(data: bytes, path: PathLike) -> str | None:
    """Tell GBK from Windows-1252: Chinese comes in runs of high bytes, accents sit beside plain letters."""
    chinese = _decoded(data, "gb18030")
    western = _decoded(data, "cp1252")
    if chinese is not None:
        wide = [letter for letter in chinese if not letter.isascii()]
        common = sum(bool(letter.encode("gb2312", "ignore")) for letter in wide)
        chinese = chinese if 2 * common >= len(wide) else None
    if re.search(rb"[\x80-\xff]{4}|(?<![ -~])[\x80-\xff]{2,}(?![ -~])", data):
        western = None
    if (chinese is None) == (western is None):
        return None
    log.warning("%s is not UTF-8; it was read as %s.", path, "Windows-1252" if chinese is None else "GBK")
    return chinese or western


def decode(data: bytes, path: PathLike) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
        encoding = (
            encoding
            if len(data) % 2 == 0 and (re.search(b"[\r\n]", data) or data.count(0) * 2 == len(data))
            else "utf-8"
        )
    text = _decoded(data, encoding or "utf-8")
    if text is None and encoding is None:
        text = _legacy_text(data, path)
    if text is None:
        raise YolotinyError(f"{path} is not UTF-8 or UTF-16 text, and its encoding is ambiguous. Save it as UTF-8.")
    text = _INVISIBLE.sub("", text)
    if _CONTROL.search(text):
        raise YolotinyError(f"{path} holds binary data where text is expected. Check the path, or save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def read_text(path: PathLike, limit: int = SMALL_TEXT_BYTES) -> str:
    return decode(read_bytes(path, limit), path)


def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\xa0", " ").strip())


def _is_inline(text: str) -> bool:
    """A mistyped path with a comma in it must not be taken for the names themselves."""
    return "," in text and "\n" not in text and not (os.path.exists(text) or text.lower().endswith((".txt", ".names")))


def read_labels(source: PathLike | Sequence[str]) -> tuple[str, ...]:
    """Read class names from a file with one a line, a comma-separated string, or a sequence."""
    if not isinstance(source, str | os.PathLike):
        lines = [str(name) for name in source]
    elif isinstance(source, str) and _is_inline(source):
        lines = next(csv.reader([source]))
    else:
        lines = read_text(source).split("\n")
    names = [name for name in map(clean_name, lines) if name]
    if not names:
        raise YolotinyError(f"{source} holds no class names. Write one name on each line.")
    # Paddle's own label lists number each line.
    if all(name.startswith(f"{index}\t") for index, name in enumerate(names)):
        names = [name.partition("\t")[2].strip() for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        log.warning("The labels repeat %s, so those classes cannot be told apart by name.", some(repeated))
    return tuple(names)


def spell_labels(labels: Sequence[str]) -> str:
    """Return the comma-separated form that `read_labels` accepts."""
    return ",".join('"' + name.replace('"', '""') + '"' if set(name) & set(',"') else name for name in labels)


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, which would break a terminal or an XML file."""
    return "".join(c if c.isprintable() or c in "\n\u3000" else ascii(c)[1:-1] for c in str(text))


def spreadsheet_text(text: str) -> str:
    """Keep a CSV cell from being run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
