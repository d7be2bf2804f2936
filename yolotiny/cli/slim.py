from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import checks_table, print_json

Out = Annotated[str, option("--out", "DIR", "The new bundle.")]
ValSplit = Annotated[
    str | None,
    option("--val-split", "NAME", "The split that gives the reported drop; by default a quarter is held out."),
]
Minutes = Annotated[
    float, option("--minutes", "N", "Search and distil for about that long on two cores; 0 only prunes.")
]


def command(
    bundle: flags.Bundle,
    out: Out,
    data: flags.Data = None,
    images: flags.Footage = None,
    split: flags.Split = None,
    val_split: ValSplit = None,
    max_drop: flags.MaxDrop = None,
    max_ap_drop: flags.MaxApDrop = None,
    minutes: Minutes = 12.0,
    seed: flags.Seed = 0,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Shrink and prune a bundle for your scene, when `optimize` is not enough."""
    from yolotiny.arguments import call_with
    from yolotiny.tasks.slim import slim

    result = call_with(slim, locals())
    if as_json:
        print_json(asdict(result))
        return
    width, height = result.size
    print(checks_table(result.checks))
    print(f"\nWrote {out}, with an input of {width}x{height}.")
    print(f"Computation: {result.flops_before / 1e9:.3g} GFLOPs before, {result.flops_after / 1e9:.3g} after.")
    print(f"The network runs {result.speedup:.1f} times as fast here.")
    print(f"AP50: {result.ap50_before:.4f} before, {result.ap50_after:.4f} after, by {result.measured_by}.")
    change = result.ap50_after - result.ap50_before
    print(f"The change is {change:+.3f} ± {result.uncertainty:.3f} (95% interval).")
    print("It is fitted to these images. Another scene needs another run.")
    print("Next, `yolotiny export --for DEVICE` or `yolotiny optimize` makes it faster with the rest of the budget.")
