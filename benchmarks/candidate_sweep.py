"""How often `verify --candidate`, with no labels and no images, catches a harmful file and passes a healthy one.

Each damage is done to the weights, which are then written in fp32 and quantized to int8 as `export` does. It is harmful
if it costs the fp32 model more than 0.05 AP50, or half the AP50 of a class with ten boxes or more.

    python benchmarks/candidate_sweep.py [SEED [MODEL ...]]
"""

import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import damages
import numpy as np
from common import COCO, REAL, print_table

import yolotiny
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.onnx_writer import float_graph
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.extras import installed
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.measuring.image_sets import ImageSet, divide
from yolotiny.measuring.scoring import score
from yolotiny.optimizing.quantization.recipe import int8_attempts
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.candidates.candidate_checks import check_candidate

SHAPES = (REAL / "shapes/instances.json", None)
BCCD = (REAL / "bccd", "test")
NAMES = {"labels": REAL / "darknet/coco.names"}
DAMAGED = {
    "demo": ("demo", {}, SHAPES),
    "bccd": (REAL / "bccd/yolo-v3-tiny", {"labels": REAL / "bccd/labels.txt"}, BCCD),
    "yolov8n-bccd": (REAL / "onnx/yolov8n-bccd.onnx", {}, BCCD),
    "yolov3-tiny": (REAL / "darknet/yolov3-tiny.weights", {"arch": "yolov3-tiny"}, (COCO, None)),
    "nanodet-m": (REAL / "onnx/nanodet-m.onnx", NAMES, (COCO, None)),
}
ONLY_HEALTHY = {
    "yolo-fastest": (REAL / "darknet/yolo-fastest-1.1.weights", NAMES, (COCO, None)),
    "mobilenet": (REAL / "paddledetection/mobilenet-v1-tiny-neck/export", {}, SHAPES),
    "picodet-xs": (REAL / "paddledetection/picodet-xs/export", {}, SHAPES),
    "ppyoloe-plus": (REAL / "paddledetection/ppyoloe-plus/export", {}, SHAPES),
    "yolo26-shapes": (REAL / "onnx/yolo26-shapes.onnx", {}, SHAPES),
    "picodet-s": (REAL / "onnx/picodet-s.onnx", NAMES, (COCO, None)),
    "yolox-nano": (REAL / "onnx/yolox-nano.onnx", NAMES, (COCO, None)),
    "yolov5n": (REAL / "onnx/yolov5n-fp16.onnx", {}, (COCO, None)),
    "yolov8n": (REAL / "onnx/yolov8n.onnx", {}, (COCO, None)),
    "yolo11n": (REAL / "onnx/yolo11n.onnx", {}, (COCO, None)),
}
DIFFUSE = "noise on every weight"
HARMFUL_DROP = 0.05
MOST_IMAGES = 100


def damaged(model, box_counts, random):
    """Yield each kind of damage, and the model that has it."""
    classes = len(box_counts)
    common = np.flatnonzero(box_counts >= 10)
    heads = len(model.network.heads)
    for _ in range(3):
        yield "classes exchanged", damages.classes_exchanged(model, *random.choice(common, 2, replace=False))
    yield "classes exchanged", damages.classes_moved(model, range(classes), np.roll(range(classes), 1))
    yield "a class lost", damages.classes_moved(model, *random.choice(common, (2, 1), replace=False))
    yield "a class lost", damages.class_shifted(model, random.choice(common), -random.uniform(6, 12))
    for numbers in ([0, 1, 2, 3], [0, 1], [2, 3], [random.integers(4)]):
        yield "box channels zeroed", damages.box_zeroed(model, numbers)
    yield "box channels zeroed", damages.box_zeroed(model, range(4), random.integers(heads))
    for first, second in ((0, 1), (2, 3), (0, 2)):
        yield "box channels exchanged", damages.box_exchanged(model, first, second)
    if model.network.layout.anchors:
        for low, high in ((0.5, 0.7), (0.7, 0.85), (1.15, 1.4), (1.4, 2)):
            yield "anchors scaled", damages.anchors_scaled(model, random.uniform(low, high))
        yield "anchors scaled", damages.anchors_scaled(model, 0.6, random.integers(heads))
    for name in ("unit", "symmetric", "imagenet"):
        if name != model.spec.preprocessing.normalize.name:
            yield "another normalisation", damages.renormalised(model, name)
    yield "red and blue exchanged", damages.colours_exchanged(model)
    for share in (0.05, 0.1, 0.2):
        yield DIFFUSE, damages.noisy(model, share, random)


def passes(bundle, path):
    checks = check_candidate(bundle, path, None, Limits.of(0.01))
    return all(check.status == "pass" for check in checks), checks[-1].detail.removeprefix(str(path))


def sweep(name, bundle, images, folder, random):
    """Yield the kind, the number format and whether it was caught, for each harmful file."""
    model = bundle.read_model().folded()
    calibration = images.part(divide(images.samples)[0]).paths

    def scores(one):
        return score(
            images.samples,
            list(unsaved_engine(one).stream(images.paths, for_scoring(one.spec))),
            model.spec.labels,
        )

    before = scores(model)
    box_counts = np.bincount(np.concatenate([one.class_ids for one in images.samples]), minlength=model.network.classes)
    for number, (kind, wrong) in enumerate(damaged(model, box_counts, random)):
        after = scores(wrong)
        is_ruined = (box_counts >= 10) & (before.class_ap50 > 0.1) & (after.class_ap50 < before.class_ap50 / 2)
        if before.ap50 - after.ap50 <= HARMFUL_DROP and not is_ruined.any():
            continue
        target = TARGETS["litert" if number % 2 else "onnx"]
        for number_format in (NumberFormat.FP32, NumberFormat.INT8):
            quantized = None
            if number_format is NumberFormat.INT8:
                quantized = next(int8_attempts(float_graph(wrong), wrong.spec, calibration, target.int8_rules))
            request = ExportRequest(wrong, Outputs.HEADS, number_format, calibration=calibration, quantized=quantized)
            target.write(request, folder)
            passed, detail = passes(bundle, folder / target.file)
            drop = before.ap50 - after.ap50
            print(name, kind, f"{drop:.3f}", target.name, number_format, "MISSED" * passed, detail, file=sys.stderr)
            yield kind, number_format, not passed


def healthy(name, bundle, data, split, folder):
    """Yield the number format of each export that keeps its accuracy, and whether its bare file passes."""
    for target in filter(lambda one: all(map(installed, one.packages)), TARGETS.values()):
        for number_format in target.number_formats if Outputs.HEADS in target.outputs else ():
            gate = {"data": data, "split": split, "max_drop": HARMFUL_DROP} if number_format == "int8" else {}
            try:
                yolotiny.export_model(bundle.path, target.name, folder, precision=number_format, **gate)
                passed, detail = passes(bundle, folder / target.file)
            except yolotiny.YolotinyError as error:
                passed, detail = False, str(error)
                if "\naccuracy: " in detail:
                    print(name, target.name, number_format, "is not healthy:", detail, file=sys.stderr)
                    continue
            print(name, target.name, number_format, "healthy" if passed else f"REFUSED {detail}", file=sys.stderr)
            yield number_format, passed


def main():
    logging.getLogger("yolotiny").setLevel(logging.ERROR)
    seed, *names = sys.argv[1:] or ["0"]
    models = DAMAGED | ONLY_HEALTHY
    caught = Counter()
    accepted = Counter()
    kinds = {}
    for name in names or models:
        weights, options, (data, split) = models[name]
        with tempfile.TemporaryDirectory() as scratch:
            yolotiny.freeze(weights, Path(scratch, "bundle"), onnx_only=True, **options)
            bundle = open_bundle(Path(scratch, "bundle"))
            accepted.update(healthy(name, bundle, data, split, Path(scratch, "export")))
            if name in DAMAGED:
                images = ImageSet.read(bundle.spec.labels, data, None, split, "").at_most(MOST_IMAGES)
                for kind, *result in sweep(name, bundle, images, Path(scratch), np.random.default_rng(int(seed))):
                    kinds[kind] = None
                    caught[(kind, len(bundle.spec.labels), *result)] += 1

    def share(counts, *key):
        return f"{counts[(*key, True)]} of {counts[(*key, True)] + counts[(*key, False)]}"

    columns = [(classes, number_format) for classes in (3, 80) for number_format in ("fp32", "int8")]
    header = ["Harmful files caught", *(f"{classes} classes, {number_format}" for classes, number_format in columns)]
    print_table(header, ([kind, *(share(caught, kind, *column) for column in columns)] for kind in kinds))
    print("Healthy exports passed:", ", ".join(f"{share(accepted, one)} in {one}" for one in ("fp32", "fp16", "int8")))


if __name__ == "__main__":
    main()
