"""From pixels to network input, and from input coordinates back to the source.

OpenCV is imported where it is used, so that reading a model's settings does not load it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.arrays import tidy
from yolotiny.errors import YolotinyError
from yolotiny.string_enum import StringEnum

GREY = 128
# The shares of red, green and blue in a one-channel input: exactly those of OpenCV.
GREY_WEIGHTS = (9798 / 32768, 19235 / 32768, 3735 / 32768)


class Resize(StringEnum):
    """How an image is brought to the input size: whole on a plain canvas, or stretched to fill it."""

    # In the middle of the canvas.
    LETTERBOX = "letterbox"
    # With all the padding below and to the right.
    TOP_LEFT = "top-left"
    STRETCH = "stretch"


class Channels(StringEnum):
    """The order in which the network takes the colours."""

    RGB = "rgb"
    BGR = "bgr"


class Interpolation(StringEnum):
    """How pixels are resampled, in the order of OpenCV's codes."""

    NEAREST = "nearest"
    LINEAR = "linear"
    CUBIC = "cubic"
    AREA = "area"
    LANCZOS = "lanczos"

    @property
    def opencv_code(self) -> int:
        return list(Interpolation).index(self)


@dataclass(frozen=True)
class Normalization:
    """The network takes (pixel - mean) / std. Both are in pixel values, for red, green and blue."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Sequence[float], std: Sequence[float], unit: float = 1) -> "Normalization":
        """Take one number or three for each, in multiples of `unit`."""
        usable = len(mean) in (1, 3) and len(std) in (1, 3) and np.isfinite([*mean, *std]).all() and min(std) > 0
        if not usable:
            raise YolotinyError(
                f"The mean {list(mean)} and std {list(std)} cannot be used. Give one number or three for each, "
                "with every std above 0."
            )
        means = tuple(tidy(value * unit) for value in np.resize(mean, 3))
        stds = tuple(tidy(value * unit) for value in np.resize(std, 3))
        return cls(means, stds)

    @property
    def name(self) -> str:
        return next((name for name, known in NORMALIZATIONS.items() if known == self), "custom")


NORMALIZATIONS = {
    "unit": Normalization((0.0,) * 3, (255.0,) * 3),
    "symmetric": Normalization((127.5,) * 3, (127.5,) * 3),
    "imagenet": Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "none": Normalization((0.0,) * 3, (1.0,) * 3),
}


@dataclass(frozen=True)
class Placement:
    """Where a source image lies on the network's canvas."""

    left: int
    top: int
    width: int
    height: int

    def _offset_and_scale(self, source_width: int, source_height: int) -> tuple[np.ndarray, np.ndarray]:
        scale = [self.width / source_width, self.height / source_height]
        return np.array([self.left, self.top] * 2, np.float32), np.array(scale * 2, np.float32)

    def to_source(self, boxes: np.ndarray, width: int, height: int) -> np.ndarray:
        """Move boxes from the canvas onto a source of this size, and clip them to it."""
        offset, scale = self._offset_and_scale(width, height)
        return np.minimum(np.maximum((boxes - offset) / scale, 0), np.array([width, height] * 2, np.float32))

    def clipped(self, boxes: np.ndarray) -> np.ndarray:
        """Clip boxes on the canvas to the image."""
        low = np.array([self.left, self.top] * 2, np.float32)
        high = np.array([self.left + self.width, self.top + self.height] * 2, np.float32)
        return np.minimum(np.maximum(boxes, low), high)

    def to_canvas(self, boxes: np.ndarray, width: int, height: int) -> np.ndarray:
        """Move boxes from a source of this size onto the canvas."""
        offset, scale = self._offset_and_scale(width, height)
        return boxes * scale + offset


@dataclass(frozen=True)
class Preprocessing:
    """The steps from an image to the network's input."""

    width: int
    height: int
    resize: Resize = Resize.LETTERBOX
    normalize: Normalization = NORMALIZATIONS["unit"]
    channels: Channels = Channels.RGB
    planes: int = 3
    interpolation: Interpolation = Interpolation.LINEAR
    # The pixel value of the canvas around the image.
    padding: int = GREY
    # Smaller inputs that an export also takes, smallest first. An image goes on the first that holds it.
    canvases: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        if self.padding not in range(256):
            raise YolotinyError(f"padding cannot be {self.padding!r}. Give a pixel value from 0 to 255.")

    @property
    def keeps_aspect(self) -> bool:
        """Whether an image keeps its shape, and so may leave padding."""
        return self.resize != Resize.STRETCH

    @property
    def mean_and_divisor(self) -> tuple[np.ndarray, np.ndarray]:
        """One value for each input plane, in the network's channel order."""
        pair = np.array([self.normalize.mean, self.normalize.std], np.float32)
        if self.planes == 1:
            pair = pair.mean(1, keepdims=True)
        mean, divisor = pair if self.channels == Channels.RGB else pair[:, ::-1].copy()
        return mean, divisor

    def canvas_size(self, width: int, height: int, trim_to: int = 0) -> tuple[int, int]:
        """Return the size of the input for an image. With `trim_to`, multiples of it are cut from letterbox padding."""
        width, height = self.scaled_size(width, height)
        if trim_to and not self.canvases:
            return width + (self.width - width) % trim_to, height + (self.height - height) % trim_to
        return next((one for one in self.canvases if one[0] >= width and one[1] >= height), (self.width, self.height))

    def fit(self, pixels: np.ndarray, trim_to: int = 0) -> tuple[np.ndarray, Placement]:
        """Resize BGR pixels onto the canvas."""
        import cv2

        width, height = self.scaled_size(pixels.shape[1], pixels.shape[0])
        canvas_width, canvas_height = self.canvas_size(pixels.shape[1], pixels.shape[0], trim_to)
        is_centred = self.resize != Resize.TOP_LEFT
        left = (canvas_width - width) // 2 if is_centred else 0
        top = (canvas_height - height) // 2 if is_centred else 0
        canvas = np.empty((canvas_height, canvas_width, 3), np.uint8)
        target = canvas[top : top + height, left : left + width]
        if target.shape != canvas.shape:
            canvas.fill(self.padding)
        cv2.resize(pixels, (width, height), dst=target, interpolation=self.interpolation.opencv_code)
        return canvas, Placement(left, top, width, height)

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that an image of this size has on the canvas."""
        if not self.keeps_aspect:
            return self.width, self.height
        scale = min(self.width / width, self.height / height)
        return max(1, round(width * scale)), max(1, round(height * scale))

    def in_channel_order(self, canvases: np.ndarray) -> np.ndarray:
        """Turn BGR uint8 [N, H, W, 3] into the network's channels, still uint8 [N, H, W, C]."""
        import cv2

        if self.planes == 3 and self.channels == Channels.BGR:
            return np.ascontiguousarray(canvases)
        code = cv2.COLOR_BGR2GRAY if self.planes == 1 else cv2.COLOR_BGR2RGB
        return cv2.cvtColor(canvases.reshape(-1, *canvases.shape[2:]), code).reshape(*canvases.shape[:3], self.planes)

    def to_input(self, canvases: np.ndarray) -> np.ndarray:
        """Turn BGR uint8 [N, H, W, 3] into the network's float32 [N, C, H, W]."""
        import cv2

        mean, divisor = self.mean_and_divisor
        tables = (np.arange(256, dtype=np.float32) - mean[:, None]) / divisor[:, None]
        result = np.empty((len(canvases), self.planes, *canvases.shape[1:3]), np.float32)
        for canvas, target in zip(self.in_channel_order(canvases), result, strict=True):
            for index, plane in enumerate(cv2.split(canvas)):
                cv2.LUT(plane, tables[index], dst=target[index])
        return result

    def to_pixels(self, planes: np.ndarray) -> np.ndarray:
        """Undo `to_input` for one image of shape [C, H, W]."""
        mean, divisor = self.mean_and_divisor
        pixels = np.rint(planes.transpose(1, 2, 0) * divisor + mean).clip(0, 255).astype(np.uint8)
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
        return np.ascontiguousarray(pixels[..., ::-1] if self.channels == Channels.RGB else pixels)
