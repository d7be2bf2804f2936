"""What the search's choice loses on images that it never saw, over seeded splits: python benchmarks/export_splits.py

Half of the images tune the export. The other half score it, and the original.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import COCO, print_table
from export_speed import MODELS
from predict_speed import BCCD, frozen, halves

import yolotiny
from yolotiny.verifying.accuracy_gate import USUAL_DROP

MARGIN = 0.005


def coco_halves(scratch, seed):
    return [{"data": file} for file in halves(COCO, scratch, seed)]


def bccd_halves(scratch, seed):
    lists = scratch / "ImageSets/Main"
    lists.mkdir(parents=True)
    for folder in ("Annotations", "JPEGImages"):
        (scratch / folder).symlink_to(BCCD / folder)
    names = np.random.default_rng(seed).permutation(sorted(file.stem for file in (BCCD / "Annotations").iterdir()))
    for first, split in enumerate(("val", "test")):
        (lists / f"{split}.txt").write_text("\n".join(sorted(names[first::2])))
    return [{"data": scratch, "split": split} for split in ("val", "test")]


def trial(bundle, divide, device, seed):
    """Return the choice, and the AP50 that it loses on the unseen half."""
    with tempfile.TemporaryDirectory() as scratch:
        tuning, unseen = divide(Path(scratch), seed)
        out = Path(scratch, "export")
        exported = yolotiny.export_model(bundle, out=out, for_device=device, seed=seed, **tuning)
        before, after = (yolotiny.evaluate(one, **unseen).ap50 for one in (bundle, out))
    return next(one for one in exported.candidates if one.chosen), before - after


def rows(bundle, divide, options, drops):
    for seed in range(options.splits):
        chosen, drop = trial(bundle, divide, options.device, seed)
        drops.append(drop)
        yield seed, "{}x{} {}".format(*chosen.size, chosen.name), f"{chosen.drop:.4f}", f"{drop:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="by default, all")
    parser.add_argument("--for", dest="device", default="pc")
    parser.add_argument("--splits", type=int, default=10)
    options = parser.parse_args()
    for model in options.model or MODELS:
        weights, settings = MODELS[model]
        divide = bccd_halves if model == "bccd" else coco_halves
        drops = []
        with tempfile.TemporaryDirectory() as scratch:
            bundle = frozen(weights, Path(scratch), onnx_only=True, **settings)
            print_table((model, "Choice", "Expected drop", "On unseen images"), rows(bundle, divide, options, drops))
        over = sum(drop > USUAL_DROP + MARGIN for drop in drops)
        print(f"{model}: {over} of {len(drops)} lose over {USUAL_DROP + MARGIN:g}. The mean is {np.mean(drops):.4f}.\n")


if __name__ == "__main__":
    main()
