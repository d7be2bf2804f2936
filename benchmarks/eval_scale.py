"""The time and memory of `eval` on stored detections, for 10,000 images and for 100,000, and for one dense image.

Each image has 7 true boxes of 80 classes, as in COCO, and the 100 detections that AP counts at most.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import YOLOTINY, measured, print_table

import yolotiny

TRUE_BOXES = 7


def write_set(folder, count, detections, classes=80):
    random = np.random.default_rng(0)
    annotations = []
    with (folder / "lines.jsonl").open("w") as lines, (folder / "results.json").open("w") as results:
        results.write("[")
        for image in range(count):
            boxes = random.uniform([0, 0, 20, 20], [400, 300, 200, 150], (detections, 4)).round(2)
            class_ids = random.integers(classes, size=detections).tolist()
            truth = (boxes[:TRUE_BOXES] + random.normal(0, 5, (TRUE_BOXES, 4))).round(2).tolist()
            scores = (random.uniform(0.02, 1, detections) * np.where(np.arange(detections) < TRUE_BOXES, 1, 0.4)).round(
                5
            )
            annotations += [
                {"image_id": image, "category_id": one + 1, "bbox": box}
                for box, one in zip(truth, class_ids, strict=False)
            ]
            rows = list(zip(boxes.tolist(), class_ids, scores.tolist(), strict=True))
            found = [
                {
                    "label": f"class {one}",
                    "class_id": one,
                    "score": score,
                    "box": [x, y, round(x + w, 2), round(y + h, 2)],
                }
                for (x, y, w, h), one, score in rows
            ]
            lines.write(json.dumps({"source": f"{image}.jpg", "width": 640, "height": 480, "detections": found}) + "\n")
            entries = [
                {"image_id": image, "category_id": one + 1, "bbox": box, "score": score} for box, one, score in rows
            ]
            results.write("," * bool(image) + json.dumps(entries)[1:-1])
        results.write("]")
    images = [{"id": image, "file_name": f"{image}.jpg", "width": 640, "height": 480} for image in range(count)]
    categories = [{"id": one + 1, "name": f"class {one}"} for one in range(classes)]
    (folder / "truth.json").write_text(
        json.dumps({"images": images, "categories": categories, "annotations": annotations})
    )


def dense_seconds(folder, count, side):
    """Score one image with this many true boxes in a square, and a detection on each."""
    random = np.random.default_rng(0)
    boxes = random.uniform([0, 0, 10, 10], [side, side, 60, 60], (count, 4))
    place = {"image_id": 1, "category_id": 1}
    truth = [{**place, "bbox": box} for box in boxes.tolist()]
    found = [{**place, "bbox": (box + random.normal(0, 2, 4)).tolist(), "score": random.random()} for box in boxes]
    content = {"images": [{"id": 1, "file_name": "1.jpg"}], "categories": [{"id": 1, "name": "a"}]}
    (folder / "truth.json").write_text(json.dumps({**content, "annotations": truth}))
    (folder / "found.json").write_text(json.dumps(found))
    start = time.perf_counter()
    yolotiny.evaluate(folder / "found.json", folder / "truth.json", max_boxes=count)
    return time.perf_counter() - start


def dense_table():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (300, 3000):
            for name, side in (("grows with them", 60 * (10 * count) ** 0.5), ("stays", 60 * count**0.5)):
                cases = ((count, 60 * count**0.5), (10 * count, side))
                few, many = (min(dense_seconds(Path(scratch), *case) for _ in range(3)) for case in cases)
                rows.append([f"{count:,}", name, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}"])
    print_table(["Boxes", "The image", "Time", "With ten times the boxes", "Ratio"], rows)


def main():
    dense_table()
    detections = int(sys.argv[1]) if sys.argv[1:] else 100
    figures = {}
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            write_set(folder := Path(scratch), count, detections)
            for name in ("lines.jsonl", "results.json"):
                *figures[name, count], status = measured(
                    [*YOLOTINY, "eval", folder / name, "--data", folder / "truth.json"]
                )
                assert status == 0
    rows = []
    for name in ("lines.jsonl", "results.json"):
        (small, _), (large, peak) = figures[name, 10_000], figures[name, 100_000]
        rows.append([name, f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}", f"{peak:.0f} MB"])
    print_table(["File", "10,000 images", "100,000 images", "Ratio", "Peak memory"], rows)


if __name__ == "__main__":
    main()
