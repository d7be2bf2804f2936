"""Each kind of head, by arithmetic."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.spec.heads.head import PlacedHead
from yolotiny.spec.raw_heads import HeadLayout

LOG_3 = math.log(3)
HEADS = [
    AnchorHead.with_own_anchors(2, ((10, 20), (30, 15))),
    CentreSizeHead((), 2),
    CentreSizeHead((), 2, root_score=True),
    DistanceHead((), 2),
    DistanceHead((), 2, bins=8, aligned=True, classes_first=True),
]


def decoded(head, raw, score):
    return HeadLayout((PlacedHead(8, head),), "").read({"head0": raw[None]}, score)


@pytest.mark.parametrize(
    ("head", "row", "box", "score"),
    [
        # The cell is column 3 of row 1, at stride 8, and sigmoid(log 3) is 0.75.
        (CentreSizeHead((), 1), [0.5, 1, math.log(2), 0, LOG_3, 0], [20, 12, 36, 20], 0.375),
        (DistanceHead((), 1), [1, 0.5, 2, 3, LOG_3], [20, 8, 44, 36], 0.75),
        (DistanceHead((), 1, bins=2), [0, LOG_3, 0, 0, LOG_3, 0, -30, 30, 0], [22, 8, 30, 20], 0.5),
        (DistanceHead((), 1, 2, True, True, 0, -1), [LOG_3, *[0] * 8, -LOG_3], [28, 12, 20, 4], math.sqrt(3) / 4),
    ],
)
def test_a_row_decodes_by_its_formula(head, row, box, score):
    raw = np.full((head.width, 2, 4), -30, np.float32)
    raw[:, 1, 3] = row
    boxes, scores, _ = decoded(head, raw, 0.1)
    np.testing.assert_allclose(boxes, [box], atol=1e-4)
    np.testing.assert_allclose(scores, [score], atol=1e-6)


@given(st.sampled_from(HEADS), st.floats(0, 1), st.integers(0, 1000))
def test_the_bound_loses_no_box(head, score, seed):
    raw = np.random.default_rng(seed).normal(0, 3, (head.width, 4, 5)).astype(np.float32)
    every = decoded(head, raw, -math.inf)[1]
    assert len(every) == 20 * head.rows_per_cell * 2
    np.testing.assert_array_equal(decoded(head, raw, score)[1], every[every > score])


@pytest.mark.parametrize("head", HEADS)
def test_the_bound_drops_the_background(head):
    raw = np.full((head.width, 4, 5), -8, np.float32)
    assert not len(Cells.above(raw, head, 0.05).values)
