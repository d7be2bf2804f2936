"""Detect with one model file in its own runtime: an export folder's, or one that another converter made."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from yolotiny.bundle.variants import Precision, parse_precision
from yolotiny.concurrency.overlap import ordered_map
from yolotiny.errors import YolotinyError, gist
from yolotiny.exporting.targets.export_folder import ExportFolder
from yolotiny.exporting.targets.target import Layout, Outputs, Runtime
from yolotiny.extras import require_installed
from yolotiny.images.loading import ImageLike, LoadedImage, load_with_size
from yolotiny.predicting.box_engine import BoxEngine, RunsOn, T, Task
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.decoding import suppress_overlaps
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.engine import EngineChoices
from yolotiny.predicting.pipeline import fit_image
from yolotiny.runtimes.choices import CPU, parse_device
from yolotiny.runtimes.edge import RUNTIMES, ModelFile, Named, open_model_file
from yolotiny.spec.heads.cells import ScoredBoxes, passing_classes
from yolotiny.spec.spec import Spec

# From a file's outputs, the settings and a lowest score, to the last image's boxes before suppression.
ReadBoxes = Callable[[Named, Spec, float], ScoredBoxes]


def boxes_of_heads(heads: Sequence[np.ndarray], spec: Spec, score: float) -> ScoredBoxes:
    """Decode one image's raw heads, each [C, H, W]."""
    decoder = spec.network.decoder
    return decoder.boxes(decoder.cells(heads, score), score, multilabel=spec.multilabel)


def boxes_of_rows(boxes: np.ndarray, scores: np.ndarray, spec: Spec, score: float) -> ScoredBoxes:
    """Pick from every row's box, [rows, 4], and scores, [rows, classes]."""
    rows, class_ids = passing_classes(scores, score, spec.multilabel)
    return boxes[rows], scores[rows, class_ids], class_ids


def final_boxes(outputs: Named) -> ScoredBoxes:
    """Read the outputs of a graph that ends in NMS, as we write it for ONNX or for PaddleDetection."""
    if "bbox" in outputs:
        rows = outputs["bbox"].reshape(-1)[: 6 * int(outputs["bbox_num"][0])].reshape(-1, 6)
        return rows[:, 2:], rows[:, 1], rows[:, 0].astype(np.intp)
    count = int(outputs["counts"][-1])
    return outputs["boxes"][-1, :count], outputs["scores"][-1, :count], outputs["class_ids"][-1, :count].astype(np.intp)


@dataclass(frozen=True)
class ExportReader:
    """Reads the outputs of a file that `export` wrote. It is a ReadBoxes."""

    kind: Outputs
    layout: Layout

    def __call__(self, outputs: Named, spec: Spec, score: float) -> ScoredBoxes:
        if self.kind is Outputs.BOXES:
            boxes, scores, class_ids = final_boxes(outputs)
            return boxes[scores > score], scores[scores > score], class_ids[scores > score]
        if self.kind is Outputs.DECODED:
            return boxes_of_rows(outputs["boxes"][-1], outputs["scores"][-1], spec, score)
        axes = (2, 0, 1) if self.layout is Layout.NHWC else (0, 1, 2)
        heads = [outputs[name][-1].transpose(axes).astype(np.float32) for name in spec.network.head_names]
        return boxes_of_heads(heads, spec, score)


@dataclass(frozen=True)
class Feed:
    """A model file, and how a batch of images is laid out for it."""

    runtime: Runtime
    file: ModelFile
    layout: Layout
    batch: int

    def tensor(self, image: np.ndarray) -> np.ndarray:
        """Turn one normalised image, [1, C, H, W], into the file's input."""
        values = image.repeat(self.batch, 0)
        return self.file.input.encoded(values.transpose(0, 2, 3, 1) if self.layout is Layout.NHWC else values)

    def run(self, image: np.ndarray) -> Named:
        return self.file.run(self.tensor(image))


class FileEngine(BoxEngine):
    """A model file, with the settings that say how to prepare its input and decode its outputs."""

    def __init__(self, feed: Feed, spec: Spec, read: ReadBoxes) -> None:
        self.spec = spec
        self._feed = feed
        self._read = read
        self._lock = threading.Lock()

    @property
    def runs_on(self) -> RunsOn:
        return RunsOn(self._feed.runtime.value, "cpu", Precision(self._feed.file.number_format))

    @property
    def workers(self) -> int:
        """The runtime takes one image at a time, on every core. A second thread reads the next meanwhile."""
        return 2

    def load(self, image: ImageLike) -> LoadedImage:
        return load_with_size(image)

    def _detect_under(self, image: LoadedImage, choices: Sequence[Spec], rules: ClassRules) -> list[Detections]:
        steps = self.spec.preprocessing
        canvas, framing = fit_image(image, steps)
        with self._lock:
            outputs = self._feed.run(steps.to_input(canvas[None]))
            boxes = [self._read(outputs, spec, rules.lowest_score(spec)) for spec in choices]
        return [
            framing.on_image(suppress_overlaps(found, spec, framing.placement, rules), spec)
            for found, spec in zip(boxes, choices, strict=True)
        ]

    def detect(
        self, image: LoadedImage, spec: Spec, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> Detections:
        return self._detect_under(image, [spec], rules)[0]

    def work_through(
        self, tasks: Iterable[Task[Detections, T]], spec: Spec, rules: ClassRules = ANY_CLASS
    ) -> Generator[T, None, None]:
        detect = partial(self.detect, spec=spec, rules=rules)
        return ordered_map(lambda task: task.run(self.load, detect), tasks, self.workers)

    def stream_under(
        self, images: Iterable[ImageLike], choices: Sequence[Spec]
    ) -> Generator[list[Detections], None, None]:
        return ordered_map(lambda image: self._detect_under(self.load(image), choices, ANY_CLASS), images, self.workers)


def _require_no_other_choice(export: ExportFolder, choices: EngineChoices) -> None:
    runtime = export.target.runtimes[0]
    asked = {
        "--backend": choices.backend.strip().lower() not in ("auto", runtime),
        "--device": parse_device(choices.device) not in (None, CPU),
        "--precision": parse_precision(choices.precision) not in (None, Precision(export.number_format)),
        "--threads": choices.threads is not None,
        "--reduced-decode": choices.reduced_decode,
    }
    if flags := [flag for flag, is_other in asked.items() if is_other]:
        raise YolotinyError(
            f"{export.path} is an export, which runs as it is: in {runtime}, on the CPU, in {export.number_format}. "
            f"Leave out {' and '.join(flags)}, or give the bundle."
        )


def export_engine(export: ExportFolder, choices: EngineChoices) -> FileEngine:
    """Load an export's model in the runtime that its `run.py` uses. That script is not run."""
    _require_no_other_choice(export, choices)
    target = export.target
    runtime = target.runtimes[0]
    require_installed(RUNTIMES[runtime][0], f"Running {export.path}")
    # A runtime may abort on a damaged file.
    export.require_unchanged(export.model_files)
    spec = export.spec
    try:
        feed = Feed(runtime, open_model_file(runtime, export.path / target.file), target.layout, export.batch)
        engine = FileEngine(feed, spec, ExportReader(export.outputs, target.layout))
        engine.detect(LoadedImage.of(np.zeros((*spec.size[::-1], 3), np.uint8)), spec)
    except YolotinyError:
        raise
    except Exception as error:  # Each runtime has error types of its own.
        raise YolotinyError(
            f"{runtime} cannot run {export.path} as its export.json describes it ({gist(error)}). Export again."
        ) from error
    return engine
