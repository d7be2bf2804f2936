from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, print_json, table
from yolotiny.errors import some

if TYPE_CHECKING:
    from yolotiny.tasks.evaluate import ClassFigures, Confusion, Point


def _row(label: str, figures: "ClassFigures") -> list[object]:
    shipped = figures["at_threshold"]
    best = figures["best_threshold"]
    values: list[float | None] = [None] * 7
    if shipped and best:
        values = [
            figures["ap"],
            figures["ap50"],
            shipped["precision"],
            shipped["recall"],
            shipped["f1"],
            best["score"],
            best["f1"],
        ]
    return [label, figures["boxes"], *map(figure, values)]


def _point(words: str, point: "Point") -> str:
    figures = f"precision {point['precision']:.3f}, recall {point['recall']:.3f}, F1 {point['f1']:.3f}"
    return f"{words} {point['score']:.3g}: {figures}"


def _confusions(confusion: "Confusion") -> list[str]:
    """Describe each pair of classes that was confused, the most frequent first."""
    labels = confusion["labels"][:-1]
    pairs = [
        (count, f"{true} taken for {detected} ({count})")
        for true, row in zip(labels, confusion["matrix"], strict=False)
        for detected, count in zip(labels, row, strict=False)
        if count and true != detected
    ]
    return [text for _, text in sorted(pairs, reverse=True)]


def command(
    bundle: flags.Bundle,
    data: flags.RequiredData,
    images: flags.DataImages = None,
    split: flags.Split = None,
    score: Annotated[float, option("--score", "X", "Count boxes that score above this.")] = 0.005,
    nms: flags.Nms = None,
    max_boxes: Annotated[int, option("--max-boxes", "N", "The most boxes to count for an image.")] = 100,
    report: Annotated[str | None, option("--report", "HTML", "Write a page with curves and the worst images.")] = None,
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    as_json: flags.Json = False,
) -> None:
    """Measure AP, precision and recall on labelled pictures, and find the best score."""
    from yolotiny.support.text import printable
    from yolotiny.tasks.evaluate import evaluate

    result = evaluate(
        bundle,
        data,
        images=images,
        split=split,
        backend=backend,
        device=device,
        precision=precision,
        score=score,
        nms=nms,
        max_boxes=max_boxes,
        report=report,
    )
    if as_json:
        print_json(asdict(result))
        return
    header = ("class", "boxes", "AP", "AP50", "precision", "recall", "F1", "best score", "F1 there")
    print(table(header, (_row(*entry) for entry in result.per_class.items()), right=range(1, len(header))))
    if confused := _confusions(result.confusion):
        print(printable(f"Most often confused: {some(confused, 3)}"))
    print(_point("At the bundle's score of", result.at_threshold))
    print(_point("The best F1 is at a score of", result.best_threshold))
    print(
        f"AP {result.ap:.3f}, AP50 {result.ap50:.3f} on {result.images} images ({result.backend}, {result.precision})"
    )
