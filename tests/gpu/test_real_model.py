"""A real model on the WebGPU backend: the one for BCCD's blood cells, which `make gpu-kit` brings along."""

import numpy as np
import pytest

import yolotiny
from tests.gpu.kit import bccd_folder, split_images
from tests.software_vulkan import needs_webgpu

BCCD = bccd_folder()
pytestmark = [needs_webgpu, pytest.mark.slow, pytest.mark.skipif(not BCCD.is_dir(), reason="no kit, and no real data")]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("bccd") / "bundle"
    yolotiny.freeze(BCCD / "yolo-v3-tiny", out, labels=BCCD / "labels.txt", onnx_only=True)
    return out


def test_fp32_gives_the_cpus_boxes(bundle):
    on_gpu, on_cpu = (yolotiny.Predictor(bundle, "onnxruntime", device) for device in ("webgpu", "cpu"))
    for image in split_images(BCCD)[:8]:
        found, expected = on_gpu(image), on_cpu(image)
        assert len(expected)
        np.testing.assert_array_equal(found.class_ids, expected.class_ids)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.002), ("fp16", 0.01)])
def test_it_keeps_the_ap_that_pycocotools_gave(bundle, precision, tolerance):
    result = yolotiny.evaluate(bundle, BCCD, split="test", device="webgpu", precision=precision)
    print(f"{precision}: AP {result.ap:.4f}, AP50 {result.ap50:.4f}")
    assert (result.ap, result.ap50) == pytest.approx((0.523, 0.869), abs=tolerance)
