from typing import TYPE_CHECKING, Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json, table
from yolotiny.errors import some

if TYPE_CHECKING:
    from yolotiny.bundle.manifest import Manifest

_FILES = "Files to write"
_ROWS_SHOWN = 3


def _describe(manifest: "Manifest") -> str:
    settings = manifest.settings
    tensors = manifest.tensors
    network = settings.network
    values = {
        "arch": f"{network.name}, {network.classes} classes, {network.flops(*settings.size) / 1e9:.2f} GFLOP",
        "labels": some(settings.labels),
        **settings.spelled(),
    }
    kernels = [entry for entry in tensors if len(entry.shape) == 4][:_ROWS_SHOWN]
    rows = [(e.name, list(e.shape), f"{e.payload_bytes:,}", f"{e.stored_bytes:,}") for e in kernels]
    totals = sum(entry.payload_bytes for entry in tensors), sum(entry.stored_bytes for entry in tensors)
    rows.append((f"all {len(tensors)}", "", *(f"{total:,}" for total in totals)))  # type: ignore[arg-type]
    parts = [
        table(
            ("setting", "origin", "value"), ((name, settings.origins[name], value) for name, value in values.items())
        ),
        table(("parameter", "shape", "payload bytes", "stored bytes"), rows, right=(2, 3)),
    ]
    return "\n\n".join(parts + [f"Pruned, since nothing reads them: {some(manifest.pruned)}"] * bool(manifest.pruned))


def command(
    weights: Annotated[
        str, option("--weights", "PATH|demo", "A checkpoint in any supported format, a run or a bundle.")
    ],
    out: Annotated[str, option("--out", "DIR", "The bundle to make or replace.")] = "bundle",
    arch: flags.Arch = None,
    labels: flags.Labels = None,
    size: flags.Size = None,
    anchors: flags.Anchors = None,
    masks: flags.Masks = None,
    normalize: flags.Normalize = None,
    channels: flags.Channels = None,
    resize: flags.Resize = None,
    images: Annotated[
        str | None, option("--images", "DIR", "Infer the normalisation from these pictures.", flags.SETTINGS)
    ] = None,
    score: flags.Score = None,
    nms: flags.Nms = None,
    onnx: Annotated[bool, option("--onnx", None, "Also write model.onnx.", _FILES)] = False,
    onnx_only: Annotated[bool, option("--onnx-only", None, "Write ONNX alone, without Paddle.", _FILES)] = False,
    end_to_end: Annotated[
        bool, option("--end-to-end", None, "Also write models from pixels to boxes.", _FILES)
    ] = False,
    paddle_format: Annotated[
        str, option("--paddle-format", "NAME", "pdmodel, or pir for Paddle 3's .json.", _FILES)
    ] = "pdmodel",
    as_json: flags.Json = False,
) -> None:
    """Turn a checkpoint into a proven bundle, or refuse and name the cause."""
    from yolotiny.importing.loading import Choices
    from yolotiny.tasks.freeze import Outputs, build_bundle

    choices = Choices(arch, labels, size, anchors, masks, normalize, channels, resize, score, nms)
    manifest, checks = build_bundle(
        weights, out, choices, Outputs.of(onnx, onnx_only, end_to_end, paddle_format), images
    )
    if as_json:
        print_json(manifest.to_json())
        return
    print(_describe(manifest), end="\n\n")
    print(table(("status", "check", "detail"), ((check.status, check.name, check.detail) for check in checks)))
    print(f"\nWrote {out}: {', '.join(sorted(manifest.files))}")
    if "assumed" in (manifest.settings.origins[name] for name in ("masks", "normalize")):
        print("Weights cannot confirm an assumed setting; `yolotiny diagnose` tests them on your pictures.")
