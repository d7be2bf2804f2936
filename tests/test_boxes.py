import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask

from yolotiny import YolotinyError
from yolotiny.boxes import ciou, iou, nms


def scattered(seed, count):
    rng = np.random.default_rng(seed)
    sized = np.c_[rng.uniform(0, 100, (count, 2)), rng.uniform(1, 60, (count, 2))]
    return np.c_[sized[:, :2], sized[:, :2] + sized[:, 2:]], sized, rng.permutation(count) / count + 0.01


@given(st.integers(0, 1000))
def test_iou_equals_pycocotools(seed):
    boxes, sized, _ = scattered(seed, 12)
    np.testing.assert_allclose(iou(boxes[:, None], boxes), mask.iou(sized, sized, [0] * 12), atol=1e-12)


def test_ciou_by_arithmetic():
    aspect = 4 / math.pi**2 * (math.atan(1) - math.atan(2)) ** 2
    assert ciou([0, 0, 2, 2], [0, 0, 4, 2]) == pytest.approx(0.5 - 1 / 20 - aspect**2 / (0.5 + aspect))
    assert ciou([1, 2, 3, 4], [1, 2, 3, 4]) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("measure", [iou, ciou])
def test_empty_boxes_do_not_divide_by_zero(measure):
    assert measure([3, 3, 3, 3], [3, 3, 3, 3]) == 0


@given(st.integers(0, 1000), st.sampled_from([1, 30, 700]), st.sampled_from([0.1, 0.45, 0.8]))
def test_nms_equals_opencv(seed, count, threshold):
    boxes, sized, scores = scattered(seed, count)
    classes = np.arange(count) % 3
    expected = list(cv2.dnn.NMSBoxesBatched(sized.tolist(), scores.tolist(), classes.tolist(), 0, threshold))
    assert nms(boxes, scores, threshold, class_ids=classes).tolist() == expected
    assert nms(boxes, scores, threshold, class_ids=classes, limit=5).tolist() == expected[:5]


def test_nms_of_nothing_and_of_wrong_shapes():
    assert nms([], []).tolist() == []
    with pytest.raises(YolotinyError, match="N scores"):
        nms([[0, 0, 1, 1]], [0.5, 0.6])
