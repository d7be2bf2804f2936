import json
from collections import Counter
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit
from typer.core import TyperCommand

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.process import prepare_to_predict
from yolotiny.errors import YolotinyError, log

_MANY = "Large jobs"
_LOCAL = "local"
_MOST_LISTED = 20


if TYPE_CHECKING:
    from yolotiny.predicting.results import Row


class Command(TyperCommand):
    """Typer has no flag whose value is optional, so a bare `--ray` is given its default here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_address(word: str) -> bool:
            return word in ("auto", _LOCAL) or (":" in word and word.rpartition(":")[2].isdecimal())

        pairs = zip(args, [*args[1:], ""], strict=False)
        return super().parse_args(
            ctx, [f"--ray={_LOCAL}" if w == "--ray" and not is_address(n) else w for w, n in pairs]
        )


def _summary(row: "Row") -> str:
    counts = Counter(found["label"] for found in row["detections"])
    place = row["source"] + (f" frame {row['frame']}" if "frame" in row else "")
    return f"{place}: " + (", ".join(f"{count} {label}" for label, count in counts.items()) or "nothing")


def _show(row: "Row", as_json: bool, listed: bool) -> None:
    from yolotiny.support.text import printable

    if "error" in row:
        log.error("%s", row["error"])
    if as_json:
        print(json.dumps(row), flush=True)
    elif listed and "error" not in row:
        print(printable(_summary(row)), flush=True)


def command(
    bundle: flags.Runnable,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Images, folders, globs, videos, camera:N, stream URLs or demo.")
    ],
    score: flags.Score = None,
    nms: flags.Nms = None,
    max_boxes: flags.MaxBoxes = None,
    classes: Annotated[list[str] | None, option("--classes", "A,B", "Report only these classes.")] = None,
    class_score: flags.ClassScore = None,
    agnostic: Annotated[
        bool, option("--agnostic", None, "Let boxes of different classes suppress each other.")
    ] = False,
    tile: Annotated[int | None, option("--tile", "PIXELS", "Cut pictures into tiles, to find small objects.")] = None,
    out: Annotated[str | None, option("--out", "DIR", "Write detections.jsonl and each --format here.")] = None,
    formats: Annotated[
        list[str] | None,
        option(
            "--format", "NAME", "pictures (the default without --ray), jsonl, csv, coco, yolo, voc, crops or parquet."
        ),
    ] = None,
    frames: Annotated[
        int | None, option("--frames", "N", "Stop each video or camera after this many frames.", min=1)
    ] = None,
    every: Annotated[int, option("--every", "N", "Take every Nth frame of a video.", min=1)] = 1,
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    threads: flags.Threads = None,
    reduced_decode: Annotated[
        bool, option("--reduced-decode", None, "Decode large JPEGs at a fraction of their size.", flags.RUNNING)
    ] = False,
    shard: Annotated[str | None, option("--shard", "I/N", "Take part I, from 0, of N stable parts.", _MANY)] = None,
    resume: Annotated[bool, option("--resume", None, "Skip what is already written in --out.", _MANY)] = False,
    ray: Annotated[
        str | None, option("--ray", "[ADDRESS]", "Run on this Ray cluster, or on a local one.", _MANY)
    ] = None,
    actors: Annotated[
        int | None, option("--actors", "N", "Ray actors; by default as many as fit.", _MANY, min=1)
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Detect objects in images, videos or a camera."""
    from yolotiny.predicting.engine import EngineChoices
    from yolotiny.predicting.opening import open_runnable
    from yolotiny.predicting.query import Query
    from yolotiny.tasks.predict import Job, local_rows

    prepare_to_predict()
    opened = open_runnable(bundle)
    query = Query.of(opened.settings, score, nms, max_boxes, classes or None, class_score, agnostic, tile)
    choices = EngineChoices(backend, device, precision, threads, reduced_decode)
    if ray and out and not formats:
        formats = ["jsonl"]
    job = Job.plan(opened, query, sources, out, formats or (), shard, resume)
    if ray:
        from yolotiny.cluster.batch import ray_rows

        rows = ray_rows(job, choices, None if ray == _LOCAL else ray, actors)
    else:
        rows = local_rows(job, choices, frames, every)
    with closing(job.record(rows)) as recorded:
        for row in recorded:
            _show(row, as_json, listed=out is None or len(job.sources) <= _MOST_LISTED)
    if out:
        log.info("Wrote %s", out)
    if job.failures and (resume or len(job.sources) > 1):
        log.info("%d of the sources could not be read.", job.failures)
    if job.failures:
        raise Exit(YolotinyError.exit_status)
