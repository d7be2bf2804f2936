import json
from typing import Annotated, Any

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, table
from yolotiny.errors import YolotinyError, some

_STATISTICS = ("min", "max", "mean", "std")


def _listing(report: dict[str, Any]) -> list[str]:
    header = ("name", "role", "shape", "dtype", "payload", "stored", *_STATISTICS)
    rows = [
        (
            *(row[key] for key in header[:4]),
            *(f"{row[key]:,}" for key in ("payload_bytes", "stored_bytes")),
            *(figure(row[key], ".4g") for key in _STATISTICS),
        )
        for row in report["tensors"]
    ]
    lines = [f"{report['path']}: {report['format']}", table(header, rows, right=range(4, 10))]
    lines += [f"{row['name']} = {row['values']}" for row in report["tensors"] if "values" in row]
    lines.append(
        "{tensors:,} tensors, {values:,} values, {payload_bytes:,} payload and {stored_bytes:,} stored bytes".format(
            **report["totals"]
        )
    )
    if network := report["architecture"]:
        size = "{}x{}".format(*network["size"])
        lines.append(
            f"Fits {network['name']}: {network['classes']} classes, {network['flops'] / 1e9:.2f} GFLOP at {size}"
        )
        lines += [f"  stride {head['stride']}: anchors {head['anchors']}" for head in network["heads"]]
        lines += [f"  unread layers: {some(network['unread_layers'])}"] * bool(network["unread_layers"])
    lines += [
        f"{name}: {some(value, 10) if name == 'labels' else value}"
        for name, value in (report["settings"] or {}).items()
    ]
    return lines + report["notes"]


def _differences(report: dict[str, Any], first: str, second: str) -> list[str]:
    rows = [(entry["name"], entry["detail"]) for entry in report["changed"]]
    rows += [
        (name, f"only in {path}")
        for path, key in ((first, "only_in_first"), (second, "only_in_second"))
        for name in report[key]
    ]
    return [table(("name", "difference"), sorted(rows))] * bool(rows) + [
        f"{report['same']} tensors are identical; {len(rows)} differ."
    ]


def command(
    path: flags.Checkpoint,
    arch: flags.Arch = None,
    values: Annotated[bool, option("--values", None, "Print every value too.")] = False,
    diff: Annotated[str | None, option("--diff", "PATH", "Show what differs in this other checkpoint.")] = None,
    log_file: Annotated[str | None, option("--log", "FILE", "Also write the listing to this file.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List a checkpoint's tensors, the network it fits, and its problems."""
    from yolotiny.support.files import write_file
    from yolotiny.support.text import printable
    from yolotiny.tasks.inspect import compare_checkpoints, list_checkpoint, protect_checkpoints

    if log_file:
        protect_checkpoints(log_file, path, diff)
    report = compare_checkpoints(path, diff, arch) if diff else list_checkpoint(path, arch, values=values)
    lines = (
        [json.dumps(report, allow_nan=False)]
        if as_json
        else _differences(report, path, diff)
        if diff
        else _listing(report)
    )
    text = printable("\n".join(lines))
    if log_file:
        write_file(
            log_file, "\n".join([text, *(() if as_json else (f"problem: {one}" for one in report["problems"])), ""])
        )
    print(text)
    if report["problems"]:
        raise YolotinyError("\n".join(report["problems"]))
