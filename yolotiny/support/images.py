"""Turn a path, encoded bytes, a PIL image or an array into upright BGR uint8 pixels."""

import io
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from yolotiny.errors import YolotinyError, gist, log
from yolotiny.support.files import PathLike, read_bytes, write_file

ImageLike = PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 << 20
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"})

# Pillow knows more formats, but some of them start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_ORIENTATION = 0x0112
_BITS_PER_SAMPLE = 258
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_EXPECTED = "a path, encoded bytes, a PIL image, or a BGR uint8 array of shape [H, W, 3] with values 0 to 255"


@dataclass(frozen=True)
class Picture:
    """Pixels, and the size of their source, which is larger after a reduced decoding."""

    pixels: np.ndarray
    width: int
    height: int

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Picture":
        return cls(pixels, pixels.shape[1], pixels.shape[0])


def _too_large(name: str, size: str) -> YolotinyError:
    return YolotinyError(f"{name} has {size} pixels; the limit is {MAX_PIXELS:,}. Scale it down or cut it into tiles.")


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(name, f"{width}x{height}")
    if not width * height:
        raise YolotinyError(f"{name} has no pixels ({width}x{height}). Give an image of at least 1x1.")


def _from_array(array: np.ndarray, name: str) -> np.ndarray:
    channels = 1 if array.ndim == 2 else array.shape[2] if array.ndim == 3 else 0
    if array.dtype != np.uint8 or channels not in (1, 3, 4):
        raise YolotinyError(f"{name} is a {array.dtype} array of shape {list(array.shape)}. Give {_EXPECTED}.")
    _check_size(name, array.shape[1], array.shape[0])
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
    _check_size(name, *image.size)
    if image.mode == "F":
        raise YolotinyError(f"{name} holds floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    upright = ImageOps.exif_transpose(image) or image
    if upright.mode.startswith("I"):
        return _from_16_bits(np.asarray(upright).clip(0, 65535).astype(np.uint16), name)
    opaque = upright.convert("RGBA") if upright.mode == "P" else upright
    return cv2.cvtColor(np.asarray(opaque.convert("RGB")), cv2.COLOR_RGB2BGR)


def _is_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Pillow drops the low byte of 16-bit colour."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return data[24] == 16 if image.format == "PNG" else 16 in getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())


def _with_opencv(data: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    return pixels


def _upright_size(image: Image.Image) -> tuple[int, int]:
    turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def _jpeg_header(data: bytes) -> tuple[int, int, int, int] | None:
    """Return the width, the height, the channels and where the pixels start. Pillow takes far longer over this."""
    position = 2
    frame = None
    while data.startswith(b"\xff\xd8") and position + 10 <= len(data) and data[position] == 0xFF:
        marker, length, _, height, width, channels = struct.unpack_from(">xBHBHHB", data, position)
        if marker == _START_OF_SCAN:
            return frame and (*frame, position)
        if marker in _FRAME_MARKERS:
            frame = frame or (width, height, channels)
        position += 2 + length
    return None


def _decode_jpeg(data: bytes, enough: tuple[int, int] | None) -> Picture:
    if enough:
        width, height = _upright_size(Image.open(io.BytesIO(data), formats=_FORMATS))
        for factor, flags in _REDUCTIONS.items():
            if width >= factor * enough[0] and height >= factor * enough[1]:
                return Picture(_with_opencv(data, flags), width, height)
    return Picture.of(_with_opencv(data, cv2.IMREAD_COLOR))


def _decode(data: bytes, name: str, enough: tuple[int, int] | None) -> Picture:
    if header := _jpeg_header(data):
        width, height, channels, start = header
        _check_size(name, width, height)
        # Some OpenCV versions fill a missing end with grey.
        if data.rfind(b"\xff\xd9") < start:
            raise ValueError("the JPEG ends before its last pixel")
        if channels in (1, 3):
            return _decode_jpeg(data, enough)
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(name, *image.size)
    if _is_deep_colour(image, data):
        pixels = _from_16_bits(_with_opencv(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH), name)
    else:
        pixels = _from_pillow(image, name)
    return Picture.of(pixels)


def load_picture(source: ImageLike, enough: tuple[int, int] | None = None) -> Picture:
    """Load an image. With `enough`, a large JPEG is decoded at a fraction that still has that width and height."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The image"
    if isinstance(source, str | os.PathLike):
        source = read_bytes(source, MAX_IMAGE_BYTES)
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            if not len(source):
                raise YolotinyError(f"{name} is empty (0 bytes). Copy it again.")
            return _decode(bytes(source), name, enough)
        if isinstance(source, np.ndarray):
            pixels = _from_array(source, name)
        elif isinstance(source, Image.Image):
            pixels = _from_pillow(source, name)
        else:
            raise YolotinyError(f"{name} is a {type(source).__name__}. Give {_EXPECTED}.")
    except YolotinyError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "too many") from None
    except UnidentifiedImageError:
        raise YolotinyError(f"{name} is not an image, or its header is damaged. Use {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Decoders raise many kinds of error on damaged data.
        raise YolotinyError(f"{name} is truncated or damaged: {gist(error)}. Copy it again.") from error
    return Picture.of(pixels)


def load_image(source: ImageLike) -> np.ndarray:
    return load_picture(source).pixels


def image_size(path: PathLike) -> tuple[int, int]:
    """Return the upright width and height, from the header where it can be read."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return _upright_size(image)
    except Exception:  # The full reader words the cause.
        picture = load_picture(path)
        return picture.width, picture.height


def is_image_file(path: Path) -> bool:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(4).startswith((b"\xff\xd8\xff", b"\x89PNG"))
    except OSError:
        return False


def list_images(folder: PathLike) -> list[Path]:
    """Return the images at any depth under `folder`, sorted, leaving out hidden files and folders."""
    found = []
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if not child.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if (path.is_file() or path.is_symlink()) and is_image_file(path))


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    return cv2.imencode(suffix, pixels)[1].tobytes()


def save_image(path: PathLike, pixels: np.ndarray) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".jpg", ".jpeg"):
        raise YolotinyError(f"{path} does not say which kind of picture to write. End the name in .png or .jpg.")
    write_file(path, encode_image(pixels, suffix))
