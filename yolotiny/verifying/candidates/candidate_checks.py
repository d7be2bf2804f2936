"""`verify --candidate`: is this export folder, or this converted file, the bundle's model?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import FileEntry
from yolotiny.bundle.variants import FP32
from yolotiny.datasets.dataset import Sample
from yolotiny.errors import CheckFailedError, UnavailableError, choose, some
from yolotiny.exporting.targets.description import differing_entries, is_export, read_export
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Runtime, Target
from yolotiny.formats.kinds import NOT_CHECKPOINTS, PLACEHOLDERS, Kind, kind_of
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.model.settings import Model
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.verifying.candidates.comparing import compare_file
from yolotiny.verifying.checks import Check, CheckRunner, Status, require_that
from yolotiny.verifying.export_checks import check_decoding, in_runtime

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
            else f"{path} is no model that can be run. {_GIVE}"
        )
    return found[0]


class _CandidateChecks(CheckRunner):
    def __init__(self, bundle: Bundle, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.bundle = bundle
        self.samples = [replace(sample, path=sample.path.absolute()) for sample in samples]
        self.ap50: float | None = None

    def _heads(self, runtime: Runtime, path: Path, model: Model, batch: int | None = None) -> str:
        picture = self.samples[0].path if self.samples else None
        compared = in_runtime(runtime, path, compare_file, model, self.samples, batch, picture)
        self.ap50 = compared.ap50
        return f"{path} is this model: {compared.detail}"

    def converted_file(self, path: Path) -> str:
        return self._heads(*_model_file(path), self.bundle.read_model())

    def export_files(self, folder: Path) -> str:
        files = read_export(folder).files
        changed = [
            name
            for name, entry in files.items()
            if not (folder / name).is_file() or FileEntry.of(folder / name) != entry
        ]
        require_that(
            not changed, f"In {folder}, {some(changed)} changed since the export, or is missing. Export again."
        )
        return f"{len(files)} files are as they were exported"

    def export_settings(self, folder: Path) -> str:
        """What `run.py` reads from `export.json` decides the boxes as much as the model does."""
        target, request = self._ordered(folder)
        differing = differing_entries(folder, target, request)
        require_that(
            not differing, f"{folder} was exported with other {', '.join(differing)} than the bundle has. Export again."
        )
        return "its preprocessing, anchors, labels and thresholds are the bundle's"

    def _ordered(self, folder: Path) -> tuple[Target, ExportRequest]:
        export = read_export(folder)
        target = TARGETS[choose(f"The target in {folder}", export.target, TARGETS)]
        return target, ExportRequest(
            self.bundle.read_model().at_size(export.size), export.outputs, export.number_format, export.batch
        )

    def export_model(self, folder: Path) -> str:
        target, request = self._ordered(folder)
        path = folder / target.file
        if request.outputs is Outputs.HEADS:
            return self._heads(target.runtimes[0], path, request.model, request.batch)
        count = check_decoding(target.runtimes[0], path, target, request)[0]
        same_bundle = read_export(folder).bundle_sha256 == self.bundle.sha256
        require_that(
            bool(count) or same_bundle,
            f"{folder} was made from another bundle, and shows no box to compare. Export again.",
        )
        return f"{path} gives the reference's {count} boxes" + (
            ", and was made from this very bundle" if same_bundle else ""
        )

    def accuracy(self, max_drop: float) -> str:
        if self.ap50 is None:
            raise UnavailableError("only a candidate that puts out this model's raw heads is measured")
        own = Accuracy.measure(
            Engine(self.bundle, EngineChoices(precision=str(FP32), device="cpu")), self.samples
        ).scores.ap50
        detail = f"AP50 {self.ap50:.4f} against the bundle's {own:.4f}; it may drop by {max_drop:g}"
        return require_that(own - self.ap50 <= max_drop, detail)


def check_candidate(bundle: Bundle, path: Path, samples: Sequence[Sample], max_drop: float) -> list[Check]:
    """Hold a candidate to the bundle. With `samples`, also compare their AP50. No script in it is ever run."""
    runner = _CandidateChecks(bundle, samples)
    if is_export(path):
        runner.run("candidate files", partial(runner.export_files, path))
        runner.run("candidate settings", partial(runner.export_settings, path))
        check = runner.attempt("candidate", partial(runner.export_model, path))
    else:
        check = runner.attempt("candidate", partial(runner.converted_file, path))
    # Without its runtime, nothing shows that it is the model.
    runner.checks.append(replace(check, status=Status.FAIL) if check.status is Status.SKIP else check)
    if samples:
        runner.run("candidate accuracy", partial(runner.accuracy, max_drop))
    return runner.checks
