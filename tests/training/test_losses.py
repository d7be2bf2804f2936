"""Each kind of head's loss against plain arithmetic, row by row, as the papers state it."""

import math
from itertools import product

import numpy as np
import paddle
import pytest

from yolotiny.network.paddle_ops import PaddleOperations
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.centre_size import CentreSizeHead
from yolotiny.spec.heads.distances import DistanceHead
from yolotiny.training.losses.anchor_free import centre_size_loss, distance_loss
from yolotiny.training.losses.anchored import anchor_loss
from yolotiny.training.losses.assigning import Predicted, task_aligned
from yolotiny.training.losses.truth import Truth

OPS = PaddleOperations({})
# An input of 64x32.
STRIDES = (16, 8)
# Two boxes that overlap, and one that lies between the cells' middles. Each has a class and a certainty.
OBJECTS = [((3, 2, 38, 29), 1, 1.0), ((25, 5, 61, 27), 0, 0.2), ((46, 14, 50, 18), 1, 1.0)]


def truth_of(objects):
    boxes, class_ids, certainties = zip(*objects, strict=True) if objects else ([], [], [])
    return Truth(np.array(boxes, float).reshape(-1, 4), np.array(class_ids, int), np.array(certainties))


def outputs_for(head, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(0.5, 0.7, (2, head.width, 32 // one, 64 // one)).astype(np.float32) for one in STRIDES]


def rows_of(outputs, image):
    """List each row's stride, column, line and values."""
    return [
        (stride, x, y, output[image, :, y, x].tolist())
        for stride, output in zip(STRIDES, outputs, strict=True)
        for y, x in np.ndindex(output.shape[2:])
    ]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def entropy(chance, target):
    return -target * math.log(chance) - (1 - target) * math.log(1 - chance)


def iou_and_giou(a, b):
    def area(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    union = area(*a) + area(*b) - shared
    hull = area(min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3]))
    return shared / union, shared / union - (hull - union) / hull


def read_distance_row(head, stride, x, y, values):
    """Return a row's box, its scores, and each side's distance and chances by bin."""
    count = 4 * head.bins
    logits, raw = (values[:2], values[2 : 2 + count]) if head.classes_first else (values[count : count + 2], values)
    scores = [math.sqrt(sigmoid(one) * sigmoid(values[-1])) if head.aligned else sigmoid(one) for one in logits]
    sides = [[math.exp(one) for one in raw[side * head.bins : (side + 1) * head.bins]] for side in range(4)]
    chances = [[one / sum(side) for one in side] for side in sides]
    means = [sum((head.first_bin + place) * one for place, one in enumerate(side)) for side in chances]
    left, top, right, bottom = distances = means if head.bins > 1 else raw[:4]
    across, down = x + head.offset, y + head.offset
    box = [stride * one for one in (across - left, down - top, across + right, down + bottom)]
    return box, scores, distances, chances


def sides_error(head, row, read, box):
    stride, x, y, _ = row
    across, down = x + head.offset, y + head.offset
    wanted = across - box[0] / stride, down - box[1] / stride, box[2] / stride - across, box[3] / stride - down
    total = 0
    for target, distance, chances in zip(wanted, read[2], read[3], strict=True):
        if head.bins == 1:
            total += abs(distance - target)
        else:
            target = min(max(target - head.first_bin, 0), head.bins - 1)
            low = min(int(target), head.bins - 2)
            total -= (low + 1 - target) * math.log(chances[low]) + (target - low) * math.log(chances[low + 1])
    return total / 4


def plain_distance_loss(head, rows, objects, most):
    read = [read_distance_row(head, *row) for row in rows]
    claims = {}
    for number, (box, class_id, _) in enumerate(objects):
        candidates = []
        for place, (stride, x, y, _) in enumerate(rows):
            offsets = abs((x + 0.5) * stride - (box[0] + box[2]) / 2), abs((y + 0.5) * stride - (box[1] + box[3]) / 2)
            if offsets[0] <= max(box[2] - box[0], 8) / 2 and offsets[1] <= max(box[3] - box[1], 8) / 2:
                overlap = iou_and_giou(read[place][0], box)[0]
                candidates.append((read[place][1][class_id] ** 0.5 * overlap**6, overlap, place))
        for merit, overlap, place in sorted(candidates, reverse=True)[:most]:
            claims[place] = max(claims.get(place, ()), (overlap, merit, number))
    total = 0
    for place, row in enumerate(rows):
        targets = [0, 0]
        if place in claims:
            _, merit, number = claims[place]
            box, class_id, certainty = objects[number]
            overlaps, merits, _ = zip(*(one for one in claims.values() if one[2] == number), strict=True)
            targets[class_id] = quality = merit / max(merits) * min(max(*overlaps, 0.1), certainty)
            mismatch = 1 - iou_and_giou(read[place][0], box)[1]
            total += quality * (2.5 * mismatch + 0.5 * sides_error(head, row, read[place], box))
        total += sum(map(entropy, read[place][1], targets))
    return total


DISTANCE_HEADS = {
    "yolov8": (DistanceHead((), 2, 4), 10),
    "yolo26": (DistanceHead((), 2, 1), 1),
    "picodet": (DistanceHead((), 2, 3, aligned=True, classes_first=True), 10),
    "nanodet-plus": (DistanceHead((), 2, 3, classes_first=True, offset=0.0), 10),
    "ppyoloe-small-objects": (DistanceHead((), 2, 6, first_bin=-1.0), 10),
}


@pytest.mark.parametrize("name", DISTANCE_HEADS)
@pytest.mark.parametrize("objects", [(OBJECTS, OBJECTS[:1]), ([], OBJECTS), ([], [])], ids=["both", "one", "none"])
def test_the_loss_of_distance_heads(name, objects):
    head, most = DISTANCE_HEADS[name]
    outputs = outputs_for(head, 0)
    tensors = list(map(paddle.to_tensor, outputs))
    loss = distance_loss(OPS, head, tensors, STRIDES, list(map(truth_of, objects)), has_nms=most > 1)
    expected = sum(plain_distance_loss(head, rows_of(outputs, image), objects[image], most) for image in (0, 1))
    assert float(loss) == pytest.approx(expected, rel=1e-5)


def plain_yolox_loss(rows, objects):
    boxes = []
    for stride, x, y, (across, down, wide, high, *_) in rows:
        half = math.exp(wide) / 2, math.exp(high) / 2
        boxes.append(
            [
                stride * (one + sign * side)
                for sign in (-1, 1)
                for one, side in ((x + across, half[0]), (y + down, half[1]))
            ]
        )
    claims = {}
    for number, (box, class_id, _) in enumerate(objects):
        candidates = []
        for place, (stride, x, y, values) in enumerate(rows):
            offsets = abs((x + 0.5) * stride - (box[0] + box[2]) / 2), abs((y + 0.5) * stride - (box[1] + box[3]) / 2)
            if max(offsets) < 1.5 * stride:
                overlap = iou_and_giou(boxes[place], box)[0]
                chances = [math.sqrt(sigmoid(values[4]) * sigmoid(one)) for one in values[5:]]
                cost = sum(entropy(one, other == class_id) for other, one in enumerate(chances))
                candidates.append((cost - 3 * math.log(overlap + 1e-12), overlap, place))
        count = max(int(sum(sorted(one[1] for one in candidates)[-10:])), 1)
        for cost, overlap, place in sorted(candidates)[:count]:
            claims[place] = min(claims.get(place, (math.inf,)), (cost, overlap, number))
    total = sum(entropy(sigmoid(row[3][4]), place in claims) for place, row in enumerate(rows))
    for place, (_, overlap, number) in claims.items():
        box, class_id, certainty = objects[number]
        targets = [min(overlap, certainty) * (other == class_id) for other in (0, 1)]
        total += sum(entropy(sigmoid(one), target) for one, target in zip(rows[place][3][5:], targets, strict=True))
        total += 5 * certainty * (1 - iou_and_giou(boxes[place], box)[1])
    return total


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_of_yolox_heads(seed):
    head = CentreSizeHead((), 2)
    outputs = outputs_for(head, seed)
    objects = OBJECTS[:seed], OBJECTS[: 2 * seed]
    loss = centre_size_loss(OPS, head, list(map(paddle.to_tensor, outputs)), STRIDES, list(map(truth_of, objects)))
    expected = sum(plain_yolox_loss(rows_of(outputs, image), objects[image]) for image in (0, 1))
    assert float(loss) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale_x_y", [1, 1.05, 2])
def test_the_loss_of_an_anchor_head_on_a_grid_that_is_not_square(scale_x_y):
    head = AnchorHead.with_own_anchors(2, ((10.0, 10.0),), scale_x_y)
    output = outputs_for(head, 0)[0][:1]
    loss = anchor_loss(OPS, [head], [paddle.to_tensor(output)], [16], [truth_of([((20, 2, 50, 10), 1, 1.0)])])
    # The centre, at 35 and 6, is in the third cell of the first line.
    across, down, wide, high, _, *classes = output[0, :, 0, 2].tolist()
    wanted = [(offset - 0.5) / scale_x_y + 0.5 for offset in (3 / 16, 6 / 16)]
    of_box = entropy(sigmoid(across), wanted[0]) + entropy(sigmoid(down), wanted[1])
    of_box += abs(wide - math.log(30 / 10)) + abs(high - math.log(8 / 10))
    expected = (2 - 30 * 8 / 64**2) * of_box + entropy(sigmoid(classes[0]), 0) + entropy(sigmoid(classes[1]), 1)
    expected += sum(entropy(sigmoid(output[0, 4, y, x]), (x, y) == (2, 0)) for x, y in product(range(4), range(2)))
    assert float(loss) == pytest.approx(expected, rel=1e-5)


def test_a_row_that_fits_well_beats_one_that_only_scores_well():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 8], [0, 0, 10, 10]], float)
    points = np.array([[5, 5], [5, 5], [5, 5], [25, 5]], float)
    predicted = Predicted(boxes, np.array([[0.25], [1], [1], [1]]), points, np.full(4, 8))
    rows, _, qualities = task_aligned(predicted, truth_of([((0, 0, 10, 10), 0, 0.9)]), 2)
    # The merits are 0.5, 0.5 ** 6 and 0.8 ** 6, and the last row lies outside.
    assert rows.tolist() == [0, 2]
    np.testing.assert_allclose(qualities, [0.9, 0.9 * 0.8**6 / 0.5])
