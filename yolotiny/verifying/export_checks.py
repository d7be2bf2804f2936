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

from yolotiny.bundle.reference import seeded_case
from yolotiny.bundle.variants import NumberFormat
from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError, UnavailableError, gist
from yolotiny.exporting.targets.description import RUN_SCRIPT, input_steps
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Runtime, Target
from yolotiny.extras import require_installed
from yolotiny.images.drawn import seeded_images
from yolotiny.predicting.decoding import decode_heads, suppress_overlaps
from yolotiny.predicting.file_engine import boxes_of_rows, final_boxes
from yolotiny.runtimes.edge import RUNTIMES, Named
from yolotiny.spec.heads.cells import ScoredBoxes
from yolotiny.spec.preprocessing import Placement
from yolotiny.spec.spec import Spec
from yolotiny.verifying.candidates.comparing import Compared, compare_file, run_file
from yolotiny.verifying.candidates.conclusion import Identity
from yolotiny.verifying.candidates.side_by_side import Question
from yolotiny.verifying.checks import CheckRunner, Measurement, require_that
from yolotiny.verifying.end_to_end_checks import revealing, unmatched_boxes
from yolotiny.verifying.self_test.writing import SelfTestSource, write_self_test

T = TypeVar("T")
_SCRIPT_SECONDS = 600
# Results give a score to five decimals.
_SCORE_STEP = 1e-5


def in_runtime(runtime: Runtime, path: Path, function: Callable[..., T], *arguments: object) -> T:
    """Call `function(runtime, path, ...)` in a child process, and word whatever goes wrong as a fault of the file."""
    require_installed(RUNTIMES[runtime][0], f"Running {path.name}")
    try:
        return in_child(function, runtime, path.absolute(), *arguments)
    except ChildFailedError as error:
        raise CheckFailedError(f"{runtime} cannot run {path}: {error}.") from error
    except CheckFailedError as error:
        raise CheckFailedError(f"{path} is not this model: {error}") from error


def _final_boxes(outputs: Named, kind: Outputs, spec: Spec) -> ScoredBoxes:
    """Read the last image's boxes from outputs that go beyond the raw heads."""
    if kind is Outputs.BOXES:
        return final_boxes(outputs)
    found = boxes_of_rows(outputs["boxes"][-1], outputs["scores"][-1], spec, spec.lowest_score)
    return suppress_overlaps(found, spec, Placement(0, 0, *spec.size))


def check_decoding(
    runtime: Runtime, path: Path, target: Target, request: ExportRequest
) -> tuple[int, np.ndarray, Named]:
    """Hold a file that decodes to the reference's boxes. Returns their count, the input, and the file's outputs."""
    model = request.model
    case = seeded_case(model, model.spec.size)
    tensor = input_steps(target, request).to_input(seeded_images(1, *model.spec.size)).repeat(request.batch, 0)
    outputs = in_runtime(runtime, path, run_file, tensor)
    spec = model.spec if request.outputs is Outputs.BOXES else revealing(case, model.spec)
    expected = decode_heads([head[0] for head in case.heads], spec, case.size)
    found = _final_boxes(outputs, request.outputs, spec)
    wrong = unmatched_boxes(found, expected, [*spec.size] * 2, _SCORE_STEP)
    require_that(not wrong, f"{path}: {wrong} boxes differ from the reference's {len(expected[1])}.")
    return len(expected[1]), tensor, outputs


class ExportChecks(CheckRunner):
    """The checks of one draft."""

    def __init__(self, folder: Path, target: Target, request: ExportRequest) -> None:
        super().__init__()
        self.folder = folder
        self.target = target
        self.request = request
        # What the first runtime gave.
        self.compared: Compared | None = None

    def _twin(self, request: ExportRequest, scratch: str) -> Path:
        """Write the same export with another end, to see what the real one hides."""
        self.target.write(request, Path(scratch))
        return Path(scratch, self.target.file)

    def _heads(self, runtime: Runtime, samples: Sequence[Sample]) -> Measurement:
        request = self.request
        if runtime is Runtime.OPENCV and request.number_format is not NumberFormat.FP32:
            raise UnavailableError(f"only fp32 exports are checked in OpenCV, and this is {request.number_format}")
        images = [path.absolute() for path in (*request.calibration, *(sample.path for sample in samples))]
        with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
            has_heads = request.outputs is Outputs.HEADS
            path = (
                self.folder / self.target.file
                if has_heads
                else self._twin(replace(request, outputs=Outputs.HEADS), scratch)
            )
            compared = in_runtime(runtime, path, compare_file, Question(request.model, images, samples, request.batch))
        self.compared = self.compared or compared
        conclusion = compared.conclusion
        # With samples, the accuracy gate settles what the heads leave open.
        if conclusion.identity is not Identity.SAME and not (conclusion.identity is Identity.NEEDS_IMAGES and samples):
            return conclusion.measurement(self.folder / self.target.file)
        return Measurement(("" if has_heads else "without its decoding, ") + conclusion.detail, conclusion.values)

    def _decoding(self, runtime: Runtime) -> str:
        request = self.request
        model = request.model
        if runtime is Runtime.OPENCV and request.outputs is Outputs.BOXES:
            raise UnavailableError("OpenCV has no NMS operator; for it, export with --outputs decoded")
        count, tensor, outputs = check_decoding(runtime, self.folder / self.target.file, self.target, request)
        if runtime is self.target.runtimes[0] and self.compared:
            self.compared = replace(self.compared, sample=tensor, outputs=outputs)
        if request.outputs is Outputs.BOXES:
            # The threshold is in the graph, and lets nothing of the seeded image through.
            spec = revealing(seeded_case(model, model.spec.size), model.spec)
            lowered = replace(request, model=replace(model, spec=spec))
            with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
                count += check_decoding(runtime, self._twin(lowered, scratch), self.target, lowered)[0]
        return f"all {count} boxes on a generated test image equal the bundle's"

    def check_model(self, samples: Sequence[Sample]) -> None:
        """Run the model in each of its runtimes. The first also measures AP50 on `samples`."""
        file = [self.target.file]
        for runtime in self.target.runtimes:
            self.run(f"heads {runtime}", partial(self._heads, runtime, samples), needs=file, vouches_for=file)
            samples = ()
            if self.request.outputs is not Outputs.HEADS:
                self.run(f"boxes {runtime}", partial(self._decoding, runtime), needs=file, vouches_for=file)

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
