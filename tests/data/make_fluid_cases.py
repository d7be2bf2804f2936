"""Have real Paddle 1.8.5, on Python 3.7, write checkpoints with known answers: make_fluid_cases.py OUT [--all]

`answers.json` holds, for each nameless file, a hash of the values that Paddle had under each name.
Without --all, only the few cases kept in tests/data/fluid are written.
"""

import hashlib
import itertools
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from paddle import fluid
from paddle.fluid import layers, optimizer
from paddle.fluid.proto import framework_pb2

OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(layers.cosine_decay(1e-3, 5, 5)),
    "momentum": lambda: optimizer.Momentum(1e-3, 0.9),
    "lars": lambda: optimizer.LarsMomentum(1e-3, 0.9),
    "adagrad": lambda: optimizer.Adagrad(1e-3),
    "decayed": lambda: optimizer.DecayedAdagrad(1e-3),
    "adadelta": lambda: optimizer.Adadelta(1e-3),
    "adam": lambda: optimizer.Adam(layers.piecewise_decay([2], [1e-3, 1e-4])),
    "adamax": lambda: optimizer.Adamax(1e-3),
    "lamb": lambda: optimizer.Lamb(1e-3),
    "ftrl": lambda: optimizer.Ftrl(1e-3),
    "rmsprop": lambda: optimizer.RMSProp(layers.linear_lr_warmup(1e-3, 2, 0.0, 1e-3), centered=True),
}
WIDTHS = (16, 32, 64, 128, 256, 512, 1024, 256, 512, 128, 256)
KEPT = [("rmsprop", 64, 1, 3), ("adadelta", 64, 2, 0), ("momentum", 64, 5, 2), ("adamax", 64, 1, 5)]
executor = fluid.Executor(fluid.CPUPlace())


def detector(image, divisor, classes, frozen=0, activation="relu"):
    widths, count = iter(max(width // divisor, 4) for width in WIDTHS), itertools.count()

    def unit(x, size, depthwise=False):
        attribute = {"trainable": next(count) >= frozen}
        filters, groups = (x.shape[1], x.shape[1]) if depthwise else (next(widths), 1)
        x = layers.conv2d(x, filters, size, 1, size // 2, 1, groups, fluid.ParamAttr(**attribute), False)
        return layers.batch_norm(
            x, activation, param_attr=fluid.ParamAttr(**attribute), bias_attr=fluid.ParamAttr(**attribute)
        )

    pooled = [image]
    for _ in range(5):
        pooled.append(layers.pool2d(unit(pooled[-1], 3), 2, pool_stride=2))
    top = unit(pooled[-1], 3)
    unit(top, 3, True), unit(top, 3, True)
    neck = unit(unit(top, 1), 1)
    first = layers.conv2d(unit(neck, 3), 15 + 3 * classes, 1)
    joined = layers.concat([layers.resize_nearest(unit(neck, 1), scale=2), pooled[4]], 1)
    return [first, layers.conv2d(unit(joined, 3), 15 + 3 * classes, 1)]


def value(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


def train(kind, divisor, classes, frozen, builds=1):
    with fluid.unique_name.guard():
        for _ in range(builds):
            main, startup = fluid.Program(), fluid.Program()
            main.random_seed = startup.random_seed = 1
            with fluid.program_guard(main, startup):
                heads = detector(fluid.data("image", [None, 3, 64, 64]), divisor, classes, frozen)
                OPTIMIZERS[kind]().minimize(layers.sum([layers.reduce_mean((head - 1) ** 2) for head in heads]))
    executor.run(startup)
    for seed in range(4):
        executor.run(main, {"image": np.random.RandomState(seed).rand(4, 3, 64, 64).astype("float32")})
    return main


def save_in_old_order(main, path):
    """Paddle 1.3 named optimizer state after its kind alone, so it sorted apart from the parameters."""
    with tempfile.TemporaryDirectory() as folder, open(path, "wb") as joined:
        fluid.io.save_persistables(executor, folder, main)
        for name in sorted(os.listdir(folder), key=lambda name: re.sub(r".*\.[wb]_\d_(.*)", r"\1", name)):
            joined.write(Path(folder, name).read_bytes())


def answer(main, classes, builds):
    shifts, found = {"conv2d": 15 * (builds - 1), "batch_norm": 13 * (builds - 1)}, {}
    for variable in main.list_vars():
        match = re.fullmatch(r"(conv2d|batch_norm)_(\d+)(\.[wb]_\d)", variable.name)
        if match:
            found[f"{match[1]}_{int(match[2]) - shifts[match[1]]}{match[3]}"] = value(variable.name).tobytes()
    return {"classes": classes, "sha256": hashlib.sha256(b"".join(found[name] for name in sorted(found))).hexdigest()}


def freeze(folder, activation="relu", decode=False, shifted=False):
    main, startup = fluid.Program(), fluid.Program()
    with fluid.unique_name.guard(), fluid.program_guard(main, startup):
        outputs, feeds = detector(fluid.data("image", [None, 3, 96, 128]), 64, 2, 0, activation), ["image"]
        if decode:
            sizes, feeds = fluid.data("sizes", [None, 2], "int32"), ["image", "sizes"]
            spec = zip(outputs, ([40, 41, 50, 51, 60, 61], [10, 11, 20, 21, 30, 31]), (32, 16))  # noqa: B905
            boxes, scores = zip(*(layers.yolo_box(x, sizes, a, 2, 0.01, stride) for x, a, stride in spec))  # noqa: B905
            scores = layers.transpose(layers.concat(list(scores), 1), [0, 2, 1])
            outputs = [layers.multiclass_nms(layers.concat(list(boxes), 1), scores, 0.01, 400, 100)]
    executor.run(startup)
    if shifted:  # What Paddle 1.3 did with a learning-rate counter at the head of the file.
        names = sorted(variable.name for variable in main.list_vars() if variable.persistable)
        for name, array in zip(names, [np.array([7], "int64"), *map(value, names)]):  # noqa: B905
            fluid.global_scope().find_var(name).get_tensor().set(array, fluid.CPUPlace())
    fluid.io.save_inference_model(
        folder, feeds, outputs, executor, main.clone(for_test=True), params_filename="__params__"
    )
    with open(folder + "/__model__", "rb+") as file:
        program = framework_pb2.ProgramDesc.FromString(file.read())
        for op in program.blocks[0].ops:
            for attribute in [attribute for attribute in op.attrs if attribute.name == "op_callstack"]:
                op.attrs.remove(attribute)
        file.seek(0)
        file.truncate()
        file.write(program.SerializeToString())


def main(out, everything):
    shapes = [(64, 1), (16, 20), (4, 3)]
    cases = [(k, *shape, f) for k in OPTIMIZERS for shape in shapes for f in (0, 2, 3, 9)] if everything else KEPT
    answers = {}
    for case, builds in [(case, 1) for case in cases] + [(("momentum", 64, 1, 0), 2)]:
        with fluid.scope_guard(fluid.Scope()):
            program, name = train(*case, builds), "{}-width{}-classes{}-frozen{}-build{}".format(*case, builds)
            fluid.io.save_persistables(executor, out, program, name)
            answers[name] = answer(program, case[2], builds)
            if everything or case[0] == "adadelta":
                save_in_old_order(program, os.path.join(out, name + "-old-order"))
                answers[name + "-old-order"] = answers[name]
    with open(out + "/answers.json", "w") as file:
        json.dump(answers, file, indent=1)
    for name, options in {
        "decoded": {"decode": True},
        "leaky": {"activation": "leaky_relu"},
        "shifted": {"shifted": True},
    }.items():
        with fluid.scope_guard(fluid.Scope()):
            freeze(f"{out}/frozen-{name}", **options)


if __name__ == "__main__":
    main(sys.argv[1], "--all" in sys.argv)
