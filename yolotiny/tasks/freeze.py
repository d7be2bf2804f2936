"""Freeze: write every file beside the target, check each, and only then move the bundle into place."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from yolotiny.arguments import call_with, checks_arguments
from yolotiny.bundle.bundle import Bundle, has_manifest, open_bundle
from yolotiny.bundle.manifest import (
    Audit,
    Manifest,
    Soundness,
    SourceCheckpoint,
    manifest_from_plain,
    manifest_to_plain,
)
from yolotiny.bundle.names import INT8_MODEL, REFERENCE
from yolotiny.bundle.reference import make_reference, write_reference
from yolotiny.bundle.versions import migrated
from yolotiny.bundle.writing import BUNDLE_FOLDER, finish_bundle, replacing_bundle
from yolotiny.errors import DamagedBundleError, NoNetworkError, YolotinyError, choose, log
from yolotiny.exporting.model_formats import (
    MODEL_FORMATS,
    ONNX,
    ONNX_END_TO_END,
    PADDLE,
    PADDLE_END_TO_END,
    PIR,
    ModelFormat,
)
from yolotiny.extras import require_installed
from yolotiny.files.disk import PathLike
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.formats.kinds import locate
from yolotiny.images.finding import find_images
from yolotiny.importing.binding import names_in_file
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import Imported, load_model
from yolotiny.importing.normalization import Inference, infer_normalization
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.results import Result, Table
from yolotiny.spec.class_names import ClassScoresLike
from yolotiny.spec.partial_settings import AnchorsLike, MasksLike, NumbersLike, SizeLike
from yolotiny.spec.spec import Origin
from yolotiny.verifying.audit.auditing import audit_check, audit_graph, audit_weights
from yolotiny.verifying.bundle_checks import check_new_bundle
from yolotiny.verifying.checks import Check, checks_as_table, count_checks, require_passed, run_check
from yolotiny.verifying.sources.checking import check_source

if TYPE_CHECKING:
    from yolotiny.importing.onnx.graph_models import ImportedGraph

_PADDLE_FORMATS = {"pdmodel": PADDLE, "pir": PIR}


class Frozen(Result, dict[str, Any]):
    """A new bundle's manifest, as a dict. `checks` lists what was checked, and what had to be skipped."""

    def __init__(self, manifest: Mapping[str, Any], checks: list[Check]) -> None:
        super().__init__(manifest)
        self.checks = checks

    def _headline(self) -> str:
        return f"{', '.join(sorted(self['files']))}. Checks: {count_checks(self.checks)}"

    def _table(self) -> Table:
        return checks_as_table(self.checks)


def choose_formats(onnx: bool, onnx_only: bool, end_to_end: bool, paddle_format: str) -> list[ModelFormat]:
    """Turn the flags into the model files to write."""
    paddle = _PADDLE_FORMATS[choose("--paddle-format", paddle_format, _PADDLE_FORMATS)]
    if onnx_only and paddle is PIR:
        raise YolotinyError("--onnx-only writes no Paddle model, so --paddle-format does not apply. Give only one.")
    wanted = {
        paddle: not onnx_only,
        ONNX: onnx or onnx_only or end_to_end,
        ONNX_END_TO_END: end_to_end,
        PADDLE_END_TO_END: end_to_end and not onnx_only,
    }
    return [model_format for model_format in MODEL_FORMATS if wanted.get(model_format)]


def _with_inferred_input(model: Model, found: Inference) -> Model:
    """Let the images settle the normalisation and the channel order, unless the user gave them."""
    spec = model.spec
    for note in found.notes:
        (log.info if note.clear else log.warning)("%s", note.text)
    for name, value in (("normalize", found.normalize), ("channels", found.channels)):
        if value is None:
            continue
        inferred = spec.with_preprocessing(**{name: value})
        origin = spec.origins[name]
        if origin is Origin.ASSUMED or (origin is not Origin.GIVEN and inferred != spec):
            read_from = {setting: file for setting, file in spec.read_from.items() if setting != name}
            spec = replace(inferred, origins={**spec.origins, name: Origin.INFERRED}, read_from=read_from)

    return replace(model, spec=spec)


def _pruned_bundle(checkpoint: Checkpoint) -> Manifest | None:
    """Return a checkpoint's manifest, if it is a bundle that `slim` made."""
    recorded = checkpoint.recorded or {}
    return manifest_from_plain(migrated(recorded, checkpoint.path)) if recorded.get("slimmed") else None


def _optimized_alike(manifest: Manifest, *places: PathLike) -> Bundle | None:
    """Return the bundle whose work by `optimize` still holds for a new manifest. Name any whose does not."""
    for place in places:
        try:
            bundle = open_bundle(place).require_sealed() if has_manifest(Path(place)) else None
        except DamagedBundleError:
            continue
        if bundle is None or not bundle.manifest.variants:
            continue
        old, new = ((one.network and one.network.layers, one.spec.preprocessing) for one in (bundle.manifest, manifest))
        is_alike = old == new
        is_whole = INT8_MODEL not in bundle.manifest.files or not bundle.fault(INT8_MODEL)
        if is_alike and is_whole and bundle.manifest.tensors == manifest.tensors:
            log.info("Keeping the number formats that `optimize` chose for %s.", place)
            return bundle
        cause = "it was measured with other weights, anchors or input" if is_whole else f"{INT8_MODEL} is damaged"
        log.warning("What `optimize` kept in %s is left out, as %s. Run `yolotiny optimize` again.", place, cause)
    return None


def write_bundle(
    model: AnyModel,
    manifest: Manifest,
    formats: Sequence[ModelFormat],
    out: PathLike,
    *,
    overwrite: bool = False,
    optimized: Bundle | None = None,
) -> Frozen:
    """Write a model's files, check them, and put them at `out`. An `optimized` bundle's number formats go with them."""
    if ONNX_END_TO_END in formats:
        require_installed("onnxruntime", "Checking the end-to-end model")
    with replacing_bundle(out, overwrite=overwrite) as draft:
        reference = make_reference(model)
        if not all(np.isfinite(head).all() for head in (*reference.main.heads, *reference.second.heads)):
            source = manifest.source.name if manifest.source else "The model"
            raise YolotinyError(
                f"{source} overflows to NaN or infinity when run: its values are damaged. Use another copy."
            )
        writers = {}
        for model_format in formats:
            writer = model_format.write(model, manifest, draft / model_format.file)
            if model_format.family:
                writers[model_format.family] = writer
        write_reference(reference, draft / REFERENCE)
        if optimized and optimized.has(INT8_MODEL):
            shutil.copyfile(optimized.checked(INT8_MODEL), draft / INT8_MODEL)
        variants = optimized.manifest.variants if optimized else ()
        bundle = finish_bundle(draft, replace(manifest, writers=writers, variants=variants))
        checks = [
            replace(check, detail=check.detail.replace(str(draft), str(out))) for check in check_new_bundle(bundle)
        ]
        advice = "Check the free space and any file-size limit; if they are fine, try --onnx-only."
        require_passed(checks, f"The new bundle failed its checks, so {out} was left as it was.", advice)
    return Frozen(manifest_to_plain(bundle.manifest), checks)


def _require_trusted(audit: Audit, path: str, accept_suspect: bool) -> None:
    if audit.result is Soundness.SUSPECT and not accept_suspect:
        raise YolotinyError(
            f"{path} holds suspect weights. {audit.detail} "
            "If you have checked the model with `eval` and trust it, add --accept-suspect."
        )
    if audit.result in (Soundness.SUSPECT, Soundness.DOUBTFUL):
        log.warning("%s: %s", path, audit.detail)


def _checked_network(
    imported: Imported, paths: Sequence[Path], accept_suspect: bool
) -> tuple[Manifest, Model, list[Check]]:
    """Settle a model's input, audit it, and check that its graph was read right."""
    checkpoint = imported.checkpoint
    inferred = infer_normalization(imported.model, paths) if paths else None
    model = _with_inferred_input(imported.model, inferred) if inferred else imported.model
    pruned = _pruned_bundle(checkpoint)
    if pruned and pruned.audit:
        # Pruning has measured the batch norms anew, so they say nothing of the weights, for good or ill.
        audit = pruned.audit
    else:
        audit = audit_weights(model, names_in_file(imported.binding), paths, inferred, checkpoint.images_seen)
    _require_trusted(audit, checkpoint.path, accept_suspect)
    checks = [audit_check(audit)]
    if trace := imported.binding.trace:
        checks.append(run_check("source graph", partial(check_source, replace(imported, model=model), trace, paths)))
    return replace(Manifest.of(model), audit=audit, slimmed=pruned.slimmed if pruned else None), model, checks


def _checked_graph(
    imported: "ImportedGraph", paths: Sequence[Path], accept_suspect: bool
) -> tuple[Manifest, GraphModel, list[Check]]:
    """Do the same for a model without a network, as far as that can be done, and list the rest as skipped."""
    from yolotiny.verifying.sources.as_graph import check_graph

    model = imported.model
    path = imported.checkpoint.path
    audit = audit_graph(imported.kernels)
    _require_trusted(audit, path, accept_suspect)
    return replace(Manifest.of(model), audit=audit), model, [audit_check(audit), *check_graph(imported, paths)]


def freeze_checkpoint(
    weights: PathLike,
    out: PathLike,
    choices: Choices,
    formats: Sequence[ModelFormat],
    images: PathLike | None = None,
    accept_suspect: bool = False,
    overwrite: bool = False,
) -> Frozen:
    """Load a checkpoint, check it, and write its bundle."""
    paths = find_images(images) if images else []
    imported = load_model(weights, choices, paths)
    checkpoint = imported.checkpoint
    located = locate(weights)
    BUNDLE_FOLDER.require_place(out, located, choices.arch, overwrite=overwrite)
    for note in checkpoint.notes:
        log.info("%s", note)
    model: AnyModel
    if isinstance(imported, Imported):
        manifest, model, checks = _checked_network(imported, paths, accept_suspect)
    else:
        if {PIR, ONNX_END_TO_END}.intersection(formats):
            raise NoNetworkError(checkpoint.path, imported.model.obstacle, "--paddle-format or --end-to-end")
        manifest, model, checks = _checked_graph(imported, paths, accept_suspect)
        formats = [ONNX]
    require_passed(checks, f"{out} was left as it was.", "If that does not help, please report this graph.")
    source = SourceCheckpoint(Path(checkpoint.path).resolve().name, checkpoint.format.value, checkpoint.images_seen)
    manifest = replace(manifest, source=source)
    source_folder = located if located.is_dir() else located.parent
    optimized = _optimized_alike(manifest, *([source_folder] if checkpoint.recorded else []), out)
    frozen = write_bundle(model, manifest, formats, out, overwrite=overwrite, optimized=optimized)
    return Frozen(frozen, checks + frozen.checks)


@checks_arguments
def freeze(
    weights: PathLike,
    out: PathLike = "bundle",
    *,
    arch: PathLike | None = None,
    labels: PathLike | Sequence[str] | None = None,
    size: SizeLike | None = None,
    anchors: AnchorsLike | None = None,
    masks: MasksLike | None = None,
    normalize: str | None = None,
    channels: str | None = None,
    resize: str | None = None,
    score: float | None = None,
    nms: float | None = None,
    images: PathLike | None = None,
    onnx: bool = False,
    onnx_only: bool = False,
    end_to_end: bool = False,
    paddle_format: str = "pdmodel",
    interpolation: str | None = None,
    mean: NumbersLike | None = None,
    std: NumbersLike | None = None,
    accept_suspect: bool = False,
    formula: str | None = None,
    padding: int | None = None,
    multilabel: bool | None = None,
    class_score: ClassScoresLike | None = None,
    overwrite: bool = False,
) -> Frozen:
    """Make a verified bundle at `out` from a checkpoint, or raise YolotinyError and leave `out` as it was.

    The arguments are the flags of `yolotiny freeze`.
    """
    choices = call_with(Choices, locals())
    formats = choose_formats(onnx, onnx_only, end_to_end, paddle_format)
    return freeze_checkpoint(weights, out, choices, formats, images, accept_suspect, overwrite)
