"""Choose the self-test's images, and store them so that every runner can decode them."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from yolotiny.support.arrays import evenly_spaced
from yolotiny.support.files import packaged
from yolotiny.support.image_files import list_images
from yolotiny.support.images import encode_image, load_image
from yolotiny.verifying.candidates.probes import drawn_scenes

_MOST_IMAGES = 3
_MOST_COPIED_BYTES = 4 << 20
_LONGEST_PNG_SIDE = 1280
# Higher than it is wide, where most photographs are the other way round.
_SCENE_SIZE = (283, 347)
_COLOURFUL_SCENE = 5


def _portable(path: Path) -> tuple[str, bytes]:
    """Return a suffix and contents: an ordinary JPEG as it is, and anything else as an 8-bit PNG."""
    pixels = load_image(path)
    data = path.read_bytes()
    if data.startswith(b"\xff\xd8") and len(data) <= _MOST_COPIED_BYTES:
        plainly_decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        if np.array_equal(plainly_decoded, pixels):
            return ".jpg", data
    if (shrink := max(pixels.shape) / _LONGEST_PNG_SIDE) > 1:
        size = [max(1, round(side / shrink)) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return ".png", encode_image(pixels, ".png")


def write_images(folder: Path, given: Sequence[Path]) -> list[Path]:
    """Store a few of the user's images, or else the demo's, and one drawn scene.

    That scene has colour and fine texture. So a wrong channel order or resize shows even if the others have neither.
    """
    chosen = evenly_spaced(given or list_images(packaged("demo")), _MOST_IMAGES)
    files = {f"image-{number}{suffix}": data for number, (suffix, data) in enumerate(map(_portable, chosen), 1)}
    files["scene.jpg"] = encode_image(drawn_scenes(*_SCENE_SIZE)[_COLOURFUL_SCENE], ".jpg")
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]
