"""The export's own numbers."""

import json
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXPORT = json.loads((HERE / "export.json").read_bytes())
INPUT = EXPORT["input"]
RULE = EXPORT["box_rule"]
FULL_SIZE = INPUT["width"], INPUT["height"]


def scaled_size(width, height):
    """Return the size that an image has on the input."""
    if INPUT["resize"] == "stretch":
        return FULL_SIZE
    scale = min(FULL_SIZE[0] / width, FULL_SIZE[1] / height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def place(width, height):
    """Return for an image of this size the input's size, and the image's left and top, and its size there."""
    size = scaled_size(width, height)
    full = next((one for one in INPUT.get("canvases", ()) if one[0] >= size[0] and one[1] >= size[1]), FULL_SIZE)
    corner = (0, 0) if INPUT["resize"] == "top-left" else ((full[0] - size[0]) // 2, (full[1] - size[1]) // 2)
    return full, corner, size
