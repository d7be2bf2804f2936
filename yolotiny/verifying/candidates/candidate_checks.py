"""`verify --candidate`: is this export folder, or this converted file, the bundle's model?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from yolotiny.bundle.bundle import Bundle, is_export
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError, UnavailableError, some
from yolotiny.exporting.targets.description import differing_entries, file_spec
from yolotiny.exporting.targets.export_folder import ExportFolder, open_export
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.formats.kinds import NOT_CHECKPOINTS, PLACEHOLDERS, Kind, kind_of
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import exact_engine
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.spec.tables import TableLayout
from yolotiny.verifying.accuracy_gate import Gate, Limits
from yolotiny.verifying.candidates.comparing import Compared, compare_file
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.side_by_side import Question
from yolotiny.verifying.checks import Check, CheckRunner, Measurement, require_that
from yolotiny.verifying.detector_checks import export_files
from yolotiny.verifying.export_checks import in_runtime

_BY_KIND = {
    Kind.ONNX: Runtime.ONNXRUNTIME,
    Kind.NCNN: Runtime.NCNN,
    Kind.LITERT: Runtime.LITERT,
    Kind.OPENVINO: Runtime.OPENVINO,
}
_GIVE = "Give an ONNX, ncnn (.param), LiteRT or OpenVINO (.xml) file, or a folder made by `export`."


def _model_file(path: Path) -> tuple[Runtime, Path]:
    """Find the model that a path means: itself, the text beside its weights, or the only one in a folder."""
    if not path.exists():
        raise CheckFailedError(f"{path} does not exist. Check the path.")
    nearby = sorted(path.iterdir()) if path.is_dir() else [path]
    if path.suffix == ".bin":
        nearby += [path.with_suffix(".param"), path.with_suffix(".xml")]
    found = [(_BY_KIND[kind], file) for file in nearby if (kind := kind_of(file)) in _BY_KIND]
    if len(found) > 1:
        raise CheckFailedError(f"{path} may mean {some(file.name for _, file in found)}. Give one of them.")
    if not found:
        kind = kind_of(path)
        raise CheckFailedError(
            f"{path} {NOT_CHECKPOINTS[kind]}"
            if kind in PLACEHOLDERS
            else f"{path} is not a model that can be run. {_GIVE}"
        )
    return found[0]


class _CandidateChecks(CheckRunner):
    def __init__(self, bundle: Bundle, path: Path, images: ImageSet | None, limits: Limits) -> None:
        super().__init__()
        self.bundle = bundle
        self.path = path
        self.images = images and images.absolute()
        self.limits = limits
        self.compared: Compared | None = None

    @cached_property
    def export(self) -> ExportFolder:
        return open_export(self.path)

    @cached_property
    def _engine(self) -> Engine:
        return exact_engine(self.bundle)

    @cached_property
    def _samples(self) -> Sequence[Sample]:
        return self.images.truth(self._engine) if self.images else ()

    def _compare(self, runtime: Runtime, path: Path, question: Question) -> Conclusion:
        question = replace(question, images=self.images.paths if self.images else (), samples=self._samples)
        self.compared = in_runtime(runtime, path, compare_file, question)
        return self.compared.conclusion

    def _stated(self, path: Path, conclusion: Conclusion) -> Measurement:
        if conclusion.identity is not Identity.NEEDS_IMAGES:
            return conclusion.measurement(path)
        if self.images:
            return Measurement(f"{path} is verified by its detections: {conclusion.detail}", conclusion.values)
        return replace(conclusion, detail=f"{conclusion.detail}. Add --images or --data.").measurement(path)

    def converted_file(self) -> Measurement:
        runtime, path = _model_file(self.path)
        if is_export(path.parent):
            # Only its record says how such a file is fed and read.
            export = open_export(path.parent)
            if export.outputs in (Outputs.ULTRALYTICS, Outputs.SPLIT) and path.name == export.target.file:
                self.export = export
                return self.export_model()
        return self._stated(path, self._compare(runtime, path, Question(self.bundle.read_any_model())))

    def _request(self) -> ExportRequest:
        export = self.export
        model = self.bundle.read_any_model()
        spec = model.spec.at_size(export.spec.size).with_preprocessing(canvases=export.spec.preprocessing.canvases)
        request = ExportRequest(replace(model, spec=spec), export.outputs, export.number_format, export.batch)
        return replace(
            request.postprocessing_at(export.outputs), takes_pixels=export.takes_pixels, reduced=export.reduced
        )

    def export_settings(self) -> str:
        """What `run.py` reads from `export.json` decides the boxes as much as the model does."""
        differing = differing_entries(self.path, self.export.target, self._request())
        require_that(
            not differing,
            f"{self.path} was exported with other {', '.join(differing)} than the bundle has. Export again.",
        )
        return "its preprocessing, anchors, labels and thresholds are the bundle's"

    def export_model(self) -> Measurement:
        export = self.export
        request = self._request()
        path = export.path / export.target.file
        described = file_spec(export.target, request)
        question = Question(request.model, batch=request.batch, described=described, reduced=request.reduced)
        conclusion = self._compare(export.target.runtimes[0], path, question)
        # Its export held the file to those weights under a lowered threshold, which a graph with NMS no longer allows.
        has_same_weights = (
            self.bundle.sha256 == export.bundle_sha256 or self.bundle.weights_sha256 == export.weights_sha256
        )
        layout = export.spec.layout
        is_cut = isinstance(layout, TableLayout) and layout.selected and export.number_format is NumberFormat.FP32
        if conclusion.identity is Identity.NEEDS_IMAGES and has_same_weights and is_cut:
            export.require_unchanged(export.model_files)
            conclusion = replace(
                conclusion, identity=Identity.SAME, detail=f"it was made from these weights; {conclusion.detail}"
            )
        return self._stated(path, conclusion)

    def accuracy(self) -> Measurement:
        assert self.images is not None
        compared = self.compared
        if compared is None or compared.accuracy is None:
            raise UnavailableError("its boxes could not be read, so they were not scored")
        own, theirs = Accuracy.measure(self._engine, self._samples), compared.accuracy
        if compared.thresholded:
            own, theirs = (replace(one, outcomes=one.thresholded) for one in (own, theirs))
        is_settled = compared.conclusion.identity is not Identity.NEEDS_IMAGES
        labelled = self.images.labelled
        if is_settled and not labelled and not own.outcomes.box_counts.any():
            raise UnavailableError(f"the bundle finds nothing in {self.images.source} to compare with")
        limits = self.limits if labelled else self.limits.for_other_converters()
        gate = Gate(own, limits, self.bundle.path, self.images.source, labelled=labelled)
        return gate.loss(theirs).measurement("the bundle", self.images.measured_by("the bundle"))


def check_candidate(bundle: Bundle, path: Path, images: ImageSet | None, limits: Limits) -> list[Check]:
    """Hold a candidate to the bundle. With `images`, also compare their detections. No script in it is ever run."""
    runner = _CandidateChecks(bundle, path, images, limits)
    if is_export(path):
        runner.run("candidate files", lambda: export_files(runner.export))
        runner.run("candidate settings", runner.export_settings)
        runner.run_or_fail("candidate", runner.export_model)
    else:
        runner.run_or_fail("candidate", runner.converted_file)
    if images:
        runner.run("candidate accuracy", runner.accuracy)
    return runner.checks
