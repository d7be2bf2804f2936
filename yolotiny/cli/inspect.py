import json
from typing import TYPE_CHECKING, Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, table
from yolotiny.errors import YolotinyError, gist, some

if TYPE_CHECKING:
    from yolotiny.formats.onnx.graphs import OnnxSummary
    from yolotiny.tasks.inspect import CheckpointDiff, Inspection

_LISTING_START = rb".*\nname +role +shape +dtype +payload|name +difference\r?\n|\d+ tensors are identical"


def _onnx_lines(summary: "OnnxSummary") -> list[str]:
    lines = [f"Written by {summary.producer or 'an unnamed tool'}, in opset {summary.opset}"]
    lines += [f"  input: {port}" for port in summary.inputs]
    lines += [f"  output: {port}" for port in summary.outputs]
    lines.append(f"  operators: {', '.join(f'{count} {kind}' for kind, count in summary.operators.items())}")
    return lines + [f"  {key}: {gist(value) if value else ''}" for key, value in summary.metadata.items()]


def _listing(report: "Inspection") -> list[str]:
    header = ("name", "role", "shape", "dtype", "payload", "stored", "min", "max", "mean", "std")
    rows = []
    for row in report.tensors:
        sizes = f"{row.payload_bytes:,}", f"{row.stored_bytes:,}"
        statistics = [figure(value, ".4g") for value in (row.min, row.max, row.mean, row.std)]
        rows.append((row.name, row.role, list(row.shape), row.dtype, *sizes, *statistics))
    lines = [f"{report.path}: {report.format}", table(header, rows, right=range(4, 10))]
    lines += [f"{row.name} = {row.values}" for row in report.tensors if row.values is not None]
    totals = report.totals
    lines.append(
        f"{totals.tensors:,} tensors, {totals.values:,} values, "
        f"{totals.payload_bytes:,} payload and {totals.stored_bytes:,} stored bytes"
    )
    if report.onnx:
        lines += _onnx_lines(report.onnx)
    if network := report.architecture:
        width, height = network.size
        lines.append(
            f"Fits {network.name}: {network.classes} classes, {network.flops / 1e9:.2f} GFLOP at {width}x{height}"
        )
        if network.family:
            lines.append(f"  family: {network.family}")
        for head in network.heads:
            decoding = f"anchors {list(map(list, head.anchors))}" if head.anchors else f"a {head.kind} head"
            lines.append(f"  stride {head.stride}: {decoding}")
        if network.unread_layers:
            lines.append(f"  unread layers: {some(network.unread_layers)}")
    for name, value in (report.settings or {}).items():
        lines.append(f"{name}: {some(value, 10) if isinstance(value, list) else value}")
    return lines + report.notes


def _differences(report: "CheckpointDiff", first: str, second: str) -> list[str]:
    rows = [(change.name, change.detail) for change in report.changed]
    rows += [(name, f"only in {first}") for name in report.only_in_first]
    rows += [(name, f"only in {second}") for name in report.only_in_second]
    summary = f"{report.same} tensors are identical; {len(rows)} differ."
    return [table(("name", "difference"), sorted(rows)), summary] if rows else [summary]


def command(
    path: flags.Checkpoint,
    arch: flags.Arch = None,
    values: Annotated[bool, option("--values", None, "Print every value too.")] = False,
    diff: Annotated[str | None, option("--diff", "PATH", "Show what differs in this other checkpoint.")] = None,
    log_file: Annotated[str | None, option("--log", "FILE", "Also write the listing to this file.")] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """List a checkpoint's tensors and problems, when `freeze` refuses it."""
    from yolotiny.files.outputs import OutputFile
    from yolotiny.files.private_paths import without_private_folders
    from yolotiny.files.text import printable
    from yolotiny.tasks.inspect import inspect, protect_checkpoints

    listing = None
    if log_file:
        protect_checkpoints(log_file, path, diff)
        listing = OutputFile(log_file, overwrite, "--log", _LISTING_START).checked(path, diff, arch)
    report: CheckpointDiff | Inspection
    if diff:
        report = inspect(path, arch=arch, diff=diff)
        lines = _differences(report, path, diff)
    else:
        report = inspect(path, arch=arch, values=values)
        lines = _listing(report)
    text = printable(json.dumps(report.to_json(), allow_nan=False) if as_json else "\n".join(lines))
    if listing:
        problems = [] if as_json else [f"problem: {problem}" for problem in report.problems]
        listing.write(without_private_folders("\n".join([text, *problems, ""])))
    print(text)
    if report.problems:
        raise YolotinyError("\n".join(report.problems))
