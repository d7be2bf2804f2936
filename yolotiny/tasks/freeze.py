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
from yolotiny.importing.binding import names_in_file
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import Imported, load_model
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.results import Result, Table
from yolotiny.spec.class_names import ClassesLike, ClassScoresLike
from yolotiny.spec.partial_settings import AnchorsLike, MasksLike, NumbersLike, SizeLike
from yolotiny.tasks.keeping_classes import keep_classes
from yolotiny.tasks.settling import NO_IMAGES, UserImages, settle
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
        # Without a network, only the labels show which classes were kept.
        old, new = (
            (one.network.layers if one.network else one.spec.labels, one.spec.preprocessing)
            for one in (bundle.manifest, manifest)
        )
        is_alike = old == new
        is_whole = INT8_MODEL not in bundle.manifest.files or not bundle.fault(INT8_MODEL)
        if is_alike and is_whole and bundle.manifest.tensors == manifest.tensors:
            log.info("Keeping the number formats that `optimize` chose for %s.", place)
            return bundle
        cause = (
            "it was measured with other weights, classes, anchors or input" if is_whole else f"{INT8_MODEL} is damaged"
        )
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
    imported: Imported, images: UserImages, accept_suspect: bool
) -> tuple[Manifest, Model, list[Check]]:
    """Settle a model's input, audit it, and check that its graph was read right."""
    checkpoint = imported.checkpoint
    paths = images.paths
    model, settled, inferred = settle(imported.model, checkpoint.path, images)
    pruned = _pruned_bundle(checkpoint)
    if pruned and pruned.audit:
        # Pruning has measured the batch norms anew, so they say nothing of the weights, for good or ill.
        audit = pruned.audit
    else:
        names = names_in_file(imported.binding)
        audit = audit_weights(model, names, paths, inferred, checkpoint.images_seen, is_onnx=bool(checkpoint.onnx))
    _require_trusted(audit, checkpoint.path, accept_suspect)
    checks = [audit_check(audit)]
    if trace := imported.binding.trace:
        checks.append(run_check("source graph", partial(check_source, replace(imported, model=model), trace, paths)))
    slimmed = pruned.slimmed if pruned else None
    return replace(Manifest.of(model), audit=audit, slimmed=slimmed, settled=settled), model, checks


def _checked_graph(
    imported: "ImportedGraph", images: UserImages, accept_suspect: bool
) -> tuple[Manifest, GraphModel, list[Check]]:
    """Do the same for a model without a network, as far as that can be done, and list the rest as skipped."""
    from yolotiny.verifying.sources.as_graph import check_graph

    path = imported.checkpoint.path
    audit = audit_graph(imported.kernels)
    _require_trusted(audit, path, accept_suspect)
    model, settled, _ = settle(imported.model, path, images)
    checks = [audit_check(audit), *check_graph(replace(imported, model=model), images.paths)]
    return replace(Manifest.of(model), audit=audit, settled=settled), model, checks


def freeze_checkpoint(
    weights: PathLike,
    out: PathLike,
    choices: Choices,
    formats: Sequence[ModelFormat],
    images: UserImages = NO_IMAGES,
    accept_suspect: bool = False,
    overwrite: bool = False,
    classes: ClassesLike | None = None,
) -> Frozen:
    """Load a checkpoint, check it, and write its bundle."""
    imported = load_model(weights, replace(choices, has_data=bool(images.dataset)), images.paths)
    checkpoint = imported.checkpoint
    located = locate(weights)
    BUNDLE_FOLDER.require_place(out, located, choices.arch, overwrite=overwrite)
    for note in checkpoint.notes:
        log.info("%s", note)
    model: AnyModel
    if isinstance(imported, Imported):
        manifest, model, checks = _checked_network(imported, images, accept_suspect)
    else:
        if {PIR, ONNX_END_TO_END}.intersection(formats):
            raise NoNetworkError(checkpoint.path, imported.model.obstacle, "--paddle-format or --end-to-end")
        manifest, model, checks = _checked_graph(imported, images, accept_suspect)
        formats = [ONNX]
    require_passed(checks, f"{out} was left as it was.", "If that does not help, please report this graph.")
    if classes is not None:
        model, manifest, check = keep_classes(model, manifest, classes, images.dataset)
        checks.append(check)
        require_passed([check], f"{out} was left as it was.", "Choose among the classes with `predict --classes`.")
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
    agnostic: bool | None = None,
    background: str | int | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    classes: ClassesLike | None = None,
) -> Frozen:
    """Make a verified bundle at `out` from a checkpoint, or raise YolotinyError and leave `out` as it was.

    The arguments are the flags of `yolotiny freeze`.
    """
    choices = call_with(Choices, locals())
    formats = choose_formats(onnx, onnx_only, end_to_end, paddle_format)
    given = UserImages.read(data, images, split)
    return freeze_checkpoint(weights, out, choices, formats, given, accept_suspect, overwrite, classes)
