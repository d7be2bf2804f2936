"""OpenVINO on several threads gives what it gives on one, and always ends."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.helpers import IMAGES, int8_graph, python
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.onnx_writer import float_graph
from yolotiny.images.loading import load_image
from yolotiny.optimizing.quantization.sensitivity import in_float
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.openvino.session import OpenVinoSession
from yolotiny.runtimes.session import SessionOptions

# The bindings ask NumPy for its version while they hold their lock. A pause there is what a busy machine causes.
TWO_THREADS_READ_A_CONSTANT = """
import faulthandler, sys, threading, time
import numpy.lib
from yolotiny.runtimes.openvino.core import core

class SlowVersion(numpy.lib.NumpyVersion):
    def __init__(self, text):
        time.sleep(0.2)
        super().__init__(text)

numpy.lib.NumpyVersion = SlowVersion
constant = next(node for node in core().read_model(sys.argv[1]).get_ops() if node.get_type_name() == "Constant")
faulthandler.dump_traceback_later(20, exit=True)
threads = [threading.Thread(target=lambda: constant.data.size) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""


def test_two_threads_that_start_to_rewrite_at_once_both_end(letterboxed):
    child = python("-c", TWO_THREADS_READ_A_CONSTANT, letterboxed / "model.onnx")
    assert child.returncode == 0, child.stderr


@pytest.fixture(scope="module")
def partly_float(letterboxed, tmp_path_factory):
    """The demo in int8, but for the inputs of its 1x1 convolutions. Returns its artifact."""
    model = open_bundle(letterboxed).read_model()
    quantized = int8_graph(model, IMAGES[:4])
    pointwise = {block.name for block in model.network.live_blocks if block.conv.size == 1}
    inputs = [node.input[0] for node in quantized.graph.node if node.name in pointwise]
    path = tmp_path_factory.mktemp("partly-float") / "int8.onnx"
    onnx.save(in_float(quantized, float_graph(model), inputs), path)
    return Artifact(path, Runtime.OPENVINO, model.spec, NumberFormat.INT8, is_flexible=True)


def assert_streams_agree_with_the_plain_file(artifact):
    steps = artifact.spec.preprocessing
    canvases = np.stack([steps.fit(load_image(path))[0] for path in IMAGES[:2]])
    plain = core().compile_model(artifact.path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": 1})
    expected = plain(steps.to_input(canvases)).to_tuple()
    # Whether the streams spoil a kernel is settled anew each time that the model is compiled.
    for _ in range(5):
        heads = OpenVinoSession(artifact, SessionOptions(2)).run(steps.to_input(canvases), streaming=True)
        for found, wanted in zip(heads.values(), expected, strict=True):
            assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def test_a_stream_is_right_when_some_tensors_are_left_in_float(partly_float):
    assert_streams_agree_with_the_plain_file(partly_float)


def test_so_is_a_stream_through_a_file_that_runs_as_it_is(partly_float):
    assert_streams_agree_with_the_plain_file(replace(partly_float, is_flexible=False, batch=2))


def test_and_it_still_runs_side_by_side(partly_float, monkeypatch):
    compile_model = core().compile_model
    streams = []

    def noting(model, device, config):
        streams.append(config["NUM_STREAMS"])
        return compile_model(model, device, config)

    monkeypatch.setattr(core(), "compile_model", noting)
    OpenVinoSession(partly_float, SessionOptions(2)).likely(
        np.zeros((1, 64, 64, 3), np.uint8), partly_float.spec, 0.5, streaming=True
    )
    assert streams == [2]


def test_a_kernel_that_the_rewrite_misses_costs_speed_and_not_accuracy(partly_float, monkeypatch):
    monkeypatch.setattr("yolotiny.runtimes.openvino.float_kernels.rewrite", lambda _: None)
    assert_streams_agree_with_the_plain_file(partly_float)
