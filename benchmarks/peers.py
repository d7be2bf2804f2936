"""Other ways to run a model: the usual script on each engine, OpenVINO's asynchronous queue, and Ultralytics.

Each is a *runner*: a function from paths and a confidence threshold to each image's rows of box, score and class.
"""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import yolotiny
from yolotiny.bundle.bundle import open_bundle
from yolotiny.extras import installed, require
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.paddle_inference import open_predictor, run_predictor

SCORE = 0.25
NMS = 0.45


class UsualScript:
    """What people write by hand around a model with anchor heads, with a bundle's settings."""

    def __init__(self, bundle):
        spec = open_bundle(bundle).spec
        self.steps = spec.preprocessing
        self.heads = spec.heads.heads
        self.size = self.steps.width
        black, white = (self.steps.to_input(np.full((1, 1, 1, 3), value, np.uint8)) for value in (0, 255))
        self.gain = (white - black) / 255
        self.mean = tuple((-black / self.gain).ravel().tolist())

    def prepare(self, path):
        """Return the network's input, and what is needed to move boxes back."""
        image = cv2.imread(path)
        height, width = image.shape[:2]
        w = h = self.size
        if self.steps.resize == "letterbox":
            scale = self.size / max(width, height)
            w, h = round(width * scale), round(height * scale)
        left, top = (self.size - w) // 2, (self.size - h) // 2
        canvas = np.full((self.size, self.size, 3), self.steps.padding, np.uint8)
        canvas[top : top + h, left : left + w] = cv2.resize(image, (w, h))
        if np.ptp(self.gain):
            blob = cv2.dnn.blobFromImage(canvas, mean=self.mean, swapRB=True) * self.gain
        else:
            blob = cv2.dnn.blobFromImage(canvas, float(self.gain.max()), mean=self.mean, swapRB=True)
        return blob, ([left, top] * 2, [width / w, height / h] * 2, [width, height] * 2)

    def decode(self, outputs, score):
        """Return the boxes above `score` as x, y, width and height, with their scores and classes."""
        boxes, scores = [], []
        for output, head in zip(outputs, self.heads, strict=True):
            side = output.shape[-1]
            cells = output.reshape(3, -1, side, side).transpose(0, 2, 3, 1)
            chances = 1 / (1 + np.exp(-cells))
            grid = np.stack(np.meshgrid(np.arange(side), np.arange(side)), -1)
            centres = ((chances[..., :2] - 0.5) * head.layer.scale_x_y + 0.5 + grid) * head.stride
            sizes = np.exp(cells[..., 2:4]) * np.float32(head.layer.priors)[:, None, None]
            boxes.append(np.concatenate([centres - sizes / 2, sizes], -1).reshape(-1, 4))
            scores.append((chances[..., 4:5] * chances[..., 5:]).reshape(3 * side * side, -1))
        boxes, scores = np.concatenate(boxes), np.concatenate(scores)
        rows, classes = np.nonzero(scores > score)
        return boxes[rows], scores[rows, classes], classes

    def finish(self, outputs, placement, score):
        boxes, scores, classes = self.decode(outputs, score)
        keep = np.array(cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), classes.tolist(), score, NMS), int)
        corner, gain, limit = placement
        corners = (np.c_[boxes[keep, :2], boxes[keep, :2] + boxes[keep, 2:]] - corner) * gain
        return np.c_[corners.clip(0, limit), scores[keep], classes[keep]]

    def around(self, network):
        """Return a runner. `network` turns a blob into the model's outputs."""

        def run(paths, score):
            return [self.finish(network(blob), placement, score) for blob, placement in map(self.prepare, paths)]

        return run


class DecodedScript(UsualScript):
    """The same around a file as Ultralytics exports it, with a column for each cell: centre, size and scores."""

    def decode(self, outputs, score):
        columns = outputs[0][0]
        rows = columns[:, columns[4:].max(0) > score].T
        return np.c_[rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]], rows[:, 4:].max(1), rows[:, 4:].argmax(1)


class DistanceScript(UsualScript):
    """The same around YOLOv8's raw heads. It decodes only the cells that pass."""

    def decode(self, outputs, score):
        found = []
        for output, head in zip(outputs, self.heads, strict=True):
            y, x = np.nonzero(output[0, 64:].max(0) > np.log(score / (1 - score)))
            rows = output[0][:, y, x].T
            bins = np.exp(rows[:, :64].reshape(-1, 4, 16))
            reach = bins @ np.arange(16) / bins.sum(2)
            boxes = np.c_[np.c_[x, y] + 0.5 - reach[:, :2], reach[:, :2] + reach[:, 2:]] * head.stride
            found.append((boxes, 1 / (1 + np.exp(-rows[:, 64:].max(1))), rows[:, 64:].argmax(1)))
        return map(np.concatenate, zip(*found, strict=True))


def onnx_runtime(file):
    session = require("onnxruntime").InferenceSession(str(file))
    name = session.get_inputs()[0].name
    return lambda blob: session.run(None, {name: blob})


def _ncnn(bundle, scratch):
    ncnn = require("ncnn")
    yolotiny.export_model(bundle, "ncnn", scratch / "ncnn")
    net = ncnn.Net()
    net.opt.use_bf16_storage = net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
    net.load_param(str(scratch / "ncnn/model.param"))
    net.load_model(str(scratch / "ncnn/model.bin"))

    def run(blob):
        with net.create_extractor() as extractor:
            extractor.input("image", ncnn.Mat(blob[0]).clone())
            return [np.array(extractor.extract(name)[1]) for name in ("head0", "head1")]

    return run


def plain_peers(bundle, scratch, cores):
    """Return the usual script on each engine. The first is the baseline."""
    onnx = str(bundle / "model.onnx")
    net = cv2.dnn.readNetFromONNX(onnx)
    compiled = require("openvino").compile_model(onnx, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    paddle = open_predictor(bundle / "model.pdmodel", cores, onednn=True)
    found = {
        "The usual script (ONNX Runtime)": onnx_runtime(onnx),
        "The same on OpenVINO": lambda blob: compiled(blob).to_tuple(),
        "The same on Paddle Inference, oneDNN": lambda blob: run_predictor(paddle, blob),
        "The same on OpenCV": lambda blob: net.setInput(blob) or net.forward(["head0", "head1"]),
    }
    if installed("ncnn"):
        found["The same on ncnn"] = _ncnn(bundle, scratch)
    else:
        print("skipped: ncnn is not installed")
    return {name: UsualScript(bundle).around(network) for name, network in found.items()}


def asynchronous_peer(script, file, cores):
    """Return the runner of OpenVINO's queue, with threaded decoding."""
    openvino = require("openvino")
    model = core().read_model(file)
    model.reshape([1, 3, script.size, script.size])
    hints = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(core().compile_model(model, "CPU", hints))

    def run(paths, score):
        results = [None] * len(paths)

        def done(request, given):
            place, placement, _ = given
            results[place] = script.finish([output.data for output in request.output_tensors], placement, score)

        queue.set_callback(done)
        with ThreadPoolExecutor(cores) as pool:
            for place, (blob, placement) in enumerate(pool.map(script.prepare, paths)):
                # The queue does not keep a shared input alive, so it travels with the job.
                queue.start_async([blob], (place, placement, blob), share_inputs=True)
        queue.wait_all()
        return results

    return run


@contextmanager
def ultralytics_peers(python, weights, calibration, scratch):
    """Yield a runner for each of Ultralytics' formats, and its int8 file. `python` has Ultralytics installed."""
    scratch.mkdir()
    worker = Path(__file__).with_name("ultralytics_worker.py")
    command = ["unshare", "--map-root-user", "--net", python, worker, weights, scratch, *calibration]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=scratch) as child:

        def run(name, paths, score):
            print(json.dumps([name, paths, score, NMS]), file=child.stdin, flush=True)
            return [np.reshape(rows, (-1, 6)) for rows in json.loads(child.stdout.readline())]

        files = json.loads(child.stdout.readline())
        int8_file = next(Path(files["OpenVINO int8"]).glob("*.xml"))
        yield {f"Ultralytics, {name}": partial(run, name) for name in files}, int8_file
