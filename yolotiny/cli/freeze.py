import shlex
from typing import TYPE_CHECKING, Annotated

from yolotiny.cli import flags
from yolotiny.cli.config import FreezeConfig
from yolotiny.cli.flags import option
from yolotiny.cli.output import checks_table, print_json, table
from yolotiny.errors import some

if TYPE_CHECKING:
    from yolotiny.bundle.manifest import Manifest, Settled

_FILES = "Files to write"
_KERNELS_SHOWN = 3
_EVALUATION_SCORE = 0.05

Weights = Annotated[str, option("--weights", "PATH|demo", "A checkpoint, a Paddle or ONNX model, a run or a bundle.")]
Out = Annotated[str, option("--out", "DIR", "The bundle to make or replace.")]
Interpolation = Annotated[
    str | None, option("--interpolation", "NAME", "nearest, linear, cubic, area or lanczos.", flags.SETTINGS)
]
Formula = Annotated[
    str | None, option("--formula", "NAME", "How raw heads become boxes, such as yolov3 or yolov5.", flags.SETTINGS)
]
Padding = Annotated[
    int | None, option("--padding", "0-255", "The grey around an image that is not stretched.", flags.SETTINGS)
]
Multilabel = Annotated[
    bool | None,
    option("--multilabel/--no-multilabel", None, "Report a box for each class that passes, or only for its best."),
]
Agnostic = Annotated[
    bool | None, option("--agnostic/--no-agnostic", None, "Let boxes of different classes suppress each other.")
]
Background = Annotated[str | None, option("--background", "NAME|none", "A class that is never reported.")]
Classes = Annotated[
    str | None, option("--classes", "NAMES", "Keep only these classes, such as person,car, and number them from 0.")
]
Mean = Annotated[
    str | None, option("--mean", "R,G,B", "With --std, in place of --normalize: 0.485,... or 123.7,...", flags.SETTINGS)
]
Std = Annotated[str | None, option("--std", "R,G,B", "The divisors that go with --mean.", flags.SETTINGS)]
Data = Annotated[str | None, option("--data", "PATH", "Labelled images, which settle all of these.", flags.SETTINGS)]
Split = Annotated[str | None, option("--split", "NAME", "A split of --data, such as val.", flags.SETTINGS)]
Images = Annotated[
    str | None,
    option("--images", "DIR", "Those of --data; or unlabelled ones, which settle the input.", flags.SETTINGS),
]
AcceptSuspect = Annotated[bool, option("--accept-suspect", None, "Freeze weights that the audit would refuse.")]
Onnx = Annotated[bool, option("--onnx", None, "Also write model.onnx.", _FILES)]
OnnxOnly = Annotated[bool, option("--onnx-only", None, "Write ONNX alone, without Paddle.", _FILES)]
EndToEnd = Annotated[bool, option("--end-to-end", None, "Also write models from pixels to boxes.", _FILES)]
PaddleFormat = Annotated[str, option("--paddle-format", "NAME", "pdmodel, or pir for Paddle 3's .json.", _FILES)]


def _shown(settled: "Settled | None", setting: str) -> str:
    """Say what the user's images showed of a setting."""
    if settled is None or setting not in settled.gains:
        return "confirmed" if settled and setting in settled.confirmed else ""
    figure = "F1" if setting == "score" else "steadiness" if settled.ap is None else "AP"
    return f"{figure} {settled.gains[setting]:+.3f}"


def _settings_table(manifest: "Manifest") -> str:
    spec = manifest.spec
    network = manifest.network
    arch = network and f"{network.name}, {network.classes} classes, {network.flops(*spec.size) / 1e9:.2f} GFLOP"
    about = {"family": spec.family, "license": spec.license, "arch": arch}
    values = {
        **{name: text for name, text in about.items() if text},
        "labels": some(spec.labels),
        **spec.spelled(),
    }
    settled = manifest.settled
    rows = []
    for name, value in values.items():
        setting = "normalize" if name in ("mean", "std") else name
        file = spec.read_from.get(setting)
        rows.append((name, f"read from {file}" if file else spec.origins[setting], _shown(settled, setting), value))
    if settled:
        return table(("setting", "origin", f"on {settled.images} images", "value"), rows)
    return table(("setting", "origin", "value"), [(name, origin, value) for name, origin, _, value in rows])


def _parameters_table(manifest: "Manifest") -> str:
    tensors = manifest.tensors
    kernels = [entry for entry in tensors if len(entry.shape) == 4][:_KERNELS_SHOWN]
    rows = [(entry.name, str(list(entry.shape)), entry.payload_bytes, entry.stored_bytes) for entry in kernels]
    payload = sum(entry.payload_bytes for entry in tensors)
    rows.append((f"all {len(tensors)}", "", payload, sum(entry.stored_bytes for entry in tensors)))
    spelled = ((name, shape, f"{payload:,}", f"{stored:,}") for name, shape, payload, stored in rows)
    return table(("parameter", "shape", "payload bytes", "stored bytes"), spelled, right=(2, 3))


def _closing_lines(manifest: "Manifest", out: str) -> list[str]:
    """Say what nobody confirmed, and how to confirm it."""
    from yolotiny.spec.spec import NEED_CONFIRMING, Origin

    spec = manifest.spec
    settled = manifest.settled
    assumed = ", ".join(name for name in NEED_CONFIRMING if name in spec.assumed)
    if settled and settled.ap is not None:
        figures = f"On {settled.images} images of {settled.source}: AP {settled.ap:.3f}, AP50 {settled.ap50:.3f}."
        doubt = f"No other value is clearly better or worse there for these, which stay assumed: {assumed}."
        return [figures, doubt] if assumed else [figures]
    lines = []
    if spec.score < _EVALUATION_SCORE and spec.origins["score"] is Origin.READ:
        lines.append(
            f"The confidence threshold of {spec.score:g} is meant for measuring AP. For fewer, surer boxes, "
            "use --score 0.5."
        )
    if assumed:
        lines.append(f"These settings were assumed, since weights do not store them: {assumed}.")
        lines.append(f"To settle them, add --data DATA. To test them: yolotiny diagnose {shlex.quote(out)} --data DATA")
    return lines


def command(
    weights: Weights,
    out: Out = "bundle",
    arch: flags.Arch = None,
    data: Data = None,
    split: Split = None,
    images: Images = None,
    labels: flags.Labels = None,
    classes: Classes = None,
    size: flags.Size = None,
    anchors: flags.Anchors = None,
    masks: flags.Masks = None,
    formula: Formula = None,
    normalize: flags.Normalize = None,
    mean: Mean = None,
    std: Std = None,
    channels: flags.Channels = None,
    resize: flags.Resize = None,
    padding: Padding = None,
    interpolation: Interpolation = None,
    score: flags.Score = None,
    class_score: flags.ClassScore = None,
    nms: flags.Nms = None,
    multilabel: Multilabel = None,
    agnostic: Agnostic = None,
    background: Background = None,
    accept_suspect: AcceptSuspect = False,
    onnx: Onnx = False,
    onnx_only: OnnxOnly = False,
    end_to_end: EndToEnd = False,
    paddle_format: PaddleFormat = "pdmodel",
    config: FreezeConfig = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Turn a checkpoint into a verified bundle, or refuse and name the cause."""
    from yolotiny.arguments import call_with
    from yolotiny.bundle.manifest import manifest_from_plain
    from yolotiny.tasks.freeze import freeze

    frozen = call_with(freeze, locals())
    if as_json:
        print_json(frozen)
        return
    manifest = manifest_from_plain(frozen)
    parts = [_settings_table(manifest), _parameters_table(manifest)]
    if manifest.pruned:
        parts.append(f"Left out, since no output depends on them: {some(manifest.pruned)}")
    parts += [checks_table(frozen.checks), f"Wrote {out}: {', '.join(sorted(manifest.files))}"]
    print("\n\n".join(parts), *_closing_lines(manifest, out), sep="\n")
