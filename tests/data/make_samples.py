"""Make the manual's samples from the drawn shapes: python tests/data/make_samples.py"""

import json
from pathlib import Path

import av
import cv2
import numpy as np

HERE = Path(__file__).parent
COCO = json.loads((HERE / "shapes/instances.json").read_text())
IMAGES = {one["id"]: cv2.imread(str(HERE / "shapes/images" / one["file_name"])) for one in COCO["images"]}
SIDE = 320
STEP = 4


def class_folders():
    for category in COCO["categories"]:
        folder = HERE / "shape-classes" / category["name"]
        folder.mkdir(parents=True, exist_ok=True)
        boxes = [one for one in COCO["annotations"] if one["category_id"] == category["id"]]
        for number, one in enumerate(boxes[:5]):
            x, y, width, height = map(int, one["bbox"])
            crop = IMAGES[one["image_id"]][y : y + height, x : x + width]
            cv2.imwrite(str(folder / f"{number}.jpg"), cv2.resize(crop, (64, 64)))


def conveyor():
    """The first image moves in from the right and out to the left, so each of its shapes crosses the middle once."""
    first = next(iter(IMAGES.values()))
    empty = np.full_like(first, np.median(first, (0, 1)))
    belt = np.hstack([empty, first, empty])
    with av.open(str(HERE / "conveyor.mp4"), "w") as video:
        stream = video.add_stream("libx264", rate=30, options={"crf": "26"})
        stream.width = stream.height = SIDE
        for left in range(SIDE // 4, 7 * SIDE // 4, STEP):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(belt[:, left : left + SIDE]), "bgr24")
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


class_folders()
conveyor()
