from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import checks_table, print_json

Out = Annotated[str, option("--out", "DIR", "The new bundle.")]
ValSplit = Annotated[
    str | None, option("--val-split", "NAME", "The split to judge on; by default a quarter is held out.")
]
MaxDrop = Annotated[float, option("--max-drop", "X", "The AP50 that the new model may lose.")]
Minutes = Annotated[float, option("--minutes", "N", "The time for recovery by training; 0 only refits.")]


def command(
    bundle: flags.Bundle,
    out: Out,
    data: flags.Data = None,
    images: flags.Images = None,
    split: flags.Split = None,
    val_split: ValSplit = None,
    max_drop: MaxDrop = 0.01,
    max_ap_drop: flags.MaxApDrop = None,
    minutes: Minutes = 12.0,
    as_json: flags.Json = False,
) -> None:
    """Remove the channels that your task does not need, and write the faster model as a new bundle."""
    from yolotiny.tasks.slim import slim

    result = slim(
        bundle,
        out,
        data=data,
        images=images,
        split=split,
        val_split=val_split,
        max_drop=max_drop,
        max_ap_drop=max_ap_drop,
        minutes=minutes,
    )
    if as_json:
        print_json(asdict(result))
        return
    width, height = result.size
    print(checks_table(result.checks))
    print(f"\nWrote {out}, with an input of {width}x{height}.")
    print(f"Work: {result.flops_before / 1e9:.3g} GFLOPs before, {result.flops_after / 1e9:.3g} after.")
    print(f"The network runs {result.speedup:.1f} times as fast here.")
    print(f"AP50: {result.ap50_before:.4f} before, {result.ap50_after:.4f} after, by {result.judged_by}.")
    print(f"The drop is uncertain by {result.uncertainty:.3f} either way. Next: yolotiny optimize")
