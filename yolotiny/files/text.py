"""Read text files as people save them, and keep users' text harmless where we write it."""

import re
import unicodedata

from yolotiny.errors import YolotinyError, log
from yolotiny.files.disk import PathLike, read_bytes

SMALL_TEXT_BYTES = 1 << 20
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows saves by default in China, Taiwan, Korea, Japan, Russia and the West. Given every encoding to choose
# from, chardet takes a list of two Chinese names for Thai.
_CODE_PAGES = ("gb18030", "big5", "cp949", "cp932", "cp1251", "cp1252")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f]")


def decode(data: bytes, path: PathLike) -> str:
    """Turn a file's bytes into text with plain line ends."""
    import chardet

    not_text = YolotinyError(f"{path} holds binary data where text is expected. Check the path, or save it as UTF-8.")
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES)["encoding"]
    if encoding is None:
        raise not_text
    try:
        text = _INVISIBLE.sub("", data.decode(encoding))
    except UnicodeError:
        raise not_text from None
    if _CONTROL.search(text):
        raise not_text
    if encoding.lower() not in _UNICODE:
        log.warning("%s is not UTF-8; it was read as %s.", path, encoding)
    return re.sub(r"\r+\n?", "\n", text)


def read_text(path: PathLike, limit: int = SMALL_TEXT_BYTES) -> str:
    """Read a text file of at most `limit` bytes."""
    return decode(read_bytes(path, limit), path)


def clean_name(name: str) -> str:
    """Return a class name without stray spaces, with its accents in one standard form."""
    return unicodedata.normalize("NFC", name.replace("\xa0", " ").strip())


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, which would break a terminal or an XML file."""
    return "".join(
        letter if letter.isprintable() or letter in "\n\u3000" else ascii(letter)[1:-1] for letter in str(text)
    )


def spreadsheet_text(text: str) -> str:
    """Keep a CSV cell from being run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
