"""Small detectors whose decoding is spelled out in Paddle's plain operators: right, or slightly off."""

from dataclasses import dataclass

import numpy as np

from tests.importing.random_graphs import Fluid, Modern, static_program
from yolotiny.extras import require

WIDTH, HEIGHT, CLASSES = 96, 64, 3
KINDS = ("yolov3", "yolov5", "yolox", "distances", "picodet")
# What each fault does is in `Ending`.
FAULTS = ("offset", "reversed bins", "scaled boxes", "scaled scores", "exchanged axes", "exchanged classes", "stride")


@dataclass
class Postprocessing:
    """Decodes by a family's published formula, and lays out the result in one of the ways that exports do."""

    builder: object
    kind: str
    fault: str | None = None

    def __post_init__(self):
        self.paddle, self.pick = self.builder.paddle, self.builder.pick
        self.bins = 8 if self.fault == "reversed bins" else self.pick(1, 8, 17)
        self.scale_x_y = 2.0 if self.kind == "yolov5" else self.pick(1.0, 1.05, 1.2)
        self.slot_first, self.one_convolution = self.pick(True, False), self.pick(True, False)

    def unary(self, name, x, **attributes):
        """Paddle 3.3 has dropped these functions for the older format."""
        if isinstance(self.builder, Fluid):
            return self.builder.op(name, x, **attributes)
        return (getattr(self.paddle.nn.functional, name, None) or getattr(self.paddle, name))(x)

    def constant(self, values):
        return self.paddle.assign(np.asarray(values, np.float32))

    def part(self, x, start, stop):
        return self.paddle.slice(x, [2], [start], [stop])

    def rows(self, x, width, slots=1):
        """Apply a last convolution, and return it as [1, rows, width]."""
        raw = self.builder.head(x, slots * width)
        grid = self.paddle.reshape(raw, [-1, slots, width, x.shape[2] * x.shape[3]])
        turned = self.paddle.transpose(grid, [0, 1, 3, 2] if self.slot_first else [0, 3, 1, 2])
        return self.paddle.reshape(turned, [1, -1, width])

    def parts(self, x, *widths):
        if not self.one_convolution:
            return [self.rows(x, width) for width in widths]
        rows, edges = self.rows(x, sum(widths)), np.cumsum([0, *widths]).tolist()
        return [self.part(rows, *edges[place : place + 2]) for place in range(len(widths))]

    def by_anchors(self, x, cells, stride):
        anchors = self.builder.rng.integers(10, 120, (3, 2)) / 2
        rows = self.rows(x, 5 + CLASSES, slots=3)
        chances = self.unary("sigmoid", rows)
        if self.slot_first:
            cells, anchors = np.tile(cells, (3, 1)), np.repeat(anchors, len(cells), 0)
        else:
            cells, anchors = np.repeat(cells, 3, 0), np.tile(anchors, (len(cells), 1))
        centre = (self.part(chances, 0, 2) * self.scale_x_y + self.constant(cells - (self.scale_x_y - 1) / 2)) * stride
        root = self.part(chances, 2, 4) * 2.0
        growth = root * root if self.kind == "yolov5" else self.unary("exp", self.part(rows, 2, 4))
        half = growth * self.constant(anchors / 2)
        return centre - half, centre + half, self.part(chances, 4, 5) * self.part(chances, 5, 5 + CLASSES)

    def by_centre(self, x, cells, stride):
        box, objectness, classes = self.parts(x, 4, 1, CLASSES)
        centre = (self.part(box, 0, 2) + self.constant(cells)) * stride
        half = self.unary("exp", self.part(box, 2, 4)) * (stride / 2)
        return centre - half, centre + half, self.unary("sigmoid", objectness) * self.unary("sigmoid", classes)

    def by_distances(self, x, cells, stride):
        classes, sides = self.parts(x, CLASSES, 4 * self.bins)
        scores = self.unary("sigmoid", classes)
        if self.kind == "picodet":
            scores = self.unary("sqrt", scores * self.unary("sigmoid", self.rows(x, 1)) + 1e-9)
        if self.bins > 1:
            steps = np.arange(self.bins)[:: -1 if self.fault == "reversed bins" else 1]
            chances = self.unary("softmax", self.paddle.reshape(sides, [-1, self.bins]), axis=-1)
            sides = self.paddle.reshape(self.builder.matmul(chances, self.constant(steps[:, None])), [1, -1, 4])
        points = self.constant(cells + 0.5)
        return (points - self.part(sides, 0, 2)) * stride, (points + self.part(sides, 2, 4)) * stride, scores

    def level(self, x, is_last):
        rows, columns = x.shape[2:]
        cells = np.array([(column, row) for row in range(rows) for column in range(columns)], float)
        cells = cells[:, ::-1] if self.fault == "exchanged axes" else cells + 0.25 * (self.fault == "offset")
        stride = WIDTH / columns * (1.02 if self.fault == "stride" and is_last else 1)
        decode = {"yolov3": self.by_anchors, "yolov5": self.by_anchors, "yolox": self.by_centre}
        low, high, scores = decode.get(self.kind, self.by_distances)(x, cells, stride)
        return self.paddle.concat([low, high], 2), scores

    def decoded(self, features):
        """Return the boxes [1, rows, 4] and the scores [1, rows, classes] that this graph's user gets."""
        levels = [self.level(x, x is features[-1]) for x in features][:: self.pick(1, -1)]
        boxes, scores = (self.paddle.concat(list(parts), 1) for parts in zip(*levels, strict=True))
        if self.fault == "exchanged classes":
            scores = self.paddle.concat([self.part(scores, place, place + 1) for place in (1, 0, 2)], 2)
        return boxes * (1.01 if self.fault == "scaled boxes" else 1.0), scores * (
            0.98 if self.fault == "scaled scores" else 1.0
        )

    def suppressed(self, boxes, scores, **changes):
        limits = {"score_threshold": 0.3, "nms_top_k": 50, "keep_top_k": 40, "nms_threshold": 0.5}
        spec = {**limits, "normalized": self.pick(True, False), "nms_eta": 1.0, "background_label": -1, **changes}
        by_class = self.paddle.transpose(scores, [0, 2, 1])
        if isinstance(self.builder, Modern):
            return self.paddle._C_ops.multiclass_nms3(boxes, by_class, None, *spec.values())[0]
        slots = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
        outputs = {slot: boxes.block.create_var(name=slot, dtype=dtype) for slot, dtype in slots.items()}
        boxes.block.append_op(
            type="multiclass_nms3", inputs={"BBoxes": boxes, "Scores": by_class}, outputs=outputs, attrs=spec
        )
        return outputs["Out"]

    def outputs(self, boxes, scores):
        paddle = self.paddle
        low, high = self.part(boxes, 0, 2), self.part(boxes, 2, 4)
        return self.pick(
            lambda: [boxes, scores],
            lambda: [paddle.transpose(scores, [0, 2, 1]), boxes],
            lambda: [paddle.concat([boxes, scores], 2)],
            lambda: [paddle.transpose(paddle.concat([(low + high) * 0.5, high - low, scores], 2), [0, 2, 1])],
            lambda: [self.suppressed(boxes, scores)],
        )()


def save_with_postprocessing(prefix, seed, pir, kind, fault=None, outputs=Postprocessing.outputs):
    """Save a frozen model. Return an input, and the boxes and scores that Paddle's executor makes of it."""
    paddle = require("paddle")
    builder = (Modern if pir else Fluid)(seed)
    with static_program(pir) as program:
        image = paddle.static.data("image", [1, 3, HEIGHT, WIDTH], "float32")
        x, features = image, []
        for _ in range(builder.pick(3, 4, 5)):
            x = builder.functional.conv2d(x, builder.parameter(8, x.shape[1], 3, 3), None, 2, 1)
            features.append(x := builder.functional.leaky_relu(builder.bias(x), 0.3))
        postprocessing = Postprocessing(builder, kind, fault)
        decoded = postprocessing.decoded(features[2:])
        fetched = outputs(postprocessing, *decoded)
        for name, values in builder.values.items():
            paddle.static.global_scope().var(name).get_tensor().set(values, paddle.CPUPlace())
        executor = paddle.static.Executor(paddle.CPUPlace())
        paddle.static.save_inference_model(str(prefix), [image], fetched, executor, program=program)
        pixels = builder.rng.normal(size=(1, 3, HEIGHT, WIDTH)).astype(np.float32)
        boxes, scores = executor.run(program, {"image": pixels}, list(decoded))
        return pixels, boxes[0], scores[0]
