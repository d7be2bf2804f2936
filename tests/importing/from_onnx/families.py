"""Tiny detectors with the structure of each family, ended in each of the ways in which that family is exported."""

import numpy as np
from onnx import TensorProto

from tests.importing.from_onnx.spellings import Builder, Spelling

CLASSES = 3
NAMES = {"names": "{0: 'circle', 1: 'square', 2: 'triangle'}"}
ULTRALYTICS = {**NAMES, "task": "detect", "license": "AGPL-3.0 License", "imgsz": "[64, 96]"}
ANCHORS = {8: [(4, 6), (8, 5), (9, 12)], 16: [(14, 20), (24, 15), (30, 34)]}
PLAIN = Spelling()


def c2f(b, x):
    first, second = b.split(b.conv(x, x.width), x.width // 2, x.width // 2)
    third = b.add(second, b.conv(second, second.width, 3))
    return b.conv(b.concat(first, second, third), x.width)


def sppf(b, x):
    pooled = [b.conv(x, x.width // 2)]
    pooled += [b.max_pool(pooled[-1], 5)]
    pooled += [b.max_pool(pooled[-1], 5)]
    return b.conv(b.concat(*pooled), x.width)


def shuffle_unit(b, x, activation="leaky"):
    kept, changed = b.shuffled_halves(x)
    return b.concat(
        kept,
        b.conv(
            b.conv(changed, changed.width, 3, activation=None, groups=changed.width),
            changed.width,
            activation=activation,
        ),
    )


def activated(activation):
    return lambda b, x: b.conv(x, x.width, 3, activation=activation)


BLOCKS = [
    c2f,
    sppf,
    shuffle_unit,
    Builder.squeeze_excite,
    Builder.attention,
    *map(activated, ("relu", "relu6", "hard swish", "mish")),
]


def pyramid(b, blocks, activation="silu", focus=False, bilinear=False, gain=1.4):
    """Return grids of stride 8 and 16."""
    x = b.image()
    x = (
        b.conv(b.focus(x), 8, 3, activation=activation, gain=gain)
        if focus
        else b.conv(x, 8, 3, 2, activation, gain=gain)
    )
    fine = b.conv(b.max_pool(x, 2, 2), 16, 3, 2, activation)
    coarse = b.conv(fine, 16, 3, 2, activation)
    for block in blocks:
        coarse = block(b, coarse)
    if bilinear:
        fine = b.add(fine, b.bilinear(coarse))
        return fine, b.add(coarse, b.bilinear(fine, 0.5))
    return b.conv(b.concat(b.upsample(coarse), fine), 16, activation=activation), coarse


def last(b, x, filters, mean_bias=0.0):
    return b.conv(x, filters, activation=None, mean_bias=mean_bias)


def columns(b, grids):
    """[N, width, cells], finest first."""
    return b.op("Concat", *(b.reshape(x, 0, x.width, -1) for x in grids), axis=2)


def rows(b, values):
    return b.op("Transpose", values, perm=[0, 2, 1])


def places(b, grids):
    """The column, the row and the stride of each cell, as [3, cells]."""
    tables = [(np.indices(b.cells(x))[::-1].reshape(2, -1), x.stride) for x in grids]
    return np.concatenate([np.vstack([table, np.full(table.shape[1], stride)]) for table, stride in tables], 1)


def expectation(b, logits, bins):
    """From [N, 4 * bins, cells] to [N, 4, cells]."""
    chances = b.op("Softmax", b.op("Transpose", b.reshape(logits, 0, 4, bins, -1), perm=[0, 1, 3, 2]), axis=3)
    steps = np.arange(bins)
    return b.pick(
        lambda: b.op("MatMul", chances, b.constant(steps)),
        lambda: b.reshape(
            b.op("Conv", b.op("Transpose", chances, perm=[0, 3, 1, 2]), b.constant(steps.reshape(1, -1, 1, 1))),
            0,
            4,
            -1,
        ),
    )


def from_distances(b, grids, distances, bins, offset=0.5):
    """Return the two corners, each [N, 2, cells]."""
    table = places(b, grids)
    before, after = b.parts(expectation(b, distances, bins) if bins > 1 else distances, 1, 2, 2)
    point = b.constant(table[:2] + offset)
    return [
        b.op("Mul", b.op(kind, point, reach), b.constant(table[2:]))
        for kind, reach in (("Sub", before), ("Add", after))
    ]


def as_centre_and_size(b, low, high):
    return b.op("Div", b.op("Add", low, high), b.constant(2)), b.op("Sub", high, low)


def as_corners(b, centre, size):
    half = b.op("Mul", size, b.constant(0.5))
    return b.op("Sub", centre, half), b.op("Add", centre, half)


def truth(b, corners, scores):
    """The outputs that tests take their answers from: [N, cells, 4] and [N, cells, classes]."""
    return [rows(b, b.op("Concat", *corners, axis=1)), rows(b, scores)]


def column(b, values):
    return b.op("Cast", b.reshape(values, -1, 1), to=b.float)


def top_k(b, boxes, scores, count=30, wrong_classes=False):
    """As YOLOv10 and YOLO26 end: [N, count, 6]. Needs opset 11."""
    best, places = b.op("TopK", b.reshape(scores, 0, -1), b.whole(count), outputs=2)
    places = b.reshape(places, 0, count, 1)
    cells = b.op("Expand", b.op("Div", places, b.whole(CLASSES)), b.whole(1, 1, 4))
    class_ids = b.op("Mod", b.op("Add", places, b.whole(int(wrong_classes))), b.whole(CLASSES))
    parts = (
        b.op("GatherElements", boxes, cells, axis=1),
        b.reshape(best, 0, count, 1),
        b.op("Cast", class_ids, to=b.float),
    )
    return [b.op("Concat", *parts, axis=2)]


def suppressed(b, boxes, scores, best_only=False, agnostic=False, shift=0.0):
    """An NMS at 0.5 with a threshold of 0.2, and rows of image, box, class and score. Needs opset 11."""

    def single(values):
        return b.op("Cast", values, to=TensorProto.FLOAT)

    if best_only or agnostic:
        class_ids = b.op("ArgMax", scores, axis=2)
        scores = b.op("GatherElements", scores, class_ids, axis=2)
        apart = b.op("Mul", single(class_ids), b.constant(0 if agnostic else 4096, np.float32))
    offered = b.op("Add", single(boxes), apart) if best_only or agnostic else single(boxes)
    limits = b.whole(40), b.constant([0.5], np.float32), b.constant([0.2], np.float32)
    kept = b.op("NonMaxSuppression", offered, single(rows(b, scores)), *limits)
    image, channel, cell = b.parts(kept, 1, 1, 1, 1)
    at_cell = b.op("Concat", image, cell, axis=1)
    class_id = b.op("GatherND", class_ids, at_cell) if best_only or agnostic else channel
    score = b.op("GatherND", scores, b.op("Concat", at_cell, channel, axis=1))
    box = b.op("Add", b.op("GatherND", boxes, at_cell), b.constant(shift))
    return [b.op("Concat", column(b, image), box, column(b, class_id), column(b, score), axis=1)]


def _ended(b, postprocessing, corners, scores, **options):
    if postprocessing == "truth":
        return truth(b, corners, scores)
    return {"top-k": top_k, "nms": suppressed}[postprocessing](b, *truth(b, corners, scores), **options)


def ultralytics(b, postprocessing="decoded", blocks=(c2f, sppf), bins=16, offset=0.5, extra=0, **options):
    """YOLOv8; with attention YOLO11 and v10; with one bin YOLO26. `extra` adds a third branch, as for keypoints."""
    grids = pyramid(b, blocks)
    distances = [last(b, x, 4 * bins, mean_bias=2.0 * (bins == 1)) for x in grids]
    logits = [last(b, x, CLASSES, mean_bias=-1.0) for x in grids]
    if postprocessing == "raw":
        return [b.concat(*pair) for pair in zip(distances, logits, strict=True)]
    if postprocessing == "rockchip":
        chances = [b.op("Sigmoid", x) for x in logits]
        totals = [b.clip(b.with_numbers("ReduceSum", x, 13, axes=[1]), 0, 1) for x in chances]
        return [*distances, *chances, *totals]
    corners = from_distances(b, grids, columns(b, distances), bins, offset)
    scores = b.op("Sigmoid", columns(b, logits))
    if postprocessing != "decoded":
        return _ended(b, postprocessing, corners, scores, **options)
    more = [columns(b, [last(b, x, extra) for x in grids])] if extra else []
    return [b.op("Concat", *as_centre_and_size(b, *corners), scores, *more, axis=1)]


def yolov5(b, postprocessing="decoded", blocks=(c2f,), **options):
    grids = pyramid(b, blocks)
    raws = [last(b, x, 3 * (5 + CLASSES)) for x in grids]
    if postprocessing == "raw":
        return raws
    tables = [b.op("Transpose", b.reshape(x, 0, 3, 5 + CLASSES, -1), perm=[0, 1, 3, 2]) for x in raws]
    if postprocessing == "undecoded":
        return tables
    decoded = []
    for x, table in zip(grids, tables, strict=True):
        centre, size, rest = b.parts(b.op("Sigmoid", table), 3, 2, 2, 1 + CLASSES)
        centre = b.op("Add", b.op("Mul", centre, b.constant(2)), b.constant(places(b, [x])[:2].T - 0.5))
        size = b.op("Pow", b.op("Mul", size, b.constant(2)), b.constant(2))
        anchors = b.constant(np.reshape(ANCHORS[x.stride], (3, 1, 2)))
        row = b.op("Concat", b.op("Mul", centre, b.constant(x.stride)), b.op("Mul", size, anchors), rest, axis=3)
        decoded.append(b.reshape(row, 0, -1, 5 + CLASSES))
    output = b.op("Concat", *decoded, axis=1)
    if postprocessing == "decoded":
        return [output]
    centre, size, objectness, chances = b.parts(rows(b, output), 1, 2, 2, 1, CLASSES)
    return _ended(b, postprocessing, as_corners(b, centre, size), b.op("Mul", objectness, chances), **options)


def yolox(b, postprocessing="undecoded"):
    """Needs opset 10. It takes raw pixels."""
    grids = pyramid(b, [c2f], focus=True, gain=0.005)
    joined = []
    for x in grids:
        logits, box, objectness = (last(b, x, width) for width in (CLASSES, 4, 1))
        chances = [type(x)(b.op("Sigmoid", one), one.width, x.stride) for one in (objectness, logits)]
        joined.append(b.concat(box, *chances))
    table = columns(b, joined)
    if postprocessing == "undecoded":
        return [rows(b, table)]
    cell = places(b, grids)
    centre, size, objectness, chances = b.parts(table, 1, 2, 2, 1, CLASSES)
    centre = b.op("Mul", b.op("Add", centre, b.constant(cell[:2])), b.constant(cell[2:]))
    size = b.op("Mul", b.op("Exp", size), b.constant(cell[2:]))
    if postprocessing == "decoded":
        return [rows(b, b.op("Concat", centre, size, objectness, chances, axis=1))]
    return _ended(b, postprocessing, as_corners(b, centre, size), b.op("Mul", objectness, chances))


def _eight_bins(b, grids, postprocessing):
    logits, distances = zip(*(b.split(last(b, x, CLASSES + 32), CLASSES, 32) for x in grids), strict=True)
    if postprocessing == "undecoded":
        chances = [b.op("Sigmoid", rows(b, columns(b, [x]))) for x in logits]
        return [*chances, *(rows(b, columns(b, [x])) for x in distances)]
    return _ended(
        b, postprocessing, from_distances(b, grids, columns(b, distances), 8), b.op("Sigmoid", columns(b, logits))
    )


def nanodet(b, postprocessing="undecoded"):
    """Needs opset 11."""
    return _eight_bins(b, pyramid(b, [shuffle_unit] * 2, "leaky", bilinear=True), postprocessing)


def picodet(b, postprocessing="undecoded"):
    return _eight_bins(b, pyramid(b, [Builder.squeeze_excite, shuffle_unit], "hard swish"), postprocessing)


def build(family, spelling=PLAIN, seed=0, metadata=None, **options):
    builder = Builder(spelling, seed)
    return builder.model(family(builder, **options), metadata)
