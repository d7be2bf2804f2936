from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, print_json, table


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
    """Measure COCO AP and AP50 on labelled pictures."""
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
    rows = ((label, row["boxes"], figure(row["ap"]), figure(row["ap50"])) for label, row in result.per_class.items())
    print(table(("class", "boxes", "AP", "AP50"), rows, right=(1, 2, 3)))
    print(
        f"AP {result.ap:.3f}, AP50 {result.ap50:.3f} on {result.images} images ({result.backend}, {result.precision})"
    )
