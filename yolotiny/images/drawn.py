"""Images to test a model on, when the user gives none."""

import cv2
import numpy as np

# Each scene's brightness, its contrast, and how colourful it is. A quantised model clips on those unlike its own data.
_LOOKS = (
    (120, 65, 0.35),
    (110, 55, 0.7),
    (180, 30, 0.5),
    (70, 35, 0.4),
    (130, 80, 0.2),
    (150, 45, 1.0),
    (100, 70, 0.3),
    (190, 20, 0.6),
    (125, 60, 0.45),
    (90, 25, 1.0),
    (115, 75, 0.5),
    (160, 50, 0.3),
)
_SHAPES = 150
_SMALLEST_SHARE = 0.02
_LARGEST_SHARE = 0.3
_TEXTURE = 0.5


def seeded_images(count: int, width: int, height: int) -> np.ndarray:
    """Draw patches at several scales, which drive the layers more as photographs do than noise would."""
    random = np.random.RandomState(0)
    total = np.zeros((count, height, width, 3), np.int32)
    for cell, weight in ((61, 8), (23, 4), (7, 3), (1, 1)):
        shape = (count, height // cell + 1, width // cell + 1)
        patches = (2 * random.randint(0, 256, (*shape, 1)) + random.randint(0, 256, (*shape, 3))) // 3
        total += weight * patches.repeat(cell, 1).repeat(cell, 2)[:, :height, :width]
    return (total // 16).astype(np.uint8)


def _scene(width: int, height: int, look: tuple[float, float, float], random: "np.random.RandomState") -> np.ndarray:
    """Heap shapes of all sizes on one another, which gives the edges and the plain areas that photographs have."""
    brightness, contrast, colourfulness = look
    canvas = np.full((height, width, 3), brightness, np.uint8)
    reaches = max(width, height) / random.uniform(1 / _LARGEST_SHARE, 1 / _SMALLEST_SHARE, _SHAPES)
    for reach in np.sort(reaches)[::-1]:
        colour = brightness + contrast * (random.randn() + colourfulness * random.randn(3))
        corners = random.choice([3, 4, 24])
        angles = np.linspace(0, 2 * np.pi, corners, endpoint=False) + np.pi / 4
        outline = np.column_stack([np.cos(angles), np.sin(angles)]) * reach * np.exp(random.randn(2) / 3)
        points = (outline + random.rand(2) * [width, height]).astype(np.int32)
        cv2.fillPoly(canvas, [points], colour.clip(0, 255).tolist(), cv2.LINE_AA)
    return canvas


def drawn_scenes(width: int, height: int) -> list[np.ndarray]:
    """Draw the same few BGR scenes each time."""
    random = np.random.RandomState(0)
    textures = seeded_images(len(_LOOKS), width, height).astype(np.float32) - 128
    return [
        (_scene(width, height, look, random) + _TEXTURE * look[1] / 64 * texture).clip(0, 255).astype(np.uint8)
        for look, texture in zip(_LOOKS, textures, strict=True)
    ]
