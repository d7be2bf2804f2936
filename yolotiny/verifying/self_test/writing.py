"""Write `check/` for a model file that has passed its checks. This runs in a child process, with the file's runtime."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yolotiny.bundle.reference import case_of
from yolotiny.exporting.targets.description import CHECK_FOLDER, file_spec
from yolotiny.exporting.targets.target import ExportRequest, Target
from yolotiny.images.loading import LoadedImage, load_image
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.pipeline import RawResult
from yolotiny.runtimes.artifact import Artifact, Axes
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.table import open_session
from yolotiny.spec.agreement import BoxTolerance, difference
from yolotiny.spec.layout import Named
from yolotiny.spec.tables import TableLayout
from yolotiny.verifying.self_test.expectations import Expectations, ExpectedBox, ImageCase, SampledArray
from yolotiny.verifying.self_test.images import write_images
from yolotiny.verifying.self_test.made_up_outputs import postprocessing_case

# In pixel levels, as a root mean square. Arm's resize differs from x86's by about 0.5.
_PIXEL_TOLERANCE = 1.5
_BOXES_IN_FLOAT = BoxTolerance(pixels=1.5, share_of_size=0.05, share_of_score=0.2)
_BOXES_IN_INT8 = BoxTolerance(pixels=3, share_of_size=0.2, share_of_score=0.5)
_SHARE_MISSING = 0.1
# Two devices round independently, so in a lower precision they differ by about root 2 times the error of each.
_OWN_ERROR_MARGIN = 1.5
_FEWEST_BOXES = 5
_MOST_BOXES = 20
# NMS leaves enough boxes of this many candidates.
_CANDIDATES = 200
_TRIALS = 4
_TEXT_SUFFIXES = (".param", ".xml")


@dataclass(frozen=True)
class SelfTestSource:
    """What a self-test is made from."""

    target: Target
    request: ExportRequest
    # The contents of `sample.npy` and `expected.npz`.
    sample: np.ndarray
    outputs: Named


class _Writer:
    def __init__(self, runtime: Runtime, path: Path, source: SelfTestSource) -> None:
        self.source = source
        self.request = request = source.request
        self.spec = request.model.spec
        self.file_spec = file_spec(source.target, request)
        self.fed = self.file_spec.preprocessing
        number_format = source.target.computes_in(request.number_format)
        self.session = open_session(Artifact(path, runtime, self.file_spec, number_format, batch=request.batch))
        is_coarse = request.number_format in (NumberFormat.INT8, NumberFormat.BF16)
        self.tolerance = _BOXES_IN_INT8 if is_coarse else _BOXES_IN_FLOAT

    def run_reference(self, image: np.ndarray) -> Named:
        return case_of(self.request.model, image).named(self.spec)

    def _best_boxes(self, reference: RawResult) -> Detections:
        """Return the reference's best detections, from below the stored thresholds if too few pass those."""
        usual = reference.detections(self.spec)
        # A graph that ends in NMS has its threshold built in.
        if len(usual) >= _FEWEST_BOXES or self.file_spec.built_in_score:
            return usual[:_MOST_BOXES]
        scores = np.sort(self.spec.layout.read(reference.outputs, -math.inf, multilabel=self.spec.multilabel)[1])
        lowered = self.spec.with_thresholds(max(float(scores[-_CANDIDATES:].min(initial=1)), 0), None, None)
        return reference.detections(lowered)[:_FEWEST_BOXES]

    def _as_on_other_devices(self, pixels: np.ndarray) -> Iterator[LoadedImage]:
        """Yield an image as it is, and then resized with half of its values one level off."""
        yield LoadedImage.of(pixels)
        canvas, at = self.fed.fit(pixels)
        resized = canvas[at.top : at.top + at.height, at.left : at.left + at.width]
        random = np.random.RandomState(0)
        for trial in range(_TRIALS):
            shifted = resized + (-1) ** trial * random.randint(0, 2, resized.shape)
            yield LoadedImage(shifted.clip(0, 255).astype(np.uint8), pixels.shape[1], pixels.shape[0])

    def _steady(self, boxes: Detections, pixels: np.ndarray, score: float) -> Detections:
        """Keep the boxes that the file finds, with room to spare, however a device rounds while it resizes."""
        spec = self.file_spec.with_thresholds(score, None, None)
        engine = Engine([self.session], spec)
        for image in self._as_on_other_devices(pixels):
            wanted, found = ((one.boxes, one.scores, one.class_ids) for one in (boxes, engine.detect(image, spec)))
            boxes = boxes[self.tolerance.halved().alike(wanted, found).any(1)]
        return boxes

    def _input_level(self) -> float:
        """Return what one pixel level amounts to in the file's input."""
        level = float(1 / self.fed.mean_and_divisor[1].min())
        quantization_step = self.session.input.scale
        return max(level / quantization_step, 1) if quantization_step else level

    def image_case(self, path: Path, reference: RawResult) -> ImageCase:
        pixels = load_image(path)
        best = self._best_boxes(reference)
        score = float(f"{best.scores.min() / 2:.2g}") if len(best) else self.spec.lowest_score
        tensor = self.session.tensor(self.fed.to_input(self.fed.fit(pixels)[0][None]))
        return ImageCase(
            file=f"{CHECK_FOLDER}/{path.name}",
            score=score,
            detections=ExpectedBox.each_of(self._steady(best, pixels, score)),
            pixels=SampledArray.of(pixels[..., ::-1], _PIXEL_TOLERANCE),
            input=SampledArray.of(tensor, _PIXEL_TOLERANCE * self._input_level()),
        )

    def _own_errors(self) -> dict[str, float]:
        """Return how far each output of a file in a lower precision is from the reference's, on the sample."""
        port = self.session.input
        axes = (0, 3, 1, 2) if port.axes is Axes.NHWC else (0, 1, 2, 3)
        image = (self.source.sample[:1].astype(np.float32) - port.zero_point) * (port.scale or 1)
        image = image.transpose(axes)
        if self.request.takes_pixels:
            image = self.spec.preprocessing.to_input(self.fed.to_pixels(image[0])[None])
        exact = self.run_reference(image)
        own = self.session.run(self.source.sample)
        outputs = {name: one.transpose(axes) if one.ndim == len(axes) else one for name, one in own.items()}
        errors = {name: outputs[name] - output for name, output in exact.items()}
        return {name: math.sqrt(np.square(error).mean()) for name, error in errors.items()}

    def network_outputs(self) -> dict[str, SampledArray]:
        """Final boxes are left out: one that crosses the threshold would shift all the others."""
        if isinstance(self.file_spec.layout, TableLayout) and self.file_spec.layout.selected:
            return {}
        is_exact = self.request.number_format is NumberFormat.FP32
        if not is_exact and self.request.outputs is not self.request.own_outputs:
            # Decoding magnifies the rounding in rows that hold nothing, so only the boxes and the checksum can tell.
            return {}
        errors = {} if is_exact else self._own_errors()
        return {
            name: SampledArray.of(output, max(difference(output, output)[1], _OWN_ERROR_MARGIN * errors.get(name, 0)))
            for name, output in self.source.outputs.items()
        }


def write_self_test(runtime: Runtime, path: Path, source: SelfTestSource) -> None:
    """Write `check/` beside the model file at `path`."""
    folder = path.parent / CHECK_FOLDER
    folder.mkdir()
    writer = _Writer(runtime, path, source)
    images = write_images(folder, source.request.included_images)
    references = [RawResult.of(image, writer.spec.preprocessing, writer.run_reference) for image in images]
    weights = (file for file in sorted(path.parent.glob("model.*")) if file.suffix not in _TEXT_SUFFIXES)
    Expectations(
        labels=writer.spec.labels,
        tolerance=writer.tolerance,
        share_missing=_SHARE_MISSING,
        images=list(map(writer.image_case, images, references)),
        postprocessing=postprocessing_case(writer.spec, writer.file_spec.layout, references[0].outputs),
        outputs=writer.network_outputs(),
        crc32={file.name: zlib.crc32(file.read_bytes()) for file in weights},
    ).write(folder / "expected.json")
