"""From pixels to network input, and from input coordinates back to the source.

OpenCV is imported where it is used, so that reading a model's settings does not load it.
"""

from dataclasses import dataclass

import numpy as np

from yolotiny.errors import choose

GREY = 128
# The shares of red, green and blue in a one-channel input: exactly those of OpenCV.
GREY_WEIGHTS = (9798 / 32768, 19235 / 32768, 3735 / 32768)
RESIZE_MODES = ("letterbox", "stretch")
CHANNEL_ORDERS = ("rgb", "bgr")
# Mean and divisor of red, green and blue, in pixel values.
NORMALIZATIONS = {
    "unit": ((0.0,) * 3, (255.0,) * 3),
    "symmetric": ((127.5,) * 3, (127.5,) * 3),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "none": ((0.0,) * 3, (1.0,) * 3),
}


@dataclass(frozen=True)
class Placement:
    """Where a source picture lies on the network's canvas."""

    left: int
    top: int
    width: int
    height: int

    def _offset_and_scale(self, source_width: int, source_height: int) -> tuple[np.ndarray, np.ndarray]:
        scale = [self.width / source_width, self.height / source_height]
        return np.array([self.left, self.top] * 2, np.float32), np.array(scale * 2, np.float32)

    def to_source(self, boxes: np.ndarray, width: int, height: int) -> np.ndarray:
        offset, scale = self._offset_and_scale(width, height)
        return np.minimum(np.maximum((boxes - offset) / scale, 0), np.array([width, height] * 2, np.float32))

    def to_canvas(self, boxes: np.ndarray, width: int, height: int) -> np.ndarray:
        offset, scale = self._offset_and_scale(width, height)
        return boxes * scale + offset


@dataclass(frozen=True)
class Preprocessing:
    width: int
    height: int
    resize: str = "letterbox"
    normalize: str = "unit"
    channels: str = "rgb"
    planes: int = 3

    def __post_init__(self) -> None:
        choose("resize", self.resize, RESIZE_MODES)
        choose("normalize", self.normalize, NORMALIZATIONS)
        choose("channels", self.channels, CHANNEL_ORDERS)

    @property
    def mean_and_divisor(self) -> tuple[np.ndarray, np.ndarray]:
        """One value for each input plane, in the network's channel order."""
        pair = np.array(NORMALIZATIONS[self.normalize], np.float32)
        if self.planes == 1:
            pair = pair.mean(1, keepdims=True)
        mean, divisor = pair if self.channels == "rgb" else pair[:, ::-1].copy()
        return mean, divisor

    def fit(self, pixels: np.ndarray, trim_to: int = 0) -> tuple[np.ndarray, Placement]:
        """Resize BGR pixels onto the canvas. With `trim_to`, letterbox padding stops at the next multiple of it."""
        import cv2

        width, height = canvas_width, canvas_height = self.width, self.height
        if self.resize == "letterbox":
            scale = min(width / pixels.shape[1], height / pixels.shape[0])
            width = max(1, round(pixels.shape[1] * scale))
            height = max(1, round(pixels.shape[0] * scale))
            if trim_to:
                canvas_width = width + -width % trim_to
                canvas_height = height + -height % trim_to
        left = (canvas_width - width) // 2
        top = (canvas_height - height) // 2
        canvas = np.full((canvas_height, canvas_width, 3), GREY, np.uint8)
        cv2.resize(pixels, (width, height), dst=canvas[top : top + height, left : left + width])
        return canvas, Placement(left, top, width, height)

    def in_channel_order(self, canvases: np.ndarray) -> np.ndarray:
        """Turn BGR uint8 [N, H, W, 3] into the network's channels, still uint8 [N, H, W, C]."""
        import cv2

        if self.planes == 3 and self.channels == "bgr":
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
        return np.ascontiguousarray(pixels[..., ::-1] if self.channels == "rgb" else pixels)
