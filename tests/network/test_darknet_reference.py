"""Darknet's newer layers give what OpenCV 4's reader computes. See tests/data/make_darknet_reference.py."""

import numpy as np
import pytest

import yolotiny
from tests.helpers import DATA, REAL, assert_heads, needs_real_data, save_darknet

FOLDER = DATA / "darknet"


@pytest.mark.parametrize(
    "cfg",
    [
        FOLDER / "squeeze-excite.cfg",
        pytest.param(REAL / "darknet/enet-coco.cfg", marks=needs_real_data),
        pytest.param(REAL / "darknet/yolov7-tiny.cfg", marks=needs_real_data),
    ],
    ids=lambda path: path.stem,
)
def test_seeded_weights_give_opencvs_heads(cfg, tmp_path):
    yolotiny.freeze(save_darknet(tmp_path, cfg.read_text()), tmp_path / "b", onnx_only=True, size=64)
    raw = yolotiny.Predictor(tmp_path / "b", "onnxruntime").raw

    def as_darknet(image):
        # With new_coords Darknet's heads end in a sigmoid, and ours just before it.
        return [1 / (1 + np.exp(-head)) if "new_coords=1" in cfg.read_text() else head for head in raw(image)]

    assert_heads(as_darknet, FOLDER / f"{cfg.stem}.npz")
