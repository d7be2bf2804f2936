"""Build small ONNX graphs with `onnx.helper`, in any of the ways in which exporters spell each layer.

The weights depend only on a network's seed, and the spelling only on its own. So one network in two spellings is one
function, and ONNX Runtime's run of the plainest is the answer for all.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yolotiny.extras import require

OPSETS = (9, 10, 11, 12, 13, 14, 17, 18, 19, 21, 23)
_LAST = 2**62


@dataclass(frozen=True)
class Spelling:
    """With no seed, each choice is the first."""

    seed: int | None = None
    opset: int = 13
    half: bool = False
    constant_nodes: bool = False
    batch: int | None = 1
    free_size: bool = False
    channels_last: bool = False
    external: bool = False
    shuffled: bool = False

    @classmethod
    def random(cls, seed, oldest=9):
        rng = np.random.default_rng(seed)
        flags = (rng.random(6) < 0.3).tolist()
        opset = int(rng.choice([opset for opset in OPSETS if opset >= oldest]))
        return cls(seed, opset, *flags[:2], (1, None, 2)[rng.integers(3)], *flags[2:])


@dataclass(frozen=True)
class Grid:
    """A value of shape [N, width, size / stride]."""

    name: str
    width: int
    stride: int


class Builder:
    def __init__(self, spelling, seed=0, size=(96, 64)):
        self.spelling = spelling
        self.opset = spelling.opset
        self.size = size
        self.weights = np.random.default_rng(seed)
        self.choices = np.random.default_rng(spelling.seed)
        self.nodes = []
        self.stored = []
        self.numbers = itertools.count()
        self.dtype = np.float16 if spelling.half else np.float32
        self.float = TensorProto.FLOAT16 if spelling.half else TensorProto.FLOAT

    def pick(self, *ways):
        """Spell something in one of these ways. None stands for one that this opset lacks."""
        usable = [way for way in ways if way]
        return usable[0 if self.spelling.seed is None else self.choices.integers(len(usable))]()

    def since(self, opset, way):
        return way if self.opset >= opset else None

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"{kind.lower()}{next(self.numbers)}" for _ in range(outputs)]
        inputs = [one.name if isinstance(one, Grid) else one for one in inputs]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, values, dtype=None):
        array = np.asarray(values, dtype or self.dtype)
        if self.spelling.constant_nodes:
            return self.op("Constant", value=numpy_helper.from_array(array))
        self.stored.append(numpy_helper.from_array(array, f"w{next(self.numbers)}"))
        return self.stored[-1].name

    def whole(self, *values):
        return self.constant(values, np.int64)

    def with_numbers(self, kind, x, since, outputs=1, **numbers):
        """Add an operator whose whole numbers moved from attributes to inputs in some opset."""
        if self.opset < since:
            return self.op(kind, x, outputs=outputs, **numbers)
        return self.op(kind, x, *(self.whole(*values) for values in numbers.values()), outputs=outputs)

    def random(self, *shape, spread=1.0, mean=0.0):
        """Draw weights that float16 holds exactly."""
        return (mean + spread * self.weights.standard_normal(shape)).astype(np.float16)

    def image(self):
        x = self.op("Transpose", "images", perm=[0, 3, 1, 2]) if self.spelling.channels_last else "images"
        return Grid(x, 3, 1)

    def cells(self, x):
        """The rows and the columns of a grid, at the size that the graph is built for."""
        return self.size[1] // x.stride, self.size[0] // x.stride

    def side(self, x, axis, factor=1):
        """One side of a grid as a tensor of one number, computed from its shape where the size is free."""
        if not self.spelling.free_size:
            return self.whole(self.cells(x)[axis - 2] * factor)
        side = self.op("Gather", self.op("Shape", x), self.whole(axis))
        return self.op("Mul", side, self.whole(factor))

    def reshape(self, x, *shape):
        sides = [self.whole(side) if isinstance(side, int) else side for side in shape]
        return self.op("Reshape", x, self.op("Concat", *sides, axis=0))

    def to_grid(self, values, width, like):
        return Grid(self.reshape(values, -1, width, self.side(like, 2), self.side(like, 3)), width, like.stride)

    def sliced(self, x, axis, start, stop):
        return self.with_numbers("Slice", x, 10, starts=[start], ends=[stop], axes=[axis])

    def parts(self, x, axis, *widths):
        edges = itertools.pairwise(itertools.accumulate(widths, initial=0))

        def split():
            if self.opset < 13:
                return self.op("Split", x, outputs=len(widths), axis=axis, split=widths)
            return self.op("Split", x, self.whole(*widths), outputs=len(widths), axis=axis)

        return self.pick(
            split,
            lambda: [self.sliced(x, axis, start, stop) for start, stop in edges],
            lambda: [self.op("Gather", x, self.whole(*range(start, stop)), axis=axis) for start, stop in edges],
        )

    def split(self, x, *widths):
        return [Grid(name, width, x.stride) for name, width in zip(self.parts(x, 1, *widths), widths, strict=True)]

    def concat(self, *parts):
        return Grid(self.op("Concat", *parts, axis=1), sum(part.width for part in parts), parts[0].stride)

    def add(self, x, y):
        return Grid(self.pick(lambda: self.op("Add", x, y), lambda: self.op("Sum", y, x)), x.width, x.stride)

    def clip(self, x, low, high):
        if self.opset < 11:
            return self.op("Clip", x, min=float(low), max=float(high))
        return self.op("Clip", x, self.constant(low), self.constant(high))

    def activate(self, x, activation):
        def by_clipping():
            gate = self.clip(self.op("Add", x, self.constant(3)), 0, 6)
            return self.op("Div", self.op("Mul", x, gate), self.constant(6))

        ways = {
            None: [lambda: x, lambda: self.op("Identity", x), lambda: self.op("Cast", x, to=self.float)],
            "relu": [lambda: self.op("Relu", x), lambda: self.op("LeakyRelu", x, alpha=0.0)],
            "leaky": [
                lambda: self.op("LeakyRelu", x, alpha=0.125),
                lambda: self.op("PRelu", x, self.constant([0.125])),
            ],
            "relu6": [lambda: self.clip(x, 0, 6)],
            "silu": [
                lambda: self.op("Mul", x, self.op("Sigmoid", x)),
                lambda: self.op("Mul", self.op("Sigmoid", x), x),
            ],
            "hard swish": [
                by_clipping,
                lambda: self.op("Mul", x, self.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
                self.since(14, lambda: self.op("HardSwish", x)),
            ],
            "mish": [
                lambda: self.op("Mul", x, self.op("Tanh", self.op("Softplus", x))),
                self.since(18, lambda: self.op("Mish", x)),
            ],
        }
        return self.pick(*ways[activation])

    def conv(self, x, filters, size=1, stride=1, activation="silu", groups=1, gain=1.4, mean_bias=0.0):
        inputs = x.width // groups
        kernel = self.constant(self.random(filters, inputs, size, size, spread=gain / (inputs * size**2) ** 0.5))
        bias = self.random(filters, spread=0.3, mean=mean_bias)
        pad = size // 2

        def convolved(*more):
            def padded():
                pads = [0, 0, pad, pad] * 2
                return self.with_numbers("Pad", x, 11, pads=pads)

            def run(source, **padding):
                return self.op("Conv", source, kernel, *more, strides=[stride] * 2, group=groups, **padding)

            return self.pick(
                lambda: run(x, pads=[pad] * 4, kernel_shape=[size] * 2),
                lambda: run(padded(), auto_pad="VALID"),
                (lambda: run(x, auto_pad="SAME_UPPER")) if stride == 1 else None,
            )

        def normalised():
            # With these numbers a batch norm only adds its offset.
            ones, zeros = np.ones(filters), np.zeros(filters)
            numbers = map(self.constant, (ones, bias, zeros, ones * 0.75))
            return self.op("BatchNormalization", convolved(), *numbers, epsilon=0.25)

        y = self.pick(
            lambda: convolved(self.constant(bias)),
            lambda: convolved(self.op("Identity", self.constant(bias))),
            lambda: self.op("Add", convolved(), self.reshape(self.constant(bias), 1, filters, 1, 1)),
            normalised if activation else None,
        )
        return Grid(self.activate(y, activation), filters, x.stride * stride)

    def max_pool(self, x, size, stride=1):
        pads = [(size - 1) // 2] * 4
        y = self.op("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)
        return Grid(y, x.width, x.stride * stride)

    def resized(self, x, factor, **attributes):
        scales = self.constant([1, 1, factor, factor], np.float32)
        if self.opset < 11:
            return self.op("Upsample" if self.opset == 9 else "Resize", x, scales, mode=attributes["mode"])
        nothing = self.constant([], np.float32) if self.opset < 13 else ""

        def by_sizes():
            leading = self.sliced(self.op("Shape", x), 0, 0, 2)
            sizes = self.op("Concat", leading, self.side(x, 2, factor), self.side(x, 3, factor), axis=0)
            return self.op("Resize", x, nothing, nothing, sizes, **attributes)

        return self.pick(lambda: self.op("Resize", x, nothing, scales, **attributes), by_sizes if factor > 1 else None)

    def upsample(self, x):
        def by_expanding():
            spread = self.reshape(x, -1, x.width, self.side(x, 2), 1, self.side(x, 3), 1)
            repeated = self.op("Expand", spread, self.whole(1, 1, 1, 2, 1, 2))
            return self.reshape(repeated, -1, x.width, self.side(x, 2, 2), self.side(x, 3, 2))

        y = self.pick(
            lambda: self.resized(
                x, 2, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            ),
            lambda: self.resized(x, 2, mode="nearest"),
            by_expanding,
        )
        return Grid(y, x.width, x.stride // 2)

    def bilinear(self, x, factor=2, placing="pytorch_half_pixel"):
        """Before opset 11, the placing is always asymmetric."""
        y = self.resized(x, factor, mode="linear", coordinate_transformation_mode=placing)
        return Grid(y, x.width, int(x.stride / factor))

    def focus(self, x):
        """Needs opset 10."""
        corners = [(0, 0), (1, 0), (0, 1), (1, 1)]

        def every_second(source, starts, axes):
            bounds = (starts, [_LAST] * len(axes), axes, [2] * len(axes))
            return self.op("Slice", source, *(self.whole(*values) for values in bounds))

        parts = self.pick(
            lambda: [every_second(every_second(x, [row], [2]), [column], [3]) for row, column in corners],
            lambda: [every_second(x, corner, [2, 3]) for corner in corners],
        )
        return Grid(self.op("Concat", *parts, axis=1), 4 * x.width, 2 * x.stride)

    def shuffled_halves(self, x):
        """Return the even channels and the odd ones, as ShuffleNet's next unit takes them."""
        half = x.width // 2

        def whole_shuffle():
            grouped = self.reshape(x, 0, half, 2, -1)
            return self.split(self.to_grid(self.op("Transpose", grouped, perm=[0, 2, 1, 3]), x.width, x), half, half)

        def by_pairs():
            pairs = self.op(
                "Transpose", self.reshape(self.reshape(x, 0, half, 2, -1), 0, half, 2, -1), perm=[2, 0, 1, 3]
            )
            return [self.to_grid(self.op("Gather", pairs, self.constant(one, np.int64)), half, x) for one in (0, 1)]

        return self.pick(whole_shuffle, by_pairs)

    def squeeze_excite(self, x):
        kernel = self.random(x.width, x.width, spread=0.5)
        bias = self.constant(self.random(x.width))

        def mean(keep):
            if self.opset < 18:
                return self.op("ReduceMean", x, axes=[2, 3], keepdims=keep)
            return self.op("ReduceMean", x, self.whole(-1, -2), keepdims=keep)

        def convolved():
            whole_grid = lambda: self.op("AveragePool", x, kernel_shape=self.cells(x))  # noqa: E731
            pooled = self.pick(
                lambda: self.op("GlobalAveragePool", x),
                lambda: mean(1),
                None if self.spelling.free_size else whole_grid,
            )
            return self.op("Conv", pooled, self.constant(kernel[:, :, None, None]), bias)

        def connected():
            flat = self.pick(lambda: mean(0), lambda: self.op("Flatten", self.op("GlobalAveragePool", x)))
            mixed = self.pick(
                lambda: self.op("Gemm", flat, self.constant(kernel), bias, transB=1),
                lambda: self.op("Add", self.op("MatMul", flat, self.constant(kernel.T)), bias),
            )
            return self.reshape(mixed, -1, x.width, 1, 1)

        gate = self.op("HardSigmoid", self.pick(convolved, connected))
        return Grid(self.op("Mul", x, gate), x.width, x.stride)

    def attention(self, x, key_width=4, groups=2):
        """As in YOLO11 and v10: the values also go through a depthwise convolution."""
        share = x.width // groups
        table = self.conv(x, x.width + 2 * groups * key_width, activation=None)
        table = self.reshape(table, 0, groups, 2 * key_width + share, -1)
        queries, keys, values = self.parts(table, 2, key_width, key_width, share)
        swap = {"perm": [0, 1, 3, 2]}
        scale = self.constant(key_width**-0.5)
        turned = self.op("Transpose", queries, **swap)
        likeness = self.pick(
            lambda: self.op("Mul", self.op("MatMul", turned, keys), scale),
            lambda: self.op("MatMul", self.op("Mul", turned, scale), keys),
        )
        mixed = self.op("MatMul", values, self.op("Transpose", self.op("Softmax", likeness, axis=3), **swap))
        local = self.conv(self.to_grid(values, x.width, x), x.width, 3, activation=None, groups=x.width)
        return self.add(x, self.conv(self.add(self.to_grid(mixed, x.width, x), local), x.width, activation=None))

    def model(self, outputs, metadata=None):
        spelling = self.spelling
        width, height = ("width", "height") if spelling.free_size else self.size
        sides = [height, width, 3] if spelling.channels_last else [3, height, width]
        image = helper.make_tensor_value_info("images", self.float, [spelling.batch or "batch", *sides])
        nodes = self.nodes[::-1] if spelling.shuffled else self.nodes
        names = [output.name if isinstance(output, Grid) else output for output in outputs]
        graph = helper.make_graph(
            nodes, "test", [image], list(map(helper.make_empty_tensor_value_info, names)), self.stored
        )
        opsets = {node.domain: 1 for node in nodes} | {"": self.opset}
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()], ir_version=9
        )
        helper.set_model_props(model, metadata or {})
        return model if spelling.shuffled else onnx.shape_inference.infer_shapes(model)


def save(model, path, external=False):
    copy = onnx.load_from_string(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=64)
    return path


def run(model, image):
    """ONNX Runtime's outputs for float32 [N, C, H, W]."""
    return require("onnxruntime").InferenceSession(model.SerializeToString()).run(None, {"images": image})
