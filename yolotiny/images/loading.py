"""Turn a path, encoded bytes, a PIL image or an array into upright BGR uint8 pixels."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Union

import cv2
import numpy as np

from yolotiny.errors import YolotinyError, gist, log
from yolotiny.extras import require
from yolotiny.files.disk import PathLike, read_bytes
from yolotiny.images.deep_pixels import floats_to_8_bits, to_8_bits
from yolotiny.images.finding import HEIC_MARKS
from yolotiny.images.jpeg import (
    Header,
    JpegDecoder,
    NeededSize,
    decode_jpeg,
    header_of,
    is_motion_jpeg,
    jpeg_header,
    pillow,
)

if TYPE_CHECKING:
    from PIL.Image import Image

ImageLike = Union[PathLike, bytes, bytearray, memoryview, "Image", np.ndarray]

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 << 20

# Pillow knows more formats, but some of them start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_BITS_PER_SAMPLE = 258
_FLOAT_SAMPLES = 3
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


def rgb_as_bgr(array: np.ndarray) -> np.ndarray:
    """Return RGB or RGBA pixels as BGR, which also turns BGR into RGB. Any other array is only copied."""
    has_colours = array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (3, 4) and array.size
    return cv2.cvtColor(array, cv2.COLOR_RGB2BGR) if has_colours else array.copy()


def _from_pillow(image: "Image", name: str) -> np.ndarray:
    upright = pillow("ImageOps").exif_transpose(image) or image
    if upright.mode == "F":
        return _from_array(floats_to_8_bits(np.asarray(upright), name), name)
    if upright.mode.startswith("I"):
        return _from_array(to_8_bits(np.asarray(upright).clip(0, 65535).astype(np.uint16), name), name)
    opaque = upright.convert("RGBA") if upright.mode == "P" else upright
    return cv2.cvtColor(np.asarray(opaque.convert("RGB")), cv2.COLOR_RGB2BGR)


def _is_deep_colour(image: "Image", data: bytes) -> bool:
    """Say whether an image has 16-bit colour, of which Pillow would drop the low byte."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return data[24] == 16 if image.format == "PNG" else 16 in getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())


def _with_opencv(data: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    return pixels


def _float_tiff_size(data: bytes) -> tuple[int, int] | None:
    """Return the size of a TIFF with floating-point samples, which Pillow opens only if it is grey."""
    tiff = pillow("TiffImagePlugin")
    if not data.startswith(tuple(tiff.PREFIXES)):
        return None
    is_big_tiff = data[2] == ord("+")
    tags = tiff.ImageFileDirectory_v2(data[: 16 if is_big_tiff else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    if _FLOAT_SAMPLES not in tags.get(tiff.SAMPLEFORMAT, ()):
        return None
    return tags[tiff.IMAGEWIDTH], tags[tiff.IMAGELENGTH]


def _decode_floats(data: bytes, name: str) -> LoadedImage:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise YolotinyError(f"{name} holds floating-point samples that cannot be decoded. Save it with 8 or 16 bits.")
    return LoadedImage.of(_from_array(floats_to_8_bits(pixels, name), name))


def _decode_heic(data: bytes, name: str, most: int) -> LoadedImage:
    """Decode an iPhone's photo. The library turns it upright, and brings 10 bits down to 8."""
    photo = require("pi_heif", f"{name} is a HEIC image. Reading it").open_heif(io.BytesIO(data))
    _check_size(name, photo.size[0], photo.size[1], most)
    return LoadedImage.of(
        _from_pillow(pillow().frombytes(photo.mode, photo.size, photo.data, "raw", photo.mode, photo.stride), name)
    )


def _decode(data: bytes, name: str, needed: NeededSize | None, decoder: JpegDecoder | None, most: int) -> LoadedImage:
    # AVIF shares one of these marks, and then names itself next.
    if data[4:12] in HEIC_MARKS and b"avif" not in data[:64]:
        return _decode_heic(data, name, most)
    if header := jpeg_header(data):
        if is_motion_jpeg(data):
            raise YolotinyError(
                f"{name} holds many JPEG frames, and so is a video. Give it a name that ends in .mjpeg."
            )
        _check_size(name, header.width, header.height, most)
        if (pixels := decode_jpeg(data, header, needed, decoder)) is not None:
            return LoadedImage(pixels, *header.upright_size)
    if size := _float_tiff_size(data):
        _check_size(name, *size, most)
        return _decode_floats(data, name)
    image = pillow().open(io.BytesIO(data), formats=_FORMATS)
    _check_size(name, image.width, image.height, most)
    if image.format != "MPO" and getattr(image, "is_animated", False):
        log.warning("%s holds several frames or pages, of which only the first is read.", name)
    if (
        image.mode in ("L", "RGB")
        and image.format == "PNG"
        and data[24] == 8
        and image.width * image.height > MAX_PIXELS
    ):
        # Going through Pillow would hold three copies.
        return LoadedImage.of(_with_opencv(data, cv2.IMREAD_COLOR))
    if _is_deep_colour(image, data):
        return LoadedImage.of(to_8_bits(_with_opencv(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH), name))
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
        elif isinstance(source, pillow().Image):
            _check_size(name, source.width, source.height, most_pixels)
            pixels = _from_pillow(source, name)
        else:
            raise YolotinyError(f"{name} is a {type(source).__name__}. Give {_EXPECTED}.")
    except YolotinyError:
        raise
    except (pillow().DecompressionBombError, pillow().DecompressionBombWarning):
        raise _too_large(name, "too many", most_pixels) from None
    except pillow().UnidentifiedImageError:
        raise YolotinyError(
            f"{name} is not an image, or its header is damaged. Use {', '.join(_FORMATS)} or HEIC."
        ) from None
    except Exception as error:  # Decoders raise many kinds of error on damaged data.
        raise YolotinyError(f"{name} is truncated or damaged: {gist(error)}. Copy it again.") from error
    return LoadedImage.of(pixels)


def load_image(source: ImageLike) -> np.ndarray:
    """Load an image as upright BGR uint8 pixels."""
    return load_with_size(source).pixels


def read_image_header(path: PathLike) -> Header:
    """Read an image's header, without its pixels."""
    try:
        with pillow().open(path, formats=_FORMATS) as image:
            return header_of(image)
    except Exception:  # The full reader words the cause.
        loaded = load_with_size(path)
        return Header(loaded.width, loaded.height)


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    return cv2.imencode(suffix, pixels)[1].tobytes()


def image_suffix(path: PathLike) -> str:
    """Return the suffix of an image to write, which must be that of a PNG or a JPEG."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".jpg", ".jpeg"):
        raise YolotinyError(f"{path} does not say which kind of image to write. End the name in .png or .jpg.")
    return suffix
