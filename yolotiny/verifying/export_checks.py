"""Check an export before it is put in place: its heads, its own outputs, and its script's self-test."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from yolotiny.bundle.names import RUN_SCRIPT
from yolotiny.bundle.reference import case_of, seeded_case, with_lowered_threshold
from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import CheckFailedError, UnavailableError, gist
from yolotiny.exporting.targets.description import file_spec, input_steps
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Target
from yolotiny.extras import require_installed
from yolotiny.images.drawn import seeded_images
from yolotiny.network.model import GraphModel
from yolotiny.predicting.decoding import final_boxes
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.onnxruntime_session import operators_as_run
from yolotiny.runtimes.session import split_batch
from yolotiny.runtimes.table import PACKAGES, open_session
from yolotiny.spec.agreement import ROUNDING
from yolotiny.spec.layout import Named
from yolotiny.spec.spec import Spec
from yolotiny.verifying.candidates.comparing import Compared, compare_file
from yolotiny.verifying.candidates.conclusion import Identity
from yolotiny.verifying.candidates.side_by_side import Question
from yolotiny.verifying.checks import CheckRunner, Measurement, require_that
from yolotiny.verifying.end_to_end_checks import revealing
from yolotiny.verifying.self_test.writing import SelfTestSource, write_self_test

T = TypeVar("T")
_SCRIPT_SECONDS = 600
# ONNX Runtime has no integer kernel for a few odd convolutions.
_SHARE_IN_INTEGERS = 0.8
# Results give a score to five decimals.
_AS_PRINTED = replace(ROUNDING, score_step=1e-5)


def in_runtime(runtime: Runtime, path: Path, function: Callable[..., T], *arguments: object) -> T:
    """Call `function(runtime, path, ...)` in a child process, and word whatever goes wrong as a fault of the file."""
    require_installed(PACKAGES[runtime], f"Running {path.name}")
    try:
        return in_child(function, runtime, path.absolute(), *arguments)
    except ChildFailedError as error:
        raise CheckFailedError(f"{runtime} cannot run {path}: {error}.") from error
    except CheckFailedError as error:
        raise CheckFailedError(f"{path} is not this model: {error}") from error


def _run_file(runtime: Runtime, path: Path, spec: Spec, batch: int, image: np.ndarray) -> tuple[np.ndarray, Named]:
    """Return a file's input for one normalised image, and its outputs."""
    session = open_session(Artifact(path, runtime, spec, batch=batch))
    tensor = session.tensor(image)
    return tensor, session.run(tensor)


def _count_convolutions(_: Runtime, path: Path) -> tuple[int, int, int]:
    """Count those that ONNX Runtime runs in integers, those that lie between quantizers, and all."""
    import onnx

    from yolotiny.formats.onnx.levels import convolutions_between_quantizers

    graph = onnx.load(path).graph
    count = sum(node.op_type == "Conv" for node in graph.node)
    return operators_as_run(path)["QLinearConv"], len(convolutions_between_quantizers(graph)), count


def check_decoding(
    runtime: Runtime, path: Path, target: Target, request: ExportRequest
) -> tuple[int, np.ndarray, Named]:
    """Hold a file that decodes to the reference's boxes. Returns their count, the input, and the file's outputs."""
    model = request.model
    steps = input_steps(target, request)
    canvas = seeded_images(1, *model.spec.size)
    if steps.planes > model.spec.preprocessing.planes:
        # The graph mixes colours to a grey without rounding it, as the reference does.
        canvas = canvas[..., :1].repeat(3, -1)
    case = case_of(model, model.spec.preprocessing.to_input(canvas))
    tensor, outputs = in_runtime(runtime, path, _run_file, model.spec, request.batch, steps.to_input(canvas))
    spec = model.spec if request.outputs is Outputs.BOXES else revealing(case, model.spec)
    expected = final_boxes(case.named(spec), spec)
    last = split_batch(outputs)[-1] if request.batch > 1 else outputs
    layout = target.layout_of(spec, request.outputs)
    # Another NMS after the graph's own would hide a wrong one.
    found = (
        layout.read(last, 0) if request.outputs is Outputs.BOXES else final_boxes(last, replace(spec, layout=layout))
    )
    wrong = _AS_PRINTED.unmatched(expected, found, spec.size)
    require_that(not wrong, f"{path}: {wrong} boxes differ from the reference's {len(expected[1])}.")
    return len(expected[1]), tensor, outputs


class ExportChecks(CheckRunner):
    """The checks of one draft."""

    def __init__(
        self, folder: Path, target: Target, request: ExportRequest, images: Sequence[Path], *, is_gated: bool
    ) -> None:
        """The file is compared with the model on the `images`, if there are any."""
        super().__init__()
        self.images = [path.absolute() for path in images]
        self.is_gated = is_gated
        self.folder = folder
        self.target = target
        self.request = request
        # What the first runtime gave.
        self.compared: Compared | None = None

    def _twin(self, request: ExportRequest, scratch: str) -> Path:
        """Write the same export with another end, to see what the real one hides."""
        self.target.write(request, Path(scratch))
        return Path(scratch, self.target.file)

    def _identity(self, runtime: Runtime) -> Measurement:
        """Compare the model's own outputs: its raw heads, or the rows of one without a network."""
        request = self.request
        model = request.model
        is_plain = request.number_format is NumberFormat.FP32 and not request.takes_pixels
        if runtime is Runtime.OPENCV and (not is_plain or isinstance(model, GraphModel)):
            raise UnavailableError("only plain fp32 exports of a model with a network are checked in OpenCV")
        # In fp32, raw heads can be held to the closest tolerance, and the decoding has a check of its own.
        own = replace(request, outputs=request.own_outputs) if request.number_format is NumberFormat.FP32 else request
        with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
            path = self.folder / self.target.file if own.outputs is request.outputs else self._twin(own, scratch)
            question = Question(model, self.images, batch=request.batch, described=file_spec(self.target, own))
            compared = in_runtime(runtime, path, compare_file, question)
        self.compared = self.compared or compared
        conclusion = compared.conclusion
        # What this leaves open is settled by the accuracy gate, or in fp32 by the check of the boxes.
        is_settled = self.is_gated or (request.number_format is NumberFormat.FP32 and isinstance(model, GraphModel))
        if conclusion.identity is not Identity.SAME and not (
            conclusion.identity is Identity.NEEDS_IMAGES and is_settled
        ):
            return conclusion.measurement(self.folder / self.target.file)
        return Measurement(
            ("" if own.outputs is request.outputs else "without its decoding, ") + conclusion.detail, conclusion.values
        )

    def _decoding(self, runtime: Runtime) -> str:
        request = self.request
        model = request.model
        if runtime is Runtime.OPENCV and (request.outputs is Outputs.BOXES or isinstance(model, GraphModel)):
            raise UnavailableError("OpenCV has no NMS operator; for it, export a network with --outputs decoded")
        count, tensor, outputs = check_decoding(runtime, self.folder / self.target.file, self.target, request)
        if runtime is self.target.runtimes[0] and self.compared:
            self.compared = replace(self.compared, sample=tensor, outputs=outputs)
        if request.outputs is Outputs.BOXES or model.spec.built_in_score:
            # The threshold is in the graph, and lets nothing of the seeded image through.
            model = with_lowered_threshold(model) if isinstance(model, GraphModel) else model
            lowered = replace(request, model=replace(model, spec=revealing(seeded_case(model), model.spec)))
            with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
                count += check_decoding(runtime, self._twin(lowered, scratch), self.target, lowered)[0]
        return f"all {count} boxes on a generated test image equal the bundle's"

    def _integers(self) -> str:
        """The heads' own convolutions and the sensitive ones stay in float, but the others must not."""
        path = self.folder / self.target.file
        ran, meant, count = in_runtime(Runtime.ONNXRUNTIME, path, _count_convolutions)
        require_that(
            ran >= _SHARE_IN_INTEGERS * meant,
            f"ONNX Runtime runs only {ran} of {meant} quantized convolutions in integers, so it would be slow. "
            "Upgrade ONNX Runtime, or export --to openvino.",
        )
        return f"ONNX Runtime runs {ran} of its {count} convolutions in integers"

    def check_model(self) -> None:
        """Run the model in each of its runtimes."""
        file = [self.target.file]
        is_raw = self.request.outputs is Outputs.HEADS or self.request.number_format is NumberFormat.FP32
        subject = "heads" if self.request.model.spec.heads and is_raw else "rows"
        for runtime in self.target.runtimes:
            self.run(f"{subject} {runtime}", partial(self._identity, runtime), needs=file, vouches_for=file)
            if self.request.outputs is not Outputs.HEADS and self.request.number_format is NumberFormat.FP32:
                self.run(f"boxes {runtime}", partial(self._decoding, runtime), needs=file, vouches_for=file)
        if (
            self.request.quantized
            and self.request.quantized.rules.results
            and Runtime.ONNXRUNTIME in self.target.runtimes
        ):
            self.run("integers", self._integers, needs=file)

    def write_self_test(self) -> None:
        """Write `check/`."""
        assert self.compared is not None
        source = SelfTestSource(self.target, self.request, self.compared.sample, self.compared.outputs)
        in_runtime(self.target.runtimes[0], self.folder / self.target.file, write_self_test, source)

    def _script(self) -> str:
        command = [sys.executable, "-B", str(self.folder / RUN_SCRIPT), "--check"]
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SCRIPT_SECONDS, check=False
        )
        # Some runtimes print lines of their own.
        verdict = re.search(r"^(?:pass: |(?=fail in ))(.*)", child.stdout, re.MULTILINE)
        if verdict is None:
            raise CheckFailedError(f"{RUN_SCRIPT} failed: {gist(child.stderr)}")
        return require_that(not child.returncode, f"--check: {verdict[1]}")

    def check_script(self) -> None:
        """Run the self-test as a user would."""
        self.run(RUN_SCRIPT, self._script, needs=[self.target.file])
