import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, print_json, table
from yolotiny.errors import CheckFailedError, some

if TYPE_CHECKING:
    from yolotiny.tasks.evaluate import ClassFigures, Confusion, Evaluation, Point

_CUTOFF = "AP ignores boxes below this score; for a model, 0.005. To try a confidence threshold, use --threshold."


def _row(label: str, figures: "ClassFigures") -> list[object]:
    current = figures["at_threshold"]
    best = figures["best_threshold"]
    values: list[float | None] = [None] * 8
    if current and best:
        values = [
            figures["ap"],
            figures["ap50"],
            current["score"],
            current["precision"],
            current["recall"],
            current["f1"],
            best["score"],
            best["f1"],
        ]
    return [label, figures["boxes"], *map(figure, values)]


def _shares(point: "Point") -> str:
    return f"precision {point['precision']:.3f}, recall {point['recall']:.3f}, F1 {point['f1']:.3f}"


def _point(words: str, point: "Point") -> str:
    return f"{words} {point['score']:.3g}: {_shares(point)}"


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


def _threshold_line(result: "Evaluation", is_asked: bool) -> str:
    point = result.at_threshold
    scores = {figures["at_threshold"]["score"] for figures in result.per_class.values() if figures["at_threshold"]}
    if scores - {point["score"]}:
        return f"At each class's threshold: {_shares(point)}"
    is_bundles = not is_asked and result.backend != "stored"
    return _point("At the bundle's confidence threshold of" if is_bundles else "At a confidence threshold of", point)


def _show(result: "Evaluation", is_asked: bool) -> None:
    from yolotiny.files.text import printable

    header = ("class", "boxes", "AP", "AP50", "threshold", "precision", "recall", "F1", "best threshold", "F1 there")
    print(table(header, (_row(*entry) for entry in result.per_class.items()), right=range(1, len(header))))
    if confused := _confusions(result.confusion):
        print(printable(f"Most often confused: {some(confused, 3)}"))
    if suspects := [f"{Path(one['image']).name} ({one['kind']})" for one in result.suspect_labels]:
        print(printable(f"Suspect labels, which --report shows: {some(suspects, 3)}"))
    if result.unscored_classes:
        print(printable(f"Not scored, as the detector lacks these labelled classes: {some(result.unscored_classes)}"))
    print(_threshold_line(result, is_asked))
    print(_point("The best F1 is at a threshold of", result.best_threshold))
    ran_as = f"{result.backend}, {result.number_format}"
    print(f"AP {result.ap:.3f}, AP50 {result.ap50:.3f} on {result.images} images ({ran_as})")
    low, high = result.ap50_interval
    print(f"The 95% interval of AP50 is {low:.3f} to {high:.3f}.")
    by_size = {"small": result.ap_small, "medium": result.ap_medium, "large": result.ap_large}
    print("AP by the objects' size: " + ", ".join(f"{size} {ap:.3f}" for size, ap in by_size.items() if ap is not None))
    if result.stress:
        print("AP50 on copies: " + ", ".join(f"{one['name']} {one['ap50']:.3f}" for one in result.stress))
    if result.class_scores:
        words = [word for entry in result.class_scores for word in ("--class-score", entry)]
        print(printable(f"To store these thresholds in a bundle, freeze with: {shlex.join(words)}"))


def command(
    bundle: flags.Detector,
    data: flags.RequiredData,
    images: flags.DataImages = None,
    split: flags.Split = None,
    score: Annotated[float | None, option("--ap-cutoff --score", "X", _CUTOFF)] = None,
    nms: flags.Nms = None,
    max_boxes: Annotated[int, option("--max-boxes", "N", "The most boxes to count for an image and class.")] = 100,
    threshold: Annotated[
        float | None, option("--threshold", "X", "Give each class's figures at this confidence threshold.")
    ] = None,
    for_recall: Annotated[
        float | None, option("--for-recall", "X", "Find each class's confidence threshold for this recall.")
    ] = None,
    stress: Annotated[
        bool, option("--stress", None, "Also score darker, brighter, blurred, noisy and compressed copies.")
    ] = False,
    min_ap50: flags.MinAp50 = None,
    min_ap: flags.MinAp = None,
    min_class_recall: flags.MinClassRecall = None,
    min_recall: flags.MinRecall = None,
    min_precision: flags.MinPrecision = None,
    report: Annotated[str | None, option("--report", "HTML", "Write a report, as one web page.")] = None,
    outcomes: Annotated[
        str | None, option("--outcomes", "CSV", "Write a row for each true box and each detection.")
    ] = None,
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Show how accurate one detector is, and where it errs. `verify` only gates.

    It also helps to choose confidence thresholds, and finds labels that may be wrong.
    """
    from yolotiny.arguments import call_with
    from yolotiny.tasks.evaluate import evaluate

    result = call_with(evaluate, locals())
    if as_json:
        print_json(asdict(result))
    else:
        _show(result, is_asked=threshold is not None)
    if result.failed_checks:
        raise CheckFailedError("\n".join(["These checks failed:", *result.failed_checks]))
