from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json, table

_KEYS = "Choosing and renaming tensors"


def command(
    path: flags.Checkpoint,
    out: Annotated[str, option("--out", "FILE", "A .weights, .pdparams or .safetensors file, or a folder.")],
    to: Annotated[
        str | None, option("--to", "FORMAT", "darknet, pdparams, safetensors or folder, if --out does not say.")
    ] = None,
    arch: flags.Arch = None,
    select: Annotated[
        list[str] | None, option("--select", "PREFIX", "Keep only names that start with this.", _KEYS)
    ] = None,
    strip: Annotated[
        list[str] | None, option("--strip", "PREFIX", "Remove this from the start of names.", _KEYS)
    ] = None,
    drop: Annotated[
        list[str] | None, option("--drop", "PART", "Drop names with this dot-separated part.", _KEYS)
    ] = None,
    backbone: Annotated[bool, option("--backbone", None, "Leave out the heads and a classifier's fc.", _KEYS)] = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write a checkpoint for another trainer. To run a model, see `export`."""
    from yolotiny.arguments import call_with
    from yolotiny.tasks.convert import convert

    report = call_with(convert, locals())
    if as_json:
        print_json(asdict(report))
        return
    rows = [(old, f"renamed to {new}") for old, new in report.renamed.items()]
    rows += [(name, f"dropped: {reason}") for name, reason in report.dropped.items()]
    if rows:
        print(table(("name", "change"), rows))
    print(f"Wrote {report.tensors} tensors ({report.format}): {', '.join(report.written)}")
