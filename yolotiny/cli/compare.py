from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json, table

if TYPE_CHECKING:
    from yolotiny.tasks.compare import ChangedFigure, ChangedImage

_IMAGES_SHOWN = 5


def _row(name: str, figure: "ChangedFigure") -> list[str]:
    low, high = figure["interval"]
    return [
        name,
        f"{figure['old']:.3f}",
        f"{figure['new']:.3f}",
        f"{figure['change']:+.3f}",
        f"{low:+.3f} to {high:+.3f}",
    ]


def _changed(image: "ChangedImage") -> list[str]:
    sides = [
        f"{counts['misses']} missed, {counts['false']} false" + ("" if fit is None else f", IoU {fit:.2f}")
        for counts, fit in zip((image["old"], image["new"]), image["fit"], strict=True)
    ]
    return [image["image"], "better" if image["change"] > 0 else "worse", *sides]


def command(
    old: Annotated[str, Argument(metavar="OLD", help=flags.ANY_DETECTOR)],
    new: Annotated[str, Argument(metavar="NEW", help="The same, for the detector that may replace it.")],
    data: flags.RequiredData,
    images: flags.DataImages = None,
    split: flags.Split = None,
    report: Annotated[str | None, option("--report", "HTML", "Write a page with old beside new.")] = None,
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Say whether a new detector beats an old one, where two `eval`s cannot."""
    from yolotiny.arguments import call_with
    from yolotiny.files.text import printable
    from yolotiny.tasks.compare import compare

    result = call_with(compare, locals())
    if as_json:
        print_json(asdict(result))
        return
    rows = [_row(f"AP50 of {label}", figure) for label, figure in result.per_class.items()]
    rows += [_row(name, figure) for name, figure in result.overall().items()]
    print(table(("figure", "old", "new", "change", "95% interval"), rows, right=(1, 2, 3, 4)))
    if result.images:
        print("\n" + table(("changed most", "", "old", "new"), map(_changed, result.images[:_IMAGES_SHOWN])))
    print(printable(f"\nVerdict: {result.verdict}. On {result.image_count} images, {result.summary}."))
    for reason in result.reasons:
        print(reason)
