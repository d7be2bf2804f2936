"""Hide real models' settings, and freeze them: python benchmarks/settings_sweep.py [CASES [SEED [MODEL...]]]

Each case stores a model with some settings wrong and all of them only assumed, as a bare checkpoint has them. It is
frozen with 50 images, with labels and without, and scored on other images. A further case is each model's own file.
"""

import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import COCO, REAL, print_table

import yolotiny
from yolotiny.bundle.manifest import Manifest
from yolotiny.datasets.formats import read_dataset
from yolotiny.errors import CheckFailedError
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


def store_hidden(right, random, out):
    """Some models are too noisy on raw pixel values to be stored with that input. Those cases are drawn again."""
    while True:
        model, hidden = hide(right, random)
        with suppress(CheckFailedError):
            store(model, out)
            return hidden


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


class Scorer:
    """Scores frozen models on the held-out images. One that is the same as an earlier one is not run again."""

    def __init__(self, work):
        self.work = work
        self.known = {}

    def __call__(self, weights, **flags):
        """Return the AP, and what `freeze` changed. A refusal scores 0."""
        out = self.work / "frozen"
        try:
            frozen = yolotiny.freeze(weights, out, onnx_only=True, overwrite=True, **flags)
            key = json.dumps([frozen[name] for name in ("tensors", "layers", "preprocessing", "labels")])
            if key not in self.known:
                self.known[key] = yolotiny.evaluate(out, self.work / "held-out.json").ap
        except yolotiny.YolotinyError as error:
            return 0.0, [f"refused: {str(error)[-90:]}"]
        return self.known[key], list((frozen["settled"] or {"gains": ()})["gains"])


def cases_of(name, count, seed):
    """Yield what was hidden, the AP of the right model, as stored, after --data and after --images, and the changes."""
    data, flags = MODELS[name]
    right = load_model(REAL / name, Choices(**flags)).model
    random = np.random.default_rng([seed, list(MODELS).index(name)])
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        divide(data, random, work)
        score = Scorer(work)
        best, _ = score(REAL / name, **flags)
        labelled, changed = score(REAL / name, data=work / "given.json", **flags)
        yield [], best, best, labelled, score(REAL / name, images=work / "images", **flags)[0], changed
        for _ in range(count):
            hidden = store_hidden(right, random, work / "hidden")
            before, _ = score(work / "hidden", labels=right.spec.labels)
            labelled, changed = score(work / "hidden", data=work / "given.json")
            plain, _ = score(work / "hidden", images=work / "images", labels=right.spec.labels)
            yield hidden, best, before, labelled, plain, changed


def rows(count, seed, names, totals):
    for name in names:
        for hidden, best, before, labelled, plain, changed in cases_of(name, count, seed):
            kinds = ["Some hidden" if hidden else "Right"]
            if hidden and not set(hidden) & {"anchors", "masks", "size", "formula"}:
                kinds.append("Of those, only the input")
            enough = best - (CLOSE if hidden else 0)
            for kind in kinds:
                totals[kind].update(cases=1, data=labelled >= enough, images=plain >= enough, harmed=plain < before)
            figures = (f"{ap:.3f}" for ap in (best, before, labelled, plain))
            yield Path(name).stem, " ".join(hidden), *figures, " ".join(changed)


if __name__ == "__main__":
    logging.disable()
    count, seed = (*map(int, sys.argv[1:3]), *(2, 3)[len(sys.argv) - 1 :])
    totals = {kind: Counter() for kind in ("Some hidden", "Of those, only the input", "Right")}
    header = ("Model", "Hidden", "Right AP", "As stored", "--data", "--images", "Changed")
    print_table(header, rows(count, seed, sys.argv[3:] or MODELS, totals))
    print()
    sums = [(kind, *(int(one[key]) for key in ("cases", "data", "images", "harmed"))) for kind, one in totals.items()]
    print_table(("Settings", "Cases", "--data is close", "--images is close", "--images made it worse"), sums)
