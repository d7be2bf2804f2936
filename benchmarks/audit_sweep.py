"""Apply each kind of accident at many layers of each real model, and each harmless change, and audit the result.

An accident counts if it costs more than 0.02 AP50. It is caught if `freeze` would refuse it. The audit's thresholds
were set on the models in the first group; the second group is only reported on.

    python benchmarks/audit_sweep.py [set|held-out]
"""

import logging
import sys
from collections import defaultdict

import accidents
import numpy as np
from common import REAL

from yolotiny.arrays import evenly_spaced
from yolotiny.datasets.formats import read_dataset
from yolotiny.exporting.onnx_writer import build_onnx
from yolotiny.formats.checkpoint import Tensor
from yolotiny.images.finding import find_images
from yolotiny.images.loading import load_image
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.importing.normalization import infer_normalization
from yolotiny.importing.values import value_problems
from yolotiny.measuring import scoring
from yolotiny.measuring.accuracy import for_scoring
from yolotiny.predicting.pipeline import RawResult
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.verifying.audit.auditing import audit_weights

SHAPES = (REAL / "shapes/instances.json", None)
BCCD = (REAL / "bccd", "test")
COCO = (REAL / "coco/instances.json", None)
GROUPS = {
    "set": {
        REAL / "shapes/checkpoints/paddle-1.8/folder": SHAPES,
        REAL / "darknet/yolov3-tiny.weights": COCO,
        REAL / "paddledetection/mobilenet-v1-tiny-neck/export": SHAPES,
    },
    "held-out": {
        REAL / "bccd/yolo-v3-tiny": BCCD,
        REAL / "darknet/yolo-fastest-1.1.weights": COCO,
        REAL / "paddledetection/ppyolo-tiny/export": SHAPES,
    },
}
AT_A_LAYER = (
    accidents.hole,
    accidents.flipped_exponent_bit,
    accidents.shuffled_filters,
    accidents.exchanged_kernels,
    accidents.exchanged_scale_and_offset,
)
LAYERS = 12
IMAGES = 16


def ap50(model, samples, pixels):
    session = open_onnx(build_onnx(model.folded()).SerializeToString(), 1)
    spec = for_scoring(model.spec)

    def run(image):
        return spec.heads.named([np.nan_to_num(head) for head in session.run(None, {"image": image})])

    found = [RawResult.of(image, spec.preprocessing, run).detections(spec) for image in pixels]
    return scoring.score(samples, found, spec.labels).ap50


def refused(model, paths=()):
    """Return the words with which `freeze` would refuse the model, if it would."""
    reading = {name: Tensor(name, array, "float32", 0) for name, array in model.weights.items()}
    if problems := value_problems(model.network, reading, ""):
        return problems[0]
    inferred = infer_normalization(model, paths) if paths else None
    audit = audit_weights(model, {}, paths, inferred)
    return audit.detail if audit.result == "suspect" else None


def all_accidents(model, rng):
    for accident in AT_A_LAYER:
        for block in evenly_spaced(model.network.live_blocks, LAYERS):
            if harmed := accident(model, block, rng):
                yield accident.__name__, harmed
    yield "wrong_activation", accidents.wrong_activation(model)
    yield from (("wrong_input", harmed) for harmed in accidents.wrong_inputs(model))


def harmless_changes(model, samples, paths, strangers):
    """Yield each change's name, the changed model, and the images to audit it with."""
    blocks = model.network.live_blocks
    yield "unchanged", model, paths
    yield from (("other images", model, images) for images in strangers)
    yield "rounded", accidents.half_precision(model), paths
    yield "rounded", accidents.bfloat16(model), ()
    for share in (0.3, 0.5, 0.8):
        yield "pruned by magnitude", accidents.pruned_by_magnitude(model, blocks, share), paths if share == 0.5 else ()
    for with_norms in (False, True):
        yield "pruned by filter", accidents.pruned_by_filter(model, blocks, 0.25, with_norms=with_norms), paths
    for block in evenly_spaced(blocks, LAYERS):
        yield "pruned by magnitude", accidents.pruned_by_magnitude(model, [block], 0.3), ()
        yield "pruned by filter", accidents.pruned_by_filter(model, [block], 0.3, with_norms=block.index % 2), ()
    yield "frozen batch norms", accidents.tuned_with_frozen_norms(model, samples), paths


def sweep(models):
    caught = defaultdict(list)
    accepted = defaultdict(list)
    for weights, (data, split) in models.items():
        labels = data / "labels.txt" if data.is_dir() else data
        model = load_model(weights, Choices(labels=labels)).model
        samples = read_dataset(data, split=split).matched(model.spec.labels).samples[:IMAGES]
        paths = [sample.path for sample in samples]
        pixels = [load_image(path) for path in paths]
        healthy = ap50(model, samples, pixels)
        for name, harmed in all_accidents(model, np.random.default_rng(0)):
            if healthy - ap50(harmed, samples, pixels) > 0.02:
                blind = bool(refused(harmed))
                caught[name].append((blind, blind or bool(refused(harmed, paths))))
        folders = [REAL / name for name in ("shapes/images", "bccd/JPEGImages", "coco/images")]
        strangers = [find_images(folder)[:IMAGES] for folder in folders if folder != paths[0].parent]
        for name, changed, images in harmless_changes(model, samples, paths, strangers):
            refusal = refused(changed, images)
            accepted[name].append(not refusal)
            if refusal:
                print(f"  false alarm on {model.network.name}, {name}: {refusal}")
    caught["all"] = [pair for pairs in caught.values() for pair in pairs]
    accepted["all"] = [one for results in accepted.values() for one in results]
    for name, pairs in caught.items():
        blind, seeing = np.sum(pairs, 0)
        print(f"  {name}: {len(pairs)} harmful; caught {blind} without images, {seeing} with")
    for name, results in accepted.items():
        print(f"  {name}: accepted {sum(results)} of {len(results)}", flush=True)


if __name__ == "__main__":
    logging.disable()
    np.seterr(all="ignore")
    for group in sys.argv[1:] or GROUPS:
        print(group)
        sweep(GROUPS[group])
