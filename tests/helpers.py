"""Paths and helpers that tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import yolotiny
from yolotiny.bundle.manifest import seal
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import ExportRequest, Int8Rules, Outputs
from yolotiny.extras import installed
from yolotiny.files.disk import file_sha256
from yolotiny.formats.cfg.parsing import parse_cfg
from yolotiny.importing.architectures import given_architecture
from yolotiny.runtimes.choices import NumberFormat

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
# What tests/platforms/install.sh installs.
TOOLS = ROOT / ".venv-platforms"
SHAPES = DATA / "shapes"
CHECKPOINTS = SHAPES / "checkpoints"
FLUID = CHECKPOINTS / "paddle-1.8"
IMAGES = sorted((SHAPES / "images").iterdir())
# What `export_model` takes for an int8 export of a model of the shapes.
INT8 = {"precision": "int8", "data": SHAPES / "instances.json", "max_drop": 0.1}
AS_SAVED = DATA / "as-saved"
MOBILENET = DATA / "mobilenet-v1-tiny-neck"
PICODET = DATA / "picodet-xs"
PPYOLOE = DATA / "ppyoloe-plus"
REPORTED = DATA / "reported"
LABELS = ("circle", "square", "triangle")
REAL = Path(os.environ.get("YOLOTINY_TEST_DATA", ROOT.parent / "shared/data"))

needs_real_data = pytest.mark.skipif(not REAL.is_dir(), reason="no real weights and data sets: set YOLOTINY_TEST_DATA")
BACKENDS = [
    pytest.param(name, marks=pytest.mark.skipif(not installed(package), reason=f"{package} is not installed"))
    for name, package in {
        "paddle": "paddle",
        "onnxruntime": "onnxruntime",
        "openvino": "openvino",
        "opencv": "cv2",
    }.items()
]

# Every kind of layer, on one channel, with three heads.
EVERYTHING = """
[net]|width=64|height=32|channels=1
[convolutional]|batch_normalize=1|filters=8|size=3|stride=2|pad=1|activation=leaky
[route]|layers=-1|groups=2|group_id=1
[convolutional]|batch_normalize=1|filters=4|groups=4|size=5|pad=1|activation=linear
[shortcut]|from=0|activation=leaky
[convolutional]|filters=12|groups=2|size=3|pad=1|activation=relu
[shortcut]|from=0|activation=linear
[maxpool]|size=2|stride=2
[dropout]|probability=.3
[convolutional]|batch_normalize=1|filters=16|size=3|stride=2|pad=1|activation=linear
[maxpool]|size=2|stride=1
[maxpool]|size=5|stride=1
[route]|layers=-1,-2
[convolutional]|filters=14|size=1|activation=linear
[yolo]|classes=2|num=4|anchors=4,5,8,9,16.5,17,30,20|mask=2,3|scale_x_y=1.2
[route]|layers=-3
[upsample]|stride=2
[route]|layers=-1,6
[convolutional]|filters=7|size=1|activation=linear
[yolo]|classes=2|num=4|anchors=4,5,8,9,16.5,17,30,20|mask=1
[route]|layers=5
[convolutional]|filters=7|size=1|activation=linear
[yolo]|classes=2|num=4|anchors=4,5,8,9,16.5,17,30,20|mask=0
""".replace("|", "\n")


# The layers and activations that came after format 1, around a head with squared sizes and one without.
NEWER_LAYERS = """
[net]|width=64|height=32
[convolutional]|batch_normalize=1|bias=1|epsilon=0.001|filters=8|size=3|stride=2|pad_before=0|activation=hard_swish
[avgpool]
[convolutional]|filters=4|activation=swish
[convolutional]|filters=8|activation=hard_sigmoid|slope=0.2|shift=0.5
[scale_channels]|from=0
[convolutional]|bias=0|filters=8|size=3|pad=1|activation=logistic
[sam]|from=-2
[activation]|activation=scaled|slope=9|shift=-0.5
[activation]|activation=relu6
[local_avgpool]|size=3|stride=2|padding=2
[convolutional]|batch_normalize=1|filters=8|size=3|pad=1|activation=leaky|slope=0.3
[maxpool]|size=2|stride=1|zero_padded=1
[local_avgpool]|size=3|stride=2|padding=2|zero_padded=1
[convolutional]|batch_normalize=1|filters=8|activation=mish
[convolutional]|filters=7|activation=logistic
[yolo]|classes=2|num=2|anchors=4,5,20,16|mask=1|new_coords=1|scale_x_y=2
[tile]|input=13|stride=2
[slice]|start=1|stop=6
[route]|layers=-1,11
[convolutional]|filters=7|activation=linear
[yolo]|classes=2|num=2|anchors=4,5,20,16|mask=0
""".replace("|", "\n")


def seeded_arrays(shapes, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {}
    for name, shape in shapes.items():
        if len(shape) == 4:
            arrays[name] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        else:
            arrays[name] = rng.uniform(0.5, 1.5, shape) if name.endswith(("w_0", "w_2")) else rng.normal(0, 0.3, shape)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def random_arrays(network, seed=0):
    return seeded_arrays(network.shapes(unread=True), seed)


def darknet_bytes(arrays, header=(0, 2, 0, 12345, 0)):
    return np.array(header, "<i4").tobytes() + b"".join(array.tobytes() for array in arrays.values())


def assert_heads(run, expected_file):
    expected = np.load(expected_file)
    for number, head in enumerate(run(expected["image"])):
        np.testing.assert_allclose(head, expected[f"head{number}"], rtol=0, atol=1e-3)


def assert_detections(predictor, expected_file, folder):
    for name, expected in json.loads(expected_file.read_text()).items():
        found = predictor(folder / name, score=0.25)
        assert len(found) == len(expected), name
        for entry in expected:
            box = np.clip(entry["box"], 0, [found.width, found.height] * 2)
            near = (np.abs(found.boxes - box).max(1) <= 1.5) & (np.abs(found.scores - entry["score"]) <= 0.01)
            assert (near & (found.labels == entry["label"])).any(), (name, entry)


def reseal(bundle, change=lambda content: None):
    """Make the manifest agree with tampered files, so that only the deeper checks can notice."""
    content = json.loads((bundle / "manifest.json").read_text())
    for name in content["files"]:
        content["files"][name] = {"bytes": (bundle / name).stat().st_size, "sha256": file_sha256(bundle / name)}
    change(content)
    (bundle / "manifest.json").write_text(json.dumps({**content, "sha256": seal(content)}))


def flip_bit(path, share=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * share)] ^= 1
    path.write_bytes(data)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def without(*packages):
    """Code that runs the command line as if these packages were not installed."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages!r})); from yolotiny.cli.main import main; main()"


def network_of(text, name="all"):
    return parse_cfg(text, name).network


def load_network(arch):
    return given_architecture(arch).network


def save_darknet(folder, cfg, name="net", seed=0):
    """Write a cfg with seeded weights beside it, and return the weights' path."""
    (folder / f"{name}.cfg").write_text(cfg)
    (folder / f"{name}.weights").write_bytes(darknet_bytes(random_arrays(network_of(cfg), seed)))
    return folder / f"{name}.weights"


def pycocotools_evaluator(truth_file, results, image_ids=None):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(truth_file)
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.params.imgIds = image_ids or evaluator.params.imgIds
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return evaluator


def pycocotools_ap(truth_file, results, image_ids=None):
    """AP and AP50 of COCO results, by pycocotools."""
    return pycocotools_evaluator(truth_file, results, image_ids).stats[:2].tolist()


def write_coco(folder, truth, found, images, names=("a", "b", "c")):
    """`truth` has rows of image, class, box and crowd, and `found` of image, class, box and score."""
    content = {
        "images": [{"id": image, "file_name": f"im{image}.jpg", "width": 99, "height": 99} for image in images],
        "categories": [{"id": 10 + place, "name": name} for place, name in enumerate(names)],
        "annotations": [
            {
                "id": row,
                "image_id": image,
                "category_id": 10 + one,
                "bbox": box,
                "iscrowd": crowd,
                "area": box[2] * box[3],
            }
            for row, (image, one, box, crowd) in enumerate(truth, 1)
        ],
    }
    results = [
        {"image_id": image, "category_id": 10 + one, "bbox": box, "score": score} for image, one, box, score in found
    ]
    (folder / "truth.json").write_text(json.dumps(content))
    (folder / "found.json").write_text(json.dumps(results))
    return folder / "found.json", folder / "truth.json"


def coco_results(bundle, paths):
    """A bundle's detections on the shapes, at the thresholds for AP."""
    predictor = yolotiny.Predictor(bundle)
    return [
        {
            "image_id": int(path.stem),
            "category_id": int(class_id) + 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for path, found in zip(paths, predictor.batch(paths, score=0.005, max_boxes=100), strict=True)
        for (x1, y1, x2, y2), class_id, score in zip(
            found.boxes.tolist(), found.class_ids, found.scores.tolist(), strict=True
        )
    ]


def edited_shapes(folder, change):
    """Write the shapes' COCO file as `change` edits it, and return the flags that name it."""
    content = json.loads((SHAPES / "instances.json").read_text())
    change(content)
    (folder / "edited.json").write_text(json.dumps(content))
    return "--data", folder / "edited.json", "--images", SHAPES / "images"


def rotate_names(content):
    names = [category["name"] for category in content["categories"]]
    for category, name in zip(content["categories"], np.roll(names, 1), strict=True):
        category["name"] = str(name)


def check_named(outcome, name):
    return next(one for one in outcome.json["checks"] if one["name"] == name)


def matched_share(detect, expected_file, floor=0.06):
    """The share of the expected boxes that `detect(path)` finds, as dicts with a label, a score and a box."""
    hits = []
    for name, expected in json.loads(expected_file.read_text()).items():
        found = detect(SHAPES / "images" / name)
        for entry in (entry for entry in expected if entry["score"] > floor):
            alike = [
                one for one in found if one["label"] == entry["label"] and abs(one["score"] - entry["score"]) < 0.01
            ]
            # Our boxes are always clipped to the image, and PicoDet's are not.
            box = np.clip(entry["box"], 0, Image.open(SHAPES / "images" / name).size * 2)
            hits.append(any(np.abs(one["box"] - box).max() <= 1.5 for one in alike))
    return np.mean(hits)


def int8_of(model, images, rules=None):
    """What the quantizer first makes of a model."""
    from yolotiny.exporting.onnx_writer import float_graph
    from yolotiny.optimizing.quantization.recipe import int8_attempts

    return next(int8_attempts(float_graph(model), model.spec, images, rules or Int8Rules()))


def int8_graph(model, images):
    return onnx.load_from_string(int8_of(model, images).graph)


def write_for(target, model, folder, outputs=Outputs.HEADS, number_format=NumberFormat.FP32, images=()):
    """Write a target's model file with no checks, as for a model that is wrong on purpose. Returns its path."""
    target = TARGETS[target]
    quantized = int8_of(model, images, target.int8_rules) if number_format is NumberFormat.INT8 else None
    target.write(ExportRequest(model, outputs, number_format, calibration=images, quantized=quantized), folder)
    return folder / target.file
