"""Freeze: write every file beside the target, prove each, and only then move the bundle into place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.backends.backend import BackendOptions
from yolotiny.backends.onnxruntime_backend import OnnxRuntimeBackend
from yolotiny.backends.opencv_backend import OpenCvBackend
from yolotiny.backends.paddle_backend import PlainPaddleBackend
from yolotiny.bundle import manifest as files
from yolotiny.bundle.bundle import Bundle, finish_bundle, replacing_bundle
from yolotiny.bundle.manifest import Manifest, TensorEntry
from yolotiny.bundle.reference import Reference, make_reference, read_reference, write_reference
from yolotiny.errors import YolotinyError, choose, log
from yolotiny.exporting.paddle_writer import load_paddle, write_paddle, write_paddle_end_to_end
from yolotiny.importing.loading import Choices, Model, load_model
from yolotiny.importing.normalization import find_images, infer_normalization
from yolotiny.importing.scanning import locate
from yolotiny.model.numpy_ops import Arrays
from yolotiny.model.settings import AnchorsLike, MasksLike, Settings, SizeLike
from yolotiny.proving.check import Check, require_passed, run_check
from yolotiny.proving.end_to_end_proof import prove_end_to_end
from yolotiny.proving.proofs import prove_outputs, prove_parameters, read_back
from yolotiny.support.extras import installed, require
from yolotiny.support.files import PathLike, protect_inputs
from yolotiny.support.machine import usable_cores


@dataclass(frozen=True)
class Outputs:
    """The files to write. No Paddle format means ONNX alone."""

    paddle_format: str | None
    onnx: bool
    end_to_end: bool

    @classmethod
    def of(cls, onnx: bool, onnx_only: bool, end_to_end: bool, paddle_format: str) -> "Outputs":
        paddle_format = choose("--paddle-format", paddle_format, files.PADDLE_GRAPHS)
        if onnx_only and paddle_format == "pir":
            raise YolotinyError("--onnx-only writes no Paddle model, so --paddle-format does not apply. Give only one.")
        return cls(None if onnx_only else paddle_format, onnx or onnx_only or end_to_end, end_to_end)


def _with_inferred_input(model: Model, images: PathLike) -> Settings:
    settings = model.settings
    found = infer_normalization(settings, model.weights.arrays, find_images(images))
    for note in found.notes:
        (log.warning if "not clear" in note else log.info)("%s", note)
    for name, value in (("normalize", found.normalize), ("channels", found.channels)):
        current = getattr(settings.preprocessing, name)
        origin = settings.origins[name]
        if value and origin != "given" and (value != current or origin == "assumed"):
            settings = replace(
                settings.with_preprocessing(**{name: value}), origins={**settings.origins, name: "inferred"}
            )
        elif value and value != current:
            log.warning("The images in %s point to --%s %s; %s is used as you asked.", images, name, value, current)
    return settings


def _write(draft: Path, manifest: Manifest, arrays: Arrays, outputs: Outputs) -> Manifest:
    settings = manifest.settings
    writers = {}
    if outputs.paddle_format:
        write_paddle(settings, arrays, draft, outputs.paddle_format)
        writers["paddle"] = f"paddle {load_paddle().__version__}"
        if outputs.end_to_end:
            write_paddle_end_to_end(settings, arrays, draft)
    if outputs.onnx:
        from yolotiny.exporting import end_to_end, onnx_writer, paddle2onnx_converter

        obstacle = outputs.paddle_format and paddle2onnx_converter.obstacle(outputs.paddle_format)
        if obstacle:
            log.warning("%s, so yolotiny's own writer makes the ONNX model. It passes the same checks.", obstacle)
        direct = obstacle or not outputs.paddle_format
        writers["onnx"] = "yolotiny" if direct else "paddle2onnx"
        model = (
            onnx_writer.build_onnx(settings.network, arrays)
            if direct
            else paddle2onnx_converter.convert_frozen(draft, settings.network)
        )
        # The source's name is left out, so that equal weights give equal model files.
        onnx_writer.save_onnx(model, draft / files.ONNX_MODEL, replace(manifest, source={}, pruned=()))
        if outputs.end_to_end:
            onnx_writer.save_onnx(end_to_end.build_end_to_end(settings, arrays), draft / files.END_TO_END_ONNX)
    return replace(manifest, writers=writers)


def _prove_model(bundle: Bundle, name: str, reference: Reference) -> str:
    path = bundle.locate(name)
    settings = bundle.manifest.settings
    onnx_backend = OnnxRuntimeBackend if installed("onnxruntime") else OpenCvBackend
    adapter = onnx_backend if name == files.ONNX_MODEL else PlainPaddleBackend
    backend = adapter(BackendOptions(lambda: path, settings.preprocessing, usable_cores()))
    return prove_outputs(backend.raw, (reference.main, reference.second), path, settings.network, reference)


def _prove(bundle: Bundle) -> list[Check]:
    manifest = bundle.manifest
    checks = []
    reference = read_reference(bundle.locate(files.REFERENCE), manifest.settings.network)

    def parameters(name: str) -> str:
        return prove_parameters(read_back(bundle.locate(name)), manifest.tensors, manifest.settings.network)

    for name in (*files.PADDLE_GRAPHS.values(), files.ONNX_MODEL, files.END_TO_END_PADDLE, files.END_TO_END_ONNX):
        if not bundle.has(name):
            continue
        checks.append(run_check(f"{name} read back", partial(parameters, name)))
        # A framework may crash on a file that our reader has refused.
        if checks[-1].status == "pass" and name.startswith("end_to_end"):
            checks.append(
                run_check(f"{name} boxes", partial(prove_end_to_end, bundle.locate(name), manifest.settings, reference))
            )
        elif checks[-1].status == "pass":
            checks.append(run_check(f"{name} outputs", partial(_prove_model, bundle, name, reference)))
    return checks


def build_bundle(
    weights: PathLike, out: PathLike, choices: Choices, outputs: Outputs, images: PathLike | None = None
) -> tuple[Manifest, list[Check]]:
    model = load_model(weights, choices)
    protect_inputs(out, locate(weights))
    settings = _with_inferred_input(model, images) if images else model.settings
    arrays = model.weights.live
    if outputs.end_to_end:
        require("onnxruntime", "Proving the end-to-end model")
    for note in model.checkpoint.notes:
        log.info("%s", note)
    manifest = Manifest(
        settings,
        {"name": Path(model.checkpoint.path).resolve().name, "format": model.checkpoint.format},
        tuple(TensorEntry.of(name, array) for name, array in arrays.items()),
        tuple(block.name for block in settings.network.unread_blocks),
    )
    with replacing_bundle(out) as draft:
        reference = make_reference(settings, arrays)
        if not all(np.isfinite(head).all() for head in (*reference.main.heads, *reference.second.heads)):
            raise YolotinyError(
                f"{weights} overflows to NaN or infinity when run: its values are damaged. Use another copy."
            )
        manifest = _write(draft, manifest, arrays, outputs)
        write_reference(reference, draft / files.REFERENCE)
        bundle = finish_bundle(draft, manifest)
        checks = [replace(check, detail=check.detail.replace(str(draft), str(out))) for check in _prove(bundle)]
        advice = "Check the free space and any file-size limit; if they are fine, try --onnx-only."
        require_passed(checks, f"The new bundle failed its proof, so {out} was left as it was.", advice)
    return bundle.manifest, checks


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
) -> dict[str, Any]:
    """Make a proven bundle at `out` and return its manifest, or raise YolotinyError and leave `out` as it was.

    The arguments are the flags of `yolotiny freeze`.
    """
    choices = Choices(arch, labels, size, anchors, masks, normalize, channels, resize, score, nms)
    return build_bundle(weights, out, choices, Outputs.of(onnx, onnx_only, end_to_end, paddle_format), images)[
        0
    ].to_json()
