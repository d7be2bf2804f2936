"""Choose the self-test's images, and store them so that every runner can decode them."""

from collections.abc import Sequence
from pathlib import Path

import cv2

from yolotiny.arrays import evenly_spaced
from yolotiny.files.disk import packaged
from yolotiny.images.drawn import drawn_scenes
from yolotiny.images.finding import list_images
from yolotiny.images.loading import encode_image, load_image

_MOST_IMAGES = 3
_LONGEST_SIDE = 1280
# Higher than it is wide, where most photographs are the other way round.
_SCENE_SIZE = (283, 347)
_COLOURFUL_SCENE = 5


def _pixels_alone(path: Path) -> bytes:
    """Encode an image anew, which leaves behind its metadata, such as where a photo was taken."""
    pixels = load_image(path)
    if (shrink := max(pixels.shape) / _LONGEST_SIDE) > 1:
        size = [max(1, round(side / shrink)) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return encode_image(pixels, ".jpg")


def write_images(folder: Path, given: Sequence[Path]) -> list[Path]:
    """Store a few of the user's images, or else the demo's, and one drawn scene.

    That scene has colour and fine texture. So a wrong channel order or resize shows even if the others have neither.
    """
    ours = map(Path.read_bytes, list_images(packaged("demo")))
    chosen = map(_pixels_alone, evenly_spaced(given, _MOST_IMAGES)) if given else ours
    files = {f"image-{number}.jpg": data for number, data in enumerate(chosen, 1)}
    files["scene.jpg"] = encode_image(drawn_scenes(*_SCENE_SIZE)[_COLOURFUL_SCENE], ".jpg")
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]
