import cv2
import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import IMAGES
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.runtimes.paddle_inference import open_predictor, run_predictor


@pytest.mark.parametrize("size", [(256, 256), (320, 224)])
def test_no_one_and_many_boxes_in_one_batch_equal_the_predictor(bundle, quick_freeze, size):
    images = [
        np.full((size[1], size[0], 3), 128, np.uint8),
        *(cv2.resize(cv2.imread(str(IMAGES[n])), size) for n in (3, 1)),
    ]
    expected = yolotiny.Predictor(quick_freeze(size=size), "onnxruntime").batch(images)
    assert [min(len(one), 2) for one in expected] == [0, 1, 2]
    rgb = np.stack(images)[..., ::-1].copy()
    boxes, scores, class_ids, counts = open_onnx(bundle / "end_to_end.onnx", 1).run(
        ["boxes", "scores", "class_ids", "counts"], {"image": rgb}
    )
    rows, paddle_counts = run_predictor(open_predictor(bundle / "end_to_end.pdmodel"), rgb)
    assert counts.tolist() == paddle_counts.tolist() == [len(one) for one in expected]
    for n, (one, own) in enumerate(zip(expected, np.split(rows, np.cumsum(counts)[:-1]), strict=True)):
        np.testing.assert_allclose(boxes[n, : len(one)], one.boxes, atol=0.01)
        np.testing.assert_allclose(scores[n, : len(one)], one.scores, atol=1e-4)
        assert class_ids[n].tolist() == one.class_ids.tolist() + [-1] * (boxes.shape[1] - len(one))
        np.testing.assert_allclose(own[np.argsort(-own[:, 1]), 2:].clip(0, size * 2), one.boxes, atol=0.01)


def test_only_standard_operators(bundle):
    model = onnx.load(bundle / "end_to_end.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}


def test_channel_order_and_normalisation_are_inside(quick_freeze):
    out = quick_freeze(channels="bgr", normalize="imagenet", score=0.1, end_to_end=True)
    image = cv2.resize(cv2.imread(str(IMAGES[1])), (256, 256))
    scores, counts = open_onnx(out / "end_to_end.onnx", 1).run(
        ["scores", "counts"], {"image": image[None, ..., ::-1].copy()}
    )
    assert counts[0] > 0
    np.testing.assert_allclose(scores[0, : counts[0]], yolotiny.Predictor(out)(image).scores, atol=1e-4)
