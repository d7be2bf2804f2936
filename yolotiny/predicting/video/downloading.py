"""Tell a file at an http URL from a live stream, and fetch it."""

import base64
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from yolotiny.errors import YolotinyError, gist
from yolotiny.predicting.video.containers import VIDEO_SUFFIXES
from yolotiny.predicting.video.live import STALL_SECONDS, live_label

MAX_DOWNLOAD_BYTES = 8 << 30
_BLOCK_BYTES = 1 << 20
# Endless MJPEG, and the playlists of HLS and DASH.
_LIVE_TYPES = ("multipart/", "mpegurl", "dash+xml")
_LIVE_SUFFIXES = (".m3u8", ".mpd")
# Cameras give their endless streams these names too.
_ALSO_LIVE_SUFFIXES = {".mjpeg", ".mjpg", ".flv", ".ts"}


def _response(url: str) -> HTTPResponse | None:
    parts = urlsplit(url)
    request = Request(
        quote(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), safe="%/:=&?~#+!$,;'@()*[]")
    )
    if parts.username is not None:
        secret = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    try:
        return urlopen(request, timeout=STALL_SECONDS)
    except (OSError, HTTPException, ValueError):
        # FFmpeg knows more ways to log in, so it gets its turn.
        return None


def _is_file(response: HTTPResponse, suffix: str) -> bool:
    content_type = response.headers.get_content_type()
    if any(word in content_type for word in _LIVE_TYPES) or suffix in _LIVE_SUFFIXES:
        return False
    has_file_name = suffix in VIDEO_SUFFIXES - _ALSO_LIVE_SUFFIXES
    return response.length is not None or content_type.startswith("image/") or has_file_name


def _save(response: HTTPResponse, path: Path, label: str) -> None:
    try:
        with path.open("wb") as file:
            while block := response.read(_BLOCK_BYTES):
                if file.tell() + len(block) + (response.length or 0) > MAX_DOWNLOAD_BYTES:
                    raise YolotinyError(
                        f"{label} has over {MAX_DOWNLOAD_BYTES:,} bytes. Download it, and give the file."
                    )
                file.write(block)
    except (OSError, HTTPException) as error:
        raise YolotinyError(f"{label} could not be downloaded: {gist(error)}. Try again.") from error
    if response.length:
        raise YolotinyError(
            f"{label} could not be downloaded: the last {response.length:,} bytes never came. Try again."
        )


@contextmanager
def downloaded(address: int | str) -> Iterator[Path | None]:
    """Yield a temporary copy of the file at an http URL. For a camera or a stream, yield None."""
    if isinstance(address, int) or not address.lower().startswith(("http:", "https:")):
        yield None
        return
    suffix = PurePosixPath(address.partition("?")[0]).suffix.lower()
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        path = None
        with _response(address) or nullcontext() as response:
            if response and _is_file(response, suffix):
                path = Path(scratch, "download" + (suffix if suffix in VIDEO_SUFFIXES else ""))
                _save(response, path, live_label(address))
        yield path
