"""Other ways to run the model, each driven the plain way: the usual script around one engine's default settings."""

import cv2
import numpy as np

from yolotiny.support.extras import installed, require

SIZE, SCORE, NMS = 416, 0.25, 0.45
ANCHORS = np.array([[(81, 82), (135, 169), (344, 319)], [(23, 27), (37, 58), (81, 82)]], np.float32)


def usual_script(network):
    """`network` turns a blob into the two heads. The result turns a path into rows of box, score and class."""

    def detect(path):
        image = cv2.imread(path)
        height, width = image.shape[:2]
        scale = SIZE / max(width, height)
        w, h = round(width * scale), round(height * scale)
        left, top = (SIZE - w) // 2, (SIZE - h) // 2
        canvas = np.full((SIZE, SIZE, 3), 128, np.uint8)
        canvas[top : top + h, left : left + w] = cv2.resize(image, (w, h))
        boxes, scores = [], []
        for head, anchors in zip(network(cv2.dnn.blobFromImage(canvas, 1 / 255, swapRB=True)), ANCHORS, strict=True):
            side = head.shape[-1]
            cells = head.reshape(3, -1, side, side).transpose(0, 2, 3, 1)
            chances = 1 / (1 + np.exp(-cells))
            centres = (chances[..., :2] + np.stack(np.meshgrid(np.arange(side), np.arange(side)), -1)) * SIZE / side
            sizes = np.exp(cells[..., 2:4]) * anchors[:, None, None]
            boxes.append(np.concatenate([centres - sizes / 2, sizes], -1).reshape(-1, 4))
            scores.append((chances[..., 4:5] * chances[..., 5:]).reshape(3 * side * side, -1))
        boxes, scores = np.concatenate(boxes), np.concatenate(scores)
        rows, classes = np.nonzero(scores > SCORE)
        boxes, scores = boxes[rows], scores[rows, classes]
        keep = np.array(cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), classes.tolist(), SCORE, NMS), int)
        corners = (np.c_[boxes[keep, :2], boxes[keep, :2] + boxes[keep, 2:]] - [left, top] * 2) * (
            [width / w, height / h] * 2
        )
        return np.c_[corners.clip(0, [width, height] * 2), scores[keep], classes[keep]]

    return detect


def _ncnn(bundle, scratch):
    """ncnn's own converters are separate programs, so its text format is written here from the network."""
    import ncnn

    from yolotiny.bundle.bundle import open_bundle
    from yolotiny.model.walk import Operations, walk

    opened = open_bundle(bundle)
    arrays, layers, weights = opened.read_model().weights, [["Input", [], ""]], []

    def layer(kind, inputs, settings=""):
        layers.append([kind, inputs, settings])
        return len(layers) - 1

    class Writer(Operations):
        def conv(self, x, block):
            part, conv = {key: arrays[name] for key, name in block.names.items()}, block.conv
            gain = part["scale"] / np.sqrt(part["variance"] + 1e-5) if block.norm else np.ones(conv.filters)
            bias = part["offset"] - part["mean"] * gain if block.norm else part["bias"]
            weights.extend([np.zeros(1), part["kernel"] * gain[:, None, None, None], bias])
            return layer(
                "Convolution", [x], f"0={conv.filters} 1={conv.size} 4={conv.padding} 5=1 6={part['kernel'].size}"
            )

        def leaky(self, x):
            layers[x][2] += " 9=2 -23310=1,0.1"
            return x

        def max_pool(self, x, pool):
            return layer(
                "Pooling", [x], f"1={pool.size} 2={pool.stride} 3=0 13=0 14={pool.pads[1]} 15={pool.pads[1]} 5=1"
            )

        def upsample(self, x, factor):
            return layer("Interp", [x], f"0=1 1={factor}.0 2={factor}.0")

        def concat(self, parts):
            return layer("Concat", parts)

    heads, lines = walk(opened.manifest.settings.network, Writer(), 0), []
    readers = {n: [m for m, entry in enumerate(layers) if n in entry[1]] for n in range(len(layers))}
    for n, (kind, inputs, settings) in enumerate(layers):
        names = [f"b{x}_{n}" if len(readers[x]) > 1 else f"b{x}" for x in inputs]
        lines.append(f"{kind} l{n} {len(names)} 1 {' '.join(names)} b{n} {settings}")
        if len(readers[n]) > 1:
            lines.append(f"Split s{n} 1 {len(readers[n])} b{n} " + " ".join(f"b{n}_{m}" for m in readers[n]))
    blobs = sum(int(line.split()[3]) for line in lines)
    (scratch / "m.param").write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
    (scratch / "m.bin").write_bytes(b"".join(array.astype(np.float32).tobytes() for array in weights))
    net = ncnn.Net()
    net.opt.use_bf16_storage = net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
    net.load_param(str(scratch / "m.param")), net.load_model(str(scratch / "m.bin"))

    def run(blob):
        with net.create_extractor() as extractor:
            extractor.input("b0", ncnn.Mat(blob[0]).clone())
            return [np.array(extractor.extract(f"b{head}")[1]) for head in heads]

    return run


def engines(bundle, scratch, cores):
    """The first is the baseline."""
    from yolotiny.backends.paddle_backend import open_predictor, run_predictor

    onnx = str(bundle / "model.onnx")
    session, net = require("onnxruntime").InferenceSession(onnx), cv2.dnn.readNetFromONNX(onnx)
    compiled = require("openvino").compile_model(onnx, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    paddle = open_predictor(bundle / "model.pdmodel", cores, onednn=True)
    found = {
        "The usual script (ONNX Runtime)": lambda blob: session.run(None, {"image": blob}),
        "The same on OpenVINO": lambda blob: compiled(blob).to_tuple(),
        "The same on Paddle Inference, oneDNN": lambda blob: run_predictor(paddle, blob),
        "The same on OpenCV": lambda blob: net.setInput(blob) or net.forward(["head0", "head1"]),
    }
    if installed("ncnn"):
        found["The same on ncnn"] = _ncnn(bundle, scratch)
    else:
        print("skipped: ncnn is not installed")
    return found
