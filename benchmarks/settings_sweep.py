"""Hide real models' settings at random, and see what `freeze` recovers: python benchmarks/settings_sweep.py [CASES [SEED]]

Each case stores a model with some settings wrong and all of them only assumed, as a bare checkpoint has them. It is frozen
with 50 images, with labels and without, and scored on other images. The first case of each model hides nothing.
"""

import json
import logging
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import COCO, REAL, print_table

import yolotiny
from yolotiny.bundle.manifest import Manifest
from yolotiny.datasets.reading import read_dataset
from yolotiny.exporting.model_formats import ONNX
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.blocks import Part
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Resize
from yolotiny.spec.spec import NEED_CONFIRMING, Origin
from yolotiny.tasks.freeze import write_bundle

BCCD = REAL / "bccd"
IMAGES = 50
CLOSE = 0.02
# Each model's data, and the flags that make its settings right.
MODELS = {
    "bccd/yolo-v3-tiny": (BCCD, {"labels": BCCD / "labels.txt"}),
    "onnx/yolov8n-bccd.onnx": (BCCD, {}),
    "darknet/yolov3-tiny.weights": (COCO, {}),
    "darknet/yolo-fastest-1.1.weights": (COCO, {"labels": "coco", "resize": "stretch"}),
    "onnx/yolov5n-fp16.onnx": (COCO, {}),
    "onnx/yolox-nano.onnx": (COCO, {"labels": "coco"}),
    "onnx/yolox-nano-2021.onnx": (COCO, {"labels": "coco"}),
    "onnx/nanodet-m.onnx": (COCO, {"labels": "coco"}),
    "onnx/picodet-s.onnx": (COCO, {"labels": "coco"}),
    "onnx/rtmdet-nano.onnx": (COCO, {"labels": "person"}),
}


def other(random, values, own):
    others = [value for value in values if value != own]
    return others[random.integers(len(others))]


def with_custom_anchors(model, random):
    """Make the stored anchors wrong by a factor for each side. Shifted biases give the model ones of its own."""
    heads = model.spec.heads
    if heads.first_head.squared_sizes:
        anchors = np.array(heads.anchors) * np.exp(random.uniform(-0.7, 0.7, np.shape(heads.anchors)))
        return model.with_spec(replace(model.spec, layout=heads.with_anchors(tuple(map(tuple, anchors.tolist())))))
    weights = dict(model.weights)
    blocks = {block.index: block for block in model.network.live_blocks}
    for head in model.network.heads:
        name = blocks[head.layer.sources[0]].names[Part.BIAS]
        biases = weights[name].reshape(head.layer.rows_per_cell, -1).copy()
        biases[:, 2:4] += random.uniform(-0.7, 0.7, (len(biases), 2))
        weights[name] = biases.ravel()
    return replace(model, weights=weights)


def hide(model, random):
    """Return the model with each setting wrong by a chance of a half, and the names of those that are."""
    spec = model.spec
    steps = spec.preprocessing
    heads = spec.heads
    side = max(round(steps.width * random.choice([0.6, 0.75, 1.3, 1.6]) / spec.size_step), 1) * spec.size_step
    inputs = {
        "normalize": {"normalize": other(random, NORMALIZATIONS.values(), steps.normalize)},
        "channels": {"channels": other(random, Channels, steps.channels)},
        "resize": {"resize": other(random, Resize, steps.resize)},
        "size": {"width": side, "height": side},
    }
    possible = [*inputs, "labels", "formula", *(["anchors", "masks"] if heads.anchors else [])]
    hidden = [name for name in possible if random.random() < 0.5] or ["normalize"]
    if "anchors" in hidden:
        model = with_custom_anchors(model, random)
        heads = model.spec.heads
    if "masks" in hidden:
        heads = heads.with_anchors(masks=heads.masks[::-1])
    if "formula" in hidden:
        formulas = [name for name in heads.first_head.formulas if name not in ("yolov7", "yolox-paddle")]
        heads = heads.with_formula(other(random, formulas, heads.formula))
    for name in inputs.keys() & hidden:
        spec = spec.with_preprocessing(**inputs[name])
    labels = tuple(map(str, range(len(spec.labels)))) if "labels" in hidden else spec.labels
    return model.with_spec(replace(spec, layout=heads, labels=labels)), hidden


def store(model, out):
    origins = {**model.spec.origins, **dict.fromkeys((*NEED_CONFIRMING, "labels"), Origin.ASSUMED)}
    origins = {name: origin for name, origin in origins.items() if name in model.spec.origins}
    model = model.with_spec(replace(model.spec, origins=origins, read_from={}))
    write_bundle(model, Manifest.of(model), [ONNX], out, overwrite=True)


def write_coco(path, names, samples, order):
    """Write some samples with their classes in another order, as a user's data has them."""
    rows = [
        {"image_id": image, "category_id": order.index(kind), "bbox": [x, y, x2 - x, y2 - y], "iscrowd": int(crowd)}
        for image, one in enumerate(samples)
        for (x, y, x2, y2), kind, crowd in zip(one.boxes.tolist(), one.class_ids.tolist(), one.ignored, strict=True)
    ]
    content = {
        "images": [{"id": image, "file_name": str(one.path.resolve())} for image, one in enumerate(samples)],
        "categories": [{"id": place, "name": names[kind]} for place, kind in enumerate(order)],
        "annotations": [{"id": number, **row} for number, row in enumerate(rows)],
    }
    path.write_text(json.dumps(content))


def divide(data, random, work):
    """Write the images to freeze with, labelled and not, and the others to score on."""
    whole = read_dataset(data, split="trainval" if data == BCCD else None)
    samples = [whole.samples[place] for place in random.permutation(len(whole.samples))]
    held_out = read_dataset(data, split="test").samples if data == BCCD else samples[IMAGES:]
    order = random.permutation(len(whole.names)).tolist()
    write_coco(work / "given.json", whole.names, samples[:IMAGES], order)
    write_coco(work / "held-out.json", whole.names, held_out, order)
    (work / "images").mkdir()
    for sample in samples[:IMAGES]:
        (work / "images" / sample.path.name).symlink_to(sample.path.resolve())


def ap_after(weights, work, **flags):
    """Return the AP of a frozen model on the held-out images, and what `freeze` changed. A refusal scores 0."""
    try:
        frozen = yolotiny.freeze(weights, work / "frozen", onnx_only=True, overwrite=True, **flags)
        ap = yolotiny.evaluate(work / "frozen", work / "held-out.json", backend="onnxruntime").ap
    except yolotiny.YolotinyError as error:
        return 0.0, [f"refused: {str(error)[-90:]}"]
    return ap, list((frozen["settled"] or {"gains": ()})["gains"])


def cases(count, seed, totals):
    for number, (name, (data, flags)) in enumerate(MODELS.items()):
        right = load_model(REAL / name, Choices(**flags)).model
        for case in range(count + 1):
            random = np.random.default_rng([seed, number, case])
            model, hidden = hide(right, random) if case else (right, [])
            with tempfile.TemporaryDirectory() as folder:
                work = Path(folder)
                divide(data, random, work)
                store(model, work / "hidden")
                best, _ = ap_after(REAL / name, work, **flags)
                before, _ = ap_after(work / "hidden", work, labels=right.spec.labels) if case else (best, ())
                labelled, changed = ap_after(work / "hidden", work, data=work / "given.json")
                plain, _ = ap_after(work / "hidden", work, images=work / "images", labels=right.spec.labels)
            kinds = ["hidden" if case else "right"]
            if case and not set(hidden) & {"anchors", "masks", "size", "formula"}:
                kinds.append("only the input hidden")
            for kind in kinds:
                totals[kind] += Counter(cases=1)
                totals[kind] += Counter(data=labelled >= best - (CLOSE if case else 0))
                totals[kind] += Counter(images=plain >= best - (CLOSE if case else 0), harmed=plain < before)
            figures = (f"{ap:.3f}" for ap in (best, before, labelled, plain))
            yield Path(name).stem, " ".join(hidden), *figures, " ".join(changed)


if __name__ == "__main__":
    logging.disable()
    count, seed = (*map(int, sys.argv[1:]), *(6, 0)[len(sys.argv) - 1 :])
    totals = {kind: Counter() for kind in ("hidden", "only the input hidden", "right")}
    print_table(("Model", "Hidden", "Right AP", "As stored", "--data", "--images", "Changed"), cases(count, seed, totals))
    print()
    rows = [(kind, *(tally[key] for key in ("cases", "data", "images", "harmed"))) for kind, tally in totals.items()]
    print_table(("Settings", "Cases", "--data is close", "--images is close", "--images made it worse"), rows)
