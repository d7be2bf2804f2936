"""Export real models to each target, with the check, the size and the speed: python benchmarks/export_targets.py"""

import re
import tempfile
import timeit
from pathlib import Path

import numpy as np
from common import REAL, WEIGHTS, print_table

import yolotiny
from yolotiny.errors import UnavailableError
from yolotiny.exporting.targets.export_folder import open_export
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.table import open_session

BCCD = REAL / "bccd"
MODELS = {
    "yolov3-tiny": (WEIGHTS, {"arch": "yolov3-tiny"}),
    "yolo-fastest": (REAL / "darknet/yolo-fastest-1.1.weights", {}),
    "bccd": (BCCD / "yolo-v3-tiny", {"labels": BCCD / "labels.txt"}),
}


def milliseconds(target, folder, size):
    model = open_session(Artifact(folder / target.file, target.runtimes[0], open_export(folder).spec))
    tensor = np.zeros(model.input.shape or (1, 3, *size[::-1]), model.input.dtype)
    return 1000 * min(timeit.repeat(lambda: model.run(tensor), number=1, repeat=6))


def row(bundle, name, out, **options):
    try:
        exported = yolotiny.export_model(bundle, name, out, **options)
    except UnavailableError:
        return "skipped: not installed", "", ""
    except yolotiny.YolotinyError as error:
        return "refused: " + " ".join(str(error).split()), "", ""
    checks = [
        check.detail.partition("; it takes")[0]
        for check in exported.checks
        if re.match("heads|outputs|accuracy", check.name)
    ]
    megabytes = sum(path.stat().st_size for path in out.glob("model*") if "arm" not in path.name) / 1e6
    time = milliseconds(TARGETS[name], out, yolotiny.Predictor(bundle, "opencv").size)
    return "; ".join(checks), f"{megabytes:.1f}", f"{time:.1f}"


def rows(scratch):
    for model, (weights, options) in MODELS.items():
        yolotiny.freeze(weights, scratch / model, onnx_only=True, **options)
        for name in TARGETS:
            yield model, name, *row(scratch / model, name, scratch / f"{model}-{name}")
    int8 = {"precision": "int8", "data": BCCD, "split": "test", "max_drop": 0.02}
    yield "bccd", "litert int8", *row(scratch / "bccd", "litert", scratch / "int8", **int8)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_table(("Model", "Target", "Check", "MB", "Milliseconds"), rows(Path(folder)))
