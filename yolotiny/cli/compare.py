from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json, table

if TYPE_CHECKING:
    from yolotiny.tasks.compare import ChangedFigure, Counts

_IMAGES_SHOWN = 5
_VERDICTS = {
    "better": "{new} is better than {old}",
    "worse": "{new} is worse than {old}",
    "unclear": "the difference between {old} and {new} may be chance",
}


def _row(name: str, figure: "ChangedFigure") -> list[str]:
    low, high = figure["interval"]
    return [
        name,
        f"{figure['old']:.3f}",
        f"{figure['new']:.3f}",
        f"{figure['change']:+.3f}",
        f"{low:+.3f} to {high:+.3f}",
    ]


def _mistakes(counts: "Counts") -> str:
    return f"{counts['misses']} missed, {counts['false']} false"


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
    """Say whether a new detector is better than an old one, worse, or too close to tell."""
    from yolotiny.arguments import call_with
    from yolotiny.files.text import printable
    from yolotiny.tasks.compare import compare

    result = call_with(compare, locals())
    if as_json:
        print_json(asdict(result))
        return
    rows = [_row(f"AP50 of {label}", figure) for label, figure in result.per_class.items()]
    rows += [_row("AP50", result.ap50), _row("AP", result.ap)]
    print(table(("figure", "old", "new", "change", "95% interval"), rows, right=(1, 2, 3, 4)))
    if result.images:
        changed = [
            (one["image"], "better" if one["change"] > 0 else "worse", _mistakes(one["old"]), _mistakes(one["new"]))
            for one in result.images[:_IMAGES_SHOWN]
        ]
        print("\n" + table(("changed most", "", "old", "new"), changed))
    words = _VERDICTS[result.verdict].format(old=old, new=new)
    print(printable(f"\nVerdict: {result.verdict}. On {result.image_count} images, {words}."))
