"""`--outputs ultralytics` in unmodified Ultralytics, which must score what the export's gate reported."""

import json
import os
import re
from functools import cache

import pytest

import yolotiny
from tests.gpu.kit import split_images
from tests.helpers import IMAGES, REAL, ROOT, SHAPES, TOOLS, needs_real_data
from tests.platforms.models import MARKUP, lines_of, run, succeeded

TARGETS = ["onnx", "openvino", "ncnn", "litert"]
BCCD = {"data": REAL / "bccd", "split": "test"}
DATA_OF = {"bccd": BCCD, "picodet": {"data": SHAPES / "instances.json"}, "pruned-yolov8n-bccd": BCCD}


def in_ultralytics(export, images):
    """Load the path that the export's README names."""
    (named,) = re.findall(r'YOLO\("[^/"]+/?(.*)"\)', (export / "README.md").read_text())
    environment = {**os.environ, "YOLO_CONFIG_DIR": str(export.parent)}
    client = TOOLS / "ultralytics/bin/python", ROOT / "tests/platforms/ultralytics_client.py"
    return lines_of(succeeded(run(*client, export / named, *images, env=environment)))


@pytest.fixture(scope="module")
def model_named(bundle_of, tmp_path_factory):
    @cache
    def model(name):
        if not name.startswith("pruned"):
            return bundle_of(name)
        out = tmp_path_factory.mktemp("pruned") / "bundle"
        yolotiny.slim(bundle_of("yolov8n-bccd"), out, data=REAL / "bccd", split="trainval", minutes=0, max_drop=0.02)
        return out

    return model


@needs_real_data
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("model", DATA_OF)
def test_it_scores_what_the_gate_reported(model_named, tmp_path, model, target, precision):
    data = DATA_OF[model]
    # What is tested is that the gate tells the truth. Two of these models were not trained for a letterbox.
    options = {"outputs": "ultralytics", "precision": precision, "max_drop": 0.15, **data}
    exported = yolotiny.export_model(model_named(model), target, tmp_path / "e", **options)
    (gate,) = (check.values for check in exported.checks if check.name == "accuracy")
    images = split_images(REAL / "bccd") if data is BCCD else IMAGES
    (tmp_path / "found.jsonl").write_text("\n".join(map(json.dumps, in_ultralytics(tmp_path / "e", images))))
    found = yolotiny.evaluate(tmp_path / "found.jsonl", **data).ap50
    reported = gate.get("ap50_on_all_images", gate["ap50"])
    print(f"\n{model} {target} {precision}: AP50 {found:.4f}; the gate's {reported:.4f}, held out {gate['ap50']:.4f}")
    assert found == pytest.approx(reported, abs=0.01)


@pytest.mark.parametrize("target", TARGETS)
def test_odd_labels_and_a_wide_input_arrive_in_a_folder_of_its_own_name(bundle_of, tmp_path, target):
    out = tmp_path / f"shapes_{target}_model"
    yolotiny.export_model(bundle_of("odd-labels"), target, out, outputs="ultralytics", size="320x256")
    assert not list(out.glob("*_model"))
    predictor = yolotiny.Predictor(out)
    labels = set()
    for image, line in zip(IMAGES[:6], in_ultralytics(out, IMAGES[:6]), strict=True):
        found = [one for one in line["detections"] if one["score"] > 0.5]
        expected = predictor(image, score=0.5)
        assert [one["label"] for one in found] == expected.labels.tolist()
        assert [one["box"] for one in found] == [pytest.approx(box, abs=1) for box in expected.boxes.tolist()]
        labels.update(expected.labels)
    assert MARKUP in labels
