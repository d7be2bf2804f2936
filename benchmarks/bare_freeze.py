"""The baseline for freezing: Paddle and paddle2onnx, checking nothing. bare_freeze.py WEIGHTS OUT"""

import sys

import numpy as np
import paddle
import paddle2onnx
from paddle import nn

floats, values = np.fromfile(sys.argv[1], np.float32, offset=20), []
pool = nn.functional.max_pool2d


def conv(x, filters, size, norm=True):
    layer = nn.Conv2D(x.shape[1], filters, size, padding=size // 2, bias_attr=False if norm else None)
    if not norm:
        values.extend([layer.bias, layer.weight])
        return layer(x)
    normaliser = nn.BatchNorm(filters)
    values.extend([normaliser.bias, normaliser.weight, normaliser._mean, normaliser._variance, layer.weight])
    return nn.functional.leaky_relu(normaliser(layer(x)), 0.1)


paddle.enable_static()
with paddle.pir_utils.OldIrGuard():
    main, startup, executor = (
        paddle.static.Program(),
        paddle.static.Program(),
        paddle.static.Executor(paddle.CPUPlace()),
    )
    with paddle.static.program_guard(main, startup):
        x = image = paddle.static.data("image", [None, 3, None, None])
        for filters in (16, 32, 64, 128, 256):
            x = pool(skip := conv(x, filters, 3), 2)
        route = conv(conv(pool(conv(x, 512, 3), 2, 1, [0, 1, 0, 1]), 1024, 3), 256, 1)
        coarse = conv(conv(route, 512, 3), 255, 1, False)
        joined = paddle.concat([nn.functional.interpolate(conv(route, 128, 1), scale_factor=2), skip], 1)
        fine = conv(conv(joined, 256, 3), 255, 1, False)
    executor.run(startup)
    for variable in values:
        head, floats = np.split(floats, [np.prod(variable.shape)])
        paddle.static.global_scope().find_var(variable.name).get_tensor().set(
            head.reshape(variable.shape), paddle.CPUPlace()
        )
    paddle.static.save_inference_model(
        sys.argv[2], [image], [coarse, fine], executor, program=main.clone(for_test=True)
    )
paddle2onnx.export(sys.argv[2] + ".pdmodel", sys.argv[2] + ".pdiparams", sys.argv[2] + ".onnx", 13)
