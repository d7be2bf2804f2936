"""How listing grows with the number of images: python benchmarks/listing_scale.py"""

import json
import tempfile
import timeit
from pathlib import Path

from common import print_table
from PIL import Image

from yolotiny.datasets.formats import read_dataset
from yolotiny.predicting.sources import find_sources
from yolotiny.predicting.tally import Tally


def write_data_set(folder, count):
    """Write images that share a hundred file names, and a COCO file with paths from another machine."""
    names = [f"{number // 100}/{number % 100}.png" for number in range(count)]
    for number, name in enumerate(names):
        path = folder / "images" / name
        if number % 100:
            path.hardlink_to(path.with_name("0.png"))
        else:
            path.parent.mkdir(parents=True)
            Image.new("L", (8, 8)).save(path)
    content = {
        "images": [{"id": n, "file_name": f"D:/cells/{name}", "width": 8, "height": 8} for n, name in enumerate(names)],
        "annotations": [{"id": n, "image_id": n, "category_id": 1, "bbox": [1, 1, 4, 4]} for n in range(count)],
        "categories": [{"id": 1, "name": "cell"}],
    }
    (folder / "coco.json").write_text(json.dumps(content))
    return [str(folder / "images" / name) for name in names]


def seconds(count):
    with tempfile.TemporaryDirectory() as folder:
        paths = write_data_set(Path(folder), count)
        reading = timeit.timeit(lambda: read_dataset(f"{folder}/coco.json", None, None).matched(["cell"]), number=1)
        return reading, timeit.timeit(lambda: list(find_sources(paths, None, Tally())), number=1)


if __name__ == "__main__":
    figures = zip(("Reading a data set", "Listing predict's sources"), seconds(10_000), seconds(100_000), strict=True)
    rows = [(job, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}") for job, few, many in figures]
    print_table(("Seconds", "10,000 images", "100,000", "Ratio"), rows)
