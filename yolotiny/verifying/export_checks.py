"""Prove an export before it is put in place: its heads, its own outputs, and the boxes that its script prints."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from yolotiny.backends.model_files import RUNTIMES, Named
from yolotiny.boxes import iou
from yolotiny.bundle.reference import Case, seeded_case, seeded_images
from yolotiny.bundle.variants import NumberFormat
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError, UnavailableError, gist
from yolotiny.exporting.targets.description import RUN_SCRIPT, input_steps
from yolotiny.exporting.targets.target import ExportRequest, Layout, Outputs, Runtime, Target
from yolotiny.model.heads.cells import ScoredBoxes
from yolotiny.model.preprocessing import Placement
from yolotiny.model.settings import Settings
from yolotiny.predicting.decoding import decode_heads, suppress_overlaps
from yolotiny.predicting.file_engine import boxes_of_rows, final_boxes
from yolotiny.predicting.pipeline import detect_with
from yolotiny.support.children import ChildFailedError, in_child
from yolotiny.support.extras import require_installed
from yolotiny.support.images import save_image
from yolotiny.verifying.candidates.comparing import Compared, compare_file, run_file
from yolotiny.verifying.candidates.judgement import Ruling
from yolotiny.verifying.candidates.side_by_side import Question
from yolotiny.verifying.checks import CheckRunner, Measurement, require_that
from yolotiny.verifying.end_to_end_checks import revealing, unmatched_boxes

T = TypeVar("T")
_SCRIPT_SECONDS = 600
# Results give a score to five decimals.
_PRINTED_SCORE_STEP = 1e-5


def in_runtime(runtime: Runtime, path: Path, function: Callable[..., T], *arguments: object) -> T:
    """Call `function(runtime, path, ...)` in a child process, and word whatever goes wrong as a fault of the file."""
    require_installed(RUNTIMES[runtime][0], f"Running {path.name}")
    try:
        return in_child(function, runtime, path.absolute(), *arguments)
    except ChildFailedError as error:
        raise CheckFailedError(f"{runtime} cannot run {path}: {error}.") from error
    except CheckFailedError as error:
        raise CheckFailedError(f"{path} is not this model: {error}") from error


def _final_boxes(outputs: Named, kind: Outputs, settings: Settings) -> ScoredBoxes:
    """Read the last image's boxes from outputs that go beyond the raw heads."""
    if kind is Outputs.BOXES:
        return final_boxes(outputs)
    found = boxes_of_rows(outputs["boxes"][-1], outputs["scores"][-1], settings, settings.lowest_score)
    return suppress_overlaps(found, settings, Placement(0, 0, *settings.size))


def _require_same_boxes(found: ScoredBoxes, expected: ScoredBoxes, settings: Settings, subject: object) -> int:
    wrong = unmatched_boxes(found, expected, [*settings.size] * 2, _PRINTED_SCORE_STEP)
    require_that(not wrong, f"{subject}: {wrong} boxes differ from the reference's {len(expected[1])}.")
    return len(expected[1])


def check_decoding(
    runtime: Runtime, path: Path, target: Target, request: ExportRequest
) -> tuple[int, np.ndarray, Named]:
    """Hold a file that decodes to the reference's boxes. Returns their count, the input, and the file's outputs."""
    model = request.model
    case = seeded_case(model, model.settings.size)
    tensor = input_steps(target, request).to_input(seeded_images(1, *model.settings.size)).repeat(request.batch, 0)
    outputs = in_runtime(runtime, path, run_file, tensor)
    settings = model.settings if request.outputs is Outputs.BOXES else revealing(case, model.settings)
    expected = decode_heads([head[0] for head in case.heads], settings, case.size)
    return (
        _require_same_boxes(_final_boxes(outputs, request.outputs, settings), expected, settings, path),
        tensor,
        outputs,
    )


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
            raise UnavailableError(f"OpenCV is not held to a model in {request.number_format}")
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
        judgement = compared.judgement
        # With samples, the accuracy gate settles what the heads leave open.
        if judgement.ruling is not Ruling.SAME and not (judgement.ruling is Ruling.NEEDS_IMAGES and samples):
            return judgement.measurement(self.folder / self.target.file)
        return Measurement(("" if has_heads else "cut before the decoding, ") + judgement.detail, judgement.values)

    def _decoding(self, runtime: Runtime) -> str:
        request = self.request
        model = request.model
        if runtime is Runtime.OPENCV and request.outputs is Outputs.BOXES:
            raise UnavailableError("OpenCV has no NMS operator; for it, export with --outputs decoded")
        count, tensor, outputs = check_decoding(runtime, self.folder / self.target.file, self.target, request)
        if runtime is self.target.runtimes[0] and self.compared:
            self.compared = replace(self.compared, sample=tensor, outputs=outputs)
        if request.outputs is Outputs.BOXES:
            # The threshold is in the graph, and lets nothing of the seeded picture through.
            settings = revealing(seeded_case(model, model.settings.size), model.settings)
            lowered = replace(request, model=replace(model, settings=settings))
            with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
                count += check_decoding(runtime, self._twin(lowered, scratch), self.target, lowered)[0]
        return f"{count} boxes equal the reference's"

    def check_model(self, samples: Sequence[Sample]) -> None:
        """Run the model in each of its runtimes. The first also measures AP50 on `samples`."""
        file = [self.target.file]
        for runtime in self.target.runtimes:
            self.run(f"heads {runtime}", partial(self._heads, runtime, samples), needs=file, vouches_for=file)
            samples = ()
            if self.request.outputs is not Outputs.HEADS:
                self.run(f"boxes {runtime}", partial(self._decoding, runtime), needs=file, vouches_for=file)

    def _printed(self, pixels: np.ndarray, score: float) -> ScoredBoxes:
        with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
            save_image(picture := Path(scratch, "picture.png"), pixels)
            command = [sys.executable, "-B", str(self.folder / RUN_SCRIPT), "--score", repr(score), str(picture)]
            child = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_SCRIPT_SECONDS, check=False
            )
        require_that(not child.returncode, f"{RUN_SCRIPT} failed: {gist(child.stderr)}")
        found = json.loads(child.stdout.splitlines()[-1])["detections"]
        boxes, scores, class_ids = (np.array([one[key] for one in found]) for key in ("box", "score", "class_id"))
        return boxes.reshape(-1, 4), scores, class_ids

    def _script(self) -> str:
        """A lower precision moves the boxes, so there the script is held to our own decoding of the file's heads."""
        request = self.request
        model = request.model
        assert self.compared is not None
        case = seeded_case(model, model.settings.size)
        pixels = seeded_images(1, *model.settings.size)[0]
        if request.number_format is not NumberFormat.FP32:
            image = case.image.repeat(request.batch, 0)
            is_nhwc = self.target.layout is Layout.NHWC
            tensor = self.compared.port.encoded(image.transpose(0, 2, 3, 1) if is_nhwc else image)
            outputs = in_runtime(self.target.runtimes[0], self.folder / self.target.file, run_file, tensor)
            heads = [outputs[name][:1] for name in model.network.head_names]
            case = Case(case.image, [head.transpose(0, 3, 1, 2) if is_nhwc else head for head in heads])
        settings = model.settings if request.outputs is Outputs.BOXES else revealing(case, model.settings)
        expected = detect_with(lambda _: case.heads, pixels, settings)
        found = self._printed(pixels, settings.lowest_score)
        if request.number_format is NumberFormat.FP32:
            count = _require_same_boxes(
                found, (expected.boxes, expected.scores, expected.class_ids), settings, RUN_SCRIPT
            )
            return f"it prints the reference's {count} boxes for the seeded picture"
        # Quantised scores tie, and then NMS may keep either of two boxes.
        best = iou(expected.boxes[:, None], found[0]).max(1, initial=0)
        require_that(
            not len(best) or np.median(best) > settings.same_object_iou,
            f"{RUN_SCRIPT} prints other boxes than its heads hold.",
        )
        return f"it prints the {len(best)} boxes that the file's own heads hold"

    def check_script(self) -> None:
        """Run `run.py` as a user would."""
        self.run(RUN_SCRIPT, self._script, needs=[self.target.file])
