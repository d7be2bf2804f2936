"""Turn a path, encoded bytes, a PIL image or an array into upright BGR uint8 pixels."""

import io
import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

from yolotiny.errors import YolotinyError, gist, log
from yolotiny.support.files import PathLike, read_bytes, write_file

ImageLike = PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray

# From a JPEG's bytes to upright BGR pixels.
JpegDecoder = Callable[[bytes], np.ndarray]
# From a picture's width and height to those at which it will be used.
NeededSize = Callable[[int, int], tuple[int, int]]

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 << 20
# Pillow warns from 89 million pixels on. Our own limits come first, so for our calls that is only noise.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"})

# Pillow knows more formats, but some of them start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_ORIENTATION = 0x0112
_BITS_PER_SAMPLE = 258
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_SCAN = b"\xff\xda"
_JPEG_PROGRESSIVE = b"\xff\xc2"
# OpenCV's code for the mirroring that each EXIF orientation needs, after any exchange of rows and columns.
_MIRRORS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_MID_GREY = bytes([128] * 3)
# The factors by which a JPEG can be reduced while it is decoded.
_REDUCTIONS = (8, 4, 2)
# A reduced picture may fall this little short of the size that is needed, as half of 480 does of 256.
_NEARLY = 0.9
_EXPECTED = "a path, encoded bytes, a PIL image, or a BGR uint8 array of shape [H, W, 3] with values 0 to 255"


@dataclass(frozen=True)
class LoadedImage:
    """Pixels, and the size of their source, which is larger after a reduced decoding."""

    pixels: np.ndarray
    width: int
    height: int

    @classmethod
    def of(cls, pixels: np.ndarray) -> "LoadedImage":
        return cls(pixels, pixels.shape[1], pixels.shape[0])


def _too_large(name: str, size: str, most: int) -> YolotinyError:
    advice = "Scale it down, or use --tile." if most == MAX_PIXELS else "Scale it down, or cut it into parts."
    return YolotinyError(f"{name} has {size} pixels; the limit is {most:,}. {advice}")


def _check_size(name: str, width: int, height: int, most: int) -> None:
    if width * height > most:
        raise _too_large(name, f"{width}x{height}", most)
    if not width * height:
        raise YolotinyError(f"{name} has no pixels ({width}x{height}). Give an image of at least 1x1.")


def _from_array(array: np.ndarray, name: str) -> np.ndarray:
    channels = 1 if array.ndim == 2 else array.shape[2] if array.ndim == 3 else 0
    if array.dtype != np.uint8 or channels not in (1, 3, 4):
        raise YolotinyError(f"{name} is a {array.dtype} array of shape {list(array.shape)}. Give {_EXPECTED}.")
    array = np.ascontiguousarray(array)
    return array if channels == 3 else cv2.cvtColor(array, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR)


def _from_16_bits(array: np.ndarray, name: str) -> np.ndarray:
    # Cameras store 10 or 12 bits in 16-bit files; scaled as 16 they would be nearly black.
    peak = int(array.max())
    bits = next((bits for bits in (8, 10, 12) if peak < 1 << bits), 16)
    if bits < 16 and peak:
        log.warning("%s is a 16-bit image whose values stop at %d; it was scaled as %d-bit data.", name, peak, bits)
    return _from_array(cv2.convertScaleAbs(array, alpha=255 / ((1 << bits) - 1)), name)


def _from_pillow(image: Image.Image, name: str) -> np.ndarray:
    if image.mode == "F":
        raise YolotinyError(f"{name} holds floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    upright = ImageOps.exif_transpose(image) or image
    if upright.mode.startswith("I"):
        return _from_16_bits(np.asarray(upright).clip(0, 65535).astype(np.uint16), name)
    opaque = upright.convert("RGBA") if upright.mode == "P" else upright
    return cv2.cvtColor(np.asarray(opaque.convert("RGB")), cv2.COLOR_RGB2BGR)


def _is_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Say whether a picture has 16-bit colour, of which Pillow would drop the low byte."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return data[24] == 16 if image.format == "PNG" else 16 in getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())


def _with_opencv(data: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    return pixels


def _reduction(width: int, height: int, needed: NeededSize) -> int:
    """Return the largest factor by which a JPEG can shrink and still have nearly the needed size."""
    needed_width, needed_height = needed(width, height)
    room = min(width / needed_width, height / needed_height) / _NEARLY
    return next((factor for factor in _REDUCTIONS if factor <= room), 1)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and mirror pixels as an EXIF orientation asks."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, _MIRRORS[orientation]) if orientation in _MIRRORS else pixels


def _jpeg_header(data: bytes) -> "Header | None":
    """Read the header of a colour or grey JPEG. None for any other file, and for the few that only Pillow reads."""
    if not data.startswith(_JPEG_START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, LookupError):  # The second is for a subsampling that simplejpeg has no name for.
        return None
    if colours not in ("YCbCr", "Gray", "RGB"):
        return None
    # Pillow reads a header in Python, which holds up all threads, for half as long as a small image's pixels take.
    return _header(Image.open(io.BytesIO(data), formats=_FORMATS)) if b"Exif" in data else Header(width, height)


def _jpeg_pixels(data: bytes, smallest: tuple[int, int] | None) -> np.ndarray | None:
    """Decode in full, or at the least fraction that has the `smallest` size. None if only Pillow can tell.

    A file that was cut short is refused.
    """
    size = {"min_width": smallest[0], "min_height": smallest[1]} if smallest else {}
    decode = partial(simplejpeg.decode_jpeg, data, "BGR", **size)
    try:
        return decode(strict=True)
    except ValueError as warning:
        if re.search("premature end of JPEG file", str(warning), re.IGNORECASE):
            raise ValueError("the JPEG ends before its last pixel") from None
        if re.search("premature end|instead of RST", str(warning), re.IGNORECASE):
            raise ValueError("the JPEG was cut short, and then closed with an end marker") from None
        # Many cameras pad the last block. After any other warning, such as for stray bytes, the rest is unchecked.
        return decode(strict=False) if "before marker 0xd9" in str(warning) else None


def _may_be_cut(data: bytes, pixels: np.ndarray) -> bool:
    """Say whether a JPEG is worth a second look. Decoders fill the blocks that a cut file lacks with mid grey."""
    corners = (pixels[0, 0], pixels[0, -1], pixels[-1, 0], pixels[-1, -1])
    # A progressive file that is cut lacks only detail, so its pixels show nothing.
    is_progressive = _JPEG_PROGRESSIVE in data
    lacks_end = data.rfind(_JPEG_END) < data.rfind(_JPEG_SCAN)
    return is_progressive or lacks_end or any(corner.tobytes() == _MID_GREY for corner in corners)


def _decode_jpeg(
    data: bytes, header: "Header", needed: NeededSize | None, decoder: JpegDecoder | None
) -> LoadedImage | None:
    if decoder:
        image = LoadedImage.of(decoder(data))
        is_whole = not _may_be_cut(data, image.pixels) or _jpeg_pixels(data, (1, 1)) is not None
        return image if is_whole else None
    factor = _reduction(*header.upright_size, needed) if needed else 1
    reduced = math.ceil(header.width / factor), math.ceil(header.height / factor)
    pixels = _jpeg_pixels(data, reduced if factor > 1 else None)
    return None if pixels is None else LoadedImage(_upright(pixels, header.orientation), *header.upright_size)


def _decode(data: bytes, name: str, needed: NeededSize | None, decoder: JpegDecoder | None, most: int) -> LoadedImage:
    if header := _jpeg_header(data):
        _check_size(name, header.width, header.height, most)
        if jpeg := _decode_jpeg(data, header, needed, decoder):
            return jpeg
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(name, *image.size, most)
    if (
        image.mode in ("L", "RGB")
        and image.format == "PNG"
        and data[24] == 8
        and image.width * image.height > MAX_PIXELS
    ):
        # Going through Pillow would hold three copies.
        return LoadedImage.of(_with_opencv(data, cv2.IMREAD_COLOR))
    if _is_deep_colour(image, data):
        return LoadedImage.of(_from_16_bits(_with_opencv(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH), name))
    return LoadedImage.of(_from_pillow(image, name))


def load_with_size(
    source: ImageLike,
    needed: NeededSize | None = None,
    decoder: JpegDecoder | None = None,
    most_pixels: int = MAX_PIXELS,
) -> LoadedImage:
    """Load an image. With `needed`, a large JPEG is decoded at a fraction of its size that is about enough."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The image"
    if isinstance(source, str | os.PathLike):
        source = read_bytes(source, MAX_IMAGE_BYTES)
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            if not len(source):
                raise YolotinyError(f"{name} is empty (0 bytes). Copy it again.")
            return _decode(bytes(source), name, needed, decoder, most_pixels)
        if isinstance(source, np.ndarray):
            if source.ndim in (2, 3):
                _check_size(name, source.shape[1], source.shape[0], most_pixels)
            pixels = _from_array(source, name)
        elif isinstance(source, Image.Image):
            _check_size(name, *source.size, most_pixels)
            pixels = _from_pillow(source, name)
        else:
            raise YolotinyError(f"{name} is a {type(source).__name__}. Give {_EXPECTED}.")
    except YolotinyError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "too many", most_pixels) from None
    except UnidentifiedImageError:
        raise YolotinyError(f"{name} is not an image, or its header is damaged. Use {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Decoders raise many kinds of error on damaged data.
        raise YolotinyError(f"{name} is truncated or damaged: {gist(error)}. Copy it again.") from error
    return LoadedImage.of(pixels)


def load_image(source: ImageLike) -> np.ndarray:
    """Load an image as upright BGR uint8 pixels."""
    return load_with_size(source).pixels


@dataclass(frozen=True)
class Header:
    """A picture's size as it is stored, and the EXIF orientation, from 1 to 8, that makes it upright."""

    width: int
    height: int
    orientation: int = 1

    @property
    def turned(self) -> bool:
        """Whether making it upright exchanges its width and height."""
        return self.orientation in (5, 6, 7, 8)

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.turned else (self.width, self.height)


def _header(image: Image.Image) -> Header:
    orientation = image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1
    return Header(*image.size, orientation if orientation in range(1, 9) else 1)


def read_image_header(path: PathLike) -> Header:
    """Read a picture's header, without its pixels."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return _header(image)
    except Exception:  # The full reader words the cause.
        picture = load_with_size(path)
        return Header(picture.width, picture.height)


def is_image_file(path: Path) -> bool:
    """Say whether a file is a picture, by its suffix or else by its first bytes."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(4).startswith((_JPEG_START, b"\x89PNG"))
    except OSError:
        return False


def list_images(folder: PathLike) -> list[Path]:
    """Return the images at any depth under `folder`, sorted, leaving out hidden files and folders."""
    found = []
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if not child.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if (path.is_file() or path.is_symlink()) and is_image_file(path))


def find_images(folder: PathLike) -> list[Path]:
    """Return the images under `folder`, or refuse a folder that has none."""
    paths = list_images(folder)
    if not paths:
        raise YolotinyError(f"{folder} is not a folder with images in it. Give a few like those it was trained on.")
    return paths


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    return cv2.imencode(suffix, pixels)[1].tobytes()


def save_image(path: PathLike, pixels: np.ndarray) -> None:
    """Write pixels as PNG or JPEG, whichever the name asks for."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".jpg", ".jpeg"):
        raise YolotinyError(f"{path} does not say which kind of picture to write. End the name in .png or .jpg.")
    write_file(path, encode_image(pixels, suffix))
