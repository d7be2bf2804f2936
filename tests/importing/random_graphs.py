"""Random small detectors, built by Paddle itself in the spellings of its different eras."""

from contextlib import contextmanager

import numpy as np
import pytest

from yolotiny.extras import require
from yolotiny.runtimes.paddle_inference import parse_program

SIDE = 32


class Builder:
    """Adds random layers to the current static program. Subclasses spell each operation."""

    def __init__(self, seed):
        self.paddle = require("paddle")
        self.functional = self.paddle.nn.functional
        self.rng = np.random.default_rng(seed)
        self.values = {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def parameter(self, *shape, positive=False):
        name = f"p{self.rng.integers(10**9)}"
        spread = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.3
        values = self.rng.uniform(0.5, 1.5, shape) if positive else self.rng.normal(0, spread, shape)
        self.values[name] = values.astype(np.float32)
        attribute = self.paddle.ParamAttr(name, self.paddle.nn.initializer.Constant(), trainable=False)
        return self.paddle.static.create_parameter(shape, "float32", attr=attribute)

    def block(self, x, filters, stride=1):
        size = self.pick(1, 3, 3, 5) if stride == 1 else 3
        groups = self.pick(1, 1, 2, x.shape[1] if filters == x.shape[1] else 1) if x.shape[1] % 2 == 0 else 1
        kernel = self.parameter(filters, x.shape[1] // groups, size, size)
        padding = self.pick("plain", "SAME", "ahead")
        if padding == "ahead":
            x = self.pad(x, size // 2, size // 2)
        x = self.functional.conv2d(
            x, kernel, None, stride, {"plain": size // 2, "ahead": 0}.get(padding, "SAME"), 1, groups
        )
        if self.pick(True, False):
            x = self.bias(x)
        if self.pick(True, True, False):
            x = self.norm(x)
        return self.pick(*self.activations())(x)

    def norm(self, x):
        mean, offset = (self.parameter(x.shape[1]) for _ in range(2))
        variance, scale = (self.parameter(x.shape[1], positive=True) for _ in range(2))
        return self.functional.batch_norm(x, mean, variance, scale, offset, epsilon=self.pick(1e-5, 1e-3))

    def mixer(self, x):
        """One step that keeps the grid."""
        paddle = self.paddle
        pool = self.functional.max_pool2d
        width = x.shape[1]
        return self.pick(
            lambda: paddle.add(x, self.block(x, width)),
            lambda: paddle.concat([x, pool(x, 5, 1, 2), pool(x, 3, 1, "SAME")], 1),
            lambda: paddle.concat(self.split(x, self.pick(2, [1, -1]))[::-1], 1),
            lambda: pool(self.pad(x, 0, 1), 2, 1),
            lambda: self.functional.avg_pool2d(x, 3, 1, 1, exclusive=self.pick(True, False)),
            lambda: self.squeeze_excite(x),
            lambda: self.norm(self.functional.relu(x)),
            lambda: self.dropout(x),
        )()

    def shrink(self, x):
        return self.pick(
            lambda: self.block(x, 8, stride=2),
            lambda: self.functional.max_pool2d(x, 2, 2),
            lambda: self.functional.max_pool2d(x, 3, 2, 1),
            lambda: self.functional.max_pool2d(x, 3, 2, 0, ceil_mode=True),
            lambda: self.functional.avg_pool2d(x, 2, 2, ceil_mode=True),
        )()

    def matmul(self, x, y, transpose_y=False):
        return self.paddle.matmul(x, y, transpose_y=transpose_y)

    def head(self, x, filters=21):
        return self.bias(self.functional.conv2d(x, self.parameter(filters, x.shape[1], 1, 1)))

    def detector(self, image):
        x = self.block(image, 8, stride=2)
        levels = []
        for _ in range(self.pick(1, 2, 3)):
            x = self.block(self.mixer(self.mixer(self.shrink(x))), 8)
            levels.append(x)
        heads = [self.head(x)]
        for skip in levels[-2::-1]:
            x = self.block(self.paddle.concat([self.upsample(x, skip), skip], 1), 8)
            heads.append(self.head(x))
        return heads


class Modern(Builder):
    """Paddle 3's functions, in PIR."""

    def activations(self):
        f = self.functional
        return [
            *(f.relu, f.relu6, f.hardswish, f.hardsigmoid, f.sigmoid, f.silu, f.swish, f.mish),
            lambda x: x,
            lambda x: f.leaky_relu(x, 0.2),
            lambda x: x * self.paddle.tanh(f.softplus(x)),
            lambda x: x * self.paddle.clip(x + 3, 0, 6) / 6,
            lambda x: x * f.sigmoid(x),
        ]

    def bias(self, x):
        return x + self.parameter(x.shape[1]).reshape([1, -1, 1, 1])

    def pad(self, x, before, after):
        return self.functional.pad(x, self.pick([], [0, 0, 0, 0]) + [before, after] * 2)

    def split(self, x, parts):
        return self.paddle.split(x, parts, 1)

    def dropout(self, x):
        return self.functional.dropout(x, 0.3, training=False, mode=self.pick("upscale_in_train", "downscale_in_infer"))

    def squeeze_excite(self, x):
        width = x.shape[1]
        if self.pick(True, False):
            pooled = self.functional.adaptive_avg_pool2d(x, 1)
            return x * self.functional.hardsigmoid(
                self.bias(self.functional.conv2d(pooled, self.parameter(width, width, 1, 1))), 0.2
            )
        gate = self.paddle.matmul(x.mean([2, 3]), self.parameter(width, width)) + self.parameter(width)
        return self.functional.sigmoid(gate).reshape([-1, width, 1, 1]) * x

    def upsample(self, x, like):
        return self.pick(
            lambda: self.functional.interpolate(x, scale_factor=2),
            lambda: self.functional.interpolate(x, size=like.shape[2:]),
            lambda: self.functional.interpolate(x, size=self.paddle.shape(like)[2:]),
            lambda: self.paddle.tile(x, [1, 1, 2, 2]),
        )()


class Fluid(Builder):
    """The operators that Paddle 1.x and 2.x saved, in ProgramDesc."""

    def op(self, kind, x, y=None, **attributes):
        block = x.block
        result = block.create_var(name=self.paddle.utils.unique_name.generate(kind), dtype="float32")
        inputs = {"X": x} if y is None else {"X": x, "Y": y}
        block.append_op(type=kind, inputs=inputs, outputs={"Out": result}, attrs=attributes)
        return result

    def hard_swish_of_1_8(self, x):
        gate = self.op("relu6", self.op("scale", x, scale=1.0, bias=3.0), threshold=6.0)
        return self.op("elementwise_mul", x, self.op("scale", gate, scale=1 / 6), axis=-1)

    def activations(self):
        return [
            *(lambda x, kind=kind: self.op(kind, x) for kind in ("relu", "sigmoid", "swish", "hard_swish", "assign")),
            lambda x: self.op("leaky_relu", x, alpha=0.02),
            lambda x: self.op("hard_sigmoid", x, slope=0.2, offset=0.5),
            lambda x: self.op("mish", x, threshold=20.0),
            self.hard_swish_of_1_8,
        ]

    def bias(self, x):
        bias = self.parameter(x.shape[1])
        if self.pick(True, False):
            return self.op("elementwise_add", x, bias, axis=1)
        return self.op("elementwise_add", x, self.paddle.reshape(bias, [1, -1, 1, 1]), axis=-1)

    def pad(self, x, before, after):
        return self.op("pad", x, paddings=[0, 0, 0, 0, before, after, before, after], pad_value=0.0)

    def matmul(self, x, y, transpose_y=False):
        return self.op("matmul_v2", x, y, trans_x=False, trans_y=transpose_y)

    def split(self, x, parts):
        return self.paddle.split(x, parts, 1)

    def dropout(self, x):
        return self.functional.dropout(x, 0.3, training=False, mode="downscale_in_infer")

    def squeeze_excite(self, x):
        width = x.shape[1]
        pooled = self.op("pool2d", x, pooling_type="avg", ksize=[1, 1], global_pooling=True)
        gate = self.op("mul", pooled, self.parameter(width, width))
        gate = self.op("sigmoid", self.op("elementwise_add", gate, self.parameter(width), axis=1))
        return self.op("elementwise_mul", x, gate, axis=0)

    def upsample(self, x, like):
        return self.pick(
            lambda: self.functional.interpolate(x, scale_factor=2),
            lambda: self.op("nearest_interp", x, scale=2.0, interp_method="nearest", align_corners=True),
            lambda: self.paddle.tile(x, [1, 1, 2, 2]),
        )()


@contextmanager
def static_program(pir):
    paddle = require("paddle")
    if paddle.__version__.startswith("2."):
        pytest.skip("these graphs are built with Paddle 3")
    paddle.enable_static()
    try:
        with paddle.pir_utils.IrGuard() if pir else paddle.pir_utils.OldIrGuard():
            main = paddle.static.Program()
            with (
                paddle.static.scope_guard(paddle.static.Scope()),
                paddle.static.program_guard(main, paddle.static.Program()),
            ):
                yield main
    finally:
        paddle.disable_static()


def respell_tiles(path):
    """Paddle 1.x called tiling `expand`, which means something else today."""
    program = parse_program(path.read_bytes())
    for op in (op for op in program.blocks[0].ops if op.type == "tile"):
        op.type = "expand"
        next(attribute for attribute in op.attrs if attribute.name == "repeat_times").name = "expand_times"
    path.write_bytes(program.SerializeToString())


def save_random_detector(prefix, seed, pir, detector=None, batch=None):
    """Save a frozen model, and return an input with the heads that Paddle's executor makes of it."""
    paddle = require("paddle")
    builder = (Modern if pir else Fluid)(seed)
    with static_program(pir) as program:
        image = paddle.static.data("image", [batch, 3, SIDE, SIDE], "float32")
        heads = detector(builder, image) if detector else builder.detector(image)
        for name, values in builder.values.items():
            paddle.static.global_scope().var(name).get_tensor().set(values, paddle.CPUPlace())
        executor = paddle.static.Executor(paddle.CPUPlace())
        paddle.static.save_inference_model(str(prefix), [image], heads, executor, program=program)
        if not pir:
            respell_tiles(prefix.with_suffix(".pdmodel"))
        pixels = builder.rng.normal(size=(2, 3, SIDE, SIDE)).astype(np.float32)
        return pixels, executor.run(program, {"image": pixels}, heads)
