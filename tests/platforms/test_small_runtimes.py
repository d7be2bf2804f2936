"""tflite-micro on the host, and the oldest Python, OpenCV and runtimes that the manual names."""

import os
import shutil
import sys

import pytest

import yolotiny
from tests.exporting import sources
from tests.exporting.faults import assert_passes
from tests.helpers import IMAGES, INT8, TOOLS
from tests.platforms.models import lines_of, run, succeeded

# `run.py` as it is, but for the interpreter.
WITH_TFLITE_MICRO = """
import sys, threading
sys.path.insert(0, sys.argv.pop(1))
import run
from tflite_micro import runtime

def load_model(folder, export, threads, streams, device):
    micro = runtime.Interpreter.from_file(str(folder / "model.tflite"), arena_size=16 << 20)
    one_at_a_time = threading.Lock()

    def real_values(place):
        numbers = micro.get_output_details(place)["quantization_parameters"]
        return (micro.get_output(place).astype("float32") - numbers["zero_points"][0]) * numbers["scales"][0]

    def call(tensor):
        with one_at_a_time:
            micro.set_input(tensor, 0)
            micro.invoke()
            return {head["name"]: real_values(place) for place, head in enumerate(export["outputs"])}

    return call

run.load_model = load_model
sys.exit(run.main())
"""
# tflite-micro has LiteRT's reference kernels. The fast ones round otherwise, which moves a weak model's AP50 by 0.03.
WITH_REFERENCE_KERNELS = """
import functools, sys
sys.path.insert(0, sys.argv.pop(1))
import run
from ai_edge_litert import interpreter as litert

resolver = litert.OpResolverType.BUILTIN_REF
litert.Interpreter = functools.partial(litert.Interpreter, experimental_op_resolver_type=resolver)
sys.exit(run.main())
"""


def micro(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(TOOLS / "micro")}
    return run(sys.executable, "-B", "-c", WITH_TFLITE_MICRO, folder, *arguments, env=environment)


@pytest.mark.parametrize("model", ["mobilenet", "shapes", "picodet"])
def test_int8_gives_right_boxes_in_tflite_micro(export_of, bundle_of, tmp_path, model):
    folder = export_of(model, "litert", **INT8)
    assert_passes(micro(folder, "--check"))
    (tmp_path / "lines.jsonl").write_text(succeeded(micro(folder, "--score", 0.005, *IMAGES)).stdout)
    reference = run(sys.executable, "-B", "-c", WITH_REFERENCE_KERNELS, folder, "--score", 0.005, *IMAGES)
    (tmp_path / "reference.jsonl").write_text(succeeded(reference).stdout)
    detectors = (tmp_path / "lines.jsonl", tmp_path / "reference.jsonl", bundle_of(model))
    found, in_litert, in_fp32 = (yolotiny.evaluate(one, INT8["data"]).ap50 for one in detectors)
    print(f"AP50 {found:.4f}, LiteRT's {in_litert:.4f}, and the bundle's {in_fp32:.4f}")
    assert found == pytest.approx(in_litert, abs=0.02)
    assert found > in_fp32 - 0.05


@pytest.mark.parametrize("model", ["shapes", "picodet", "class-scores"])
def test_python_3_6_with_opencv_4_1_and_onnx_runtime_1_10(export_of, model):
    assert_passes(run(TOOLS / "nano/bin/python", export_of(model) / "run.py", "--check"))


@pytest.mark.parametrize("options", [{}, INT8], ids=["fp32", "int8"])
def test_tflite_runtime_2_7(export_of, options):
    assert_passes(run(TOOLS / "coral/bin/python", export_of("mobilenet", "litert", **options) / "run.py", "--check"))


def test_python_3_6_reads_labels_and_paths_in_any_locale(export_of, tmp_path):
    folder = shutil.copytree(export_of("odd-labels"), tmp_path / "模型", symlinks=True)
    images = [shutil.copy(image, folder) for image in IMAGES[:4]]
    child = succeeded(run(TOOLS / "nano/bin/python", folder / "run.py", *images, env={"LC_ALL": "C"}))
    assert any("猫" in one["label"] for line in lines_of(child) for one in line["detections"])


def test_python_3_6_reads_videos_and_streams_and_draws(export_of, tmp_path):
    export = export_of("shapes")

    def detect(*arguments):
        return run(TOOLS / "nano/bin/python", export / "run.py", *arguments)

    sources.names_a_cut_video_after_its_frames(detect, export, tmp_path)
    sources.follows_a_stream_through_a_break_and_hides_its_password(detect, export, tmp_path)
    succeeded(detect(IMAGES[0].parent, sources.VIDEO, "--draw", tmp_path / "drawn"))
    assert len(list((tmp_path / "drawn").iterdir())) == len(IMAGES) + 1
