import json
from collections import Counter
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.parsers import LOCAL_RAY
from yolotiny.cli.process import prepare_to_predict, settle_for_more_results
from yolotiny.errors import YolotinyError, log

_MANY = "Large jobs"
_MOST_LISTED = 20


if TYPE_CHECKING:
    from yolotiny.predicting.results.formats import Row


def _summary(row: "Row") -> str:
    counts = Counter(found["label"] for found in row["detections"])
    place = row["source"] + (f" frame {row['frame']}" if "frame" in row else "")
    return f"{place}: " + (", ".join(f"{count} {label}" for label, count in counts.items()) or "nothing")


def _show(row: "Row", as_json: bool, listed: bool) -> None:
    from yolotiny.files.text import printable

    if "error" in row:
        log.error("%s", row["error"])
    if as_json:
        print(json.dumps(row), flush=True)
    elif listed and "error" not in row:
        print(printable(_summary(row)), flush=True)


def command(
    bundle: flags.AnyModel,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Images, folders, globs, videos, camera:N, URLs or demo.")
    ],
    score: flags.Score = None,
    nms: flags.Nms = None,
    max_boxes: flags.MaxBoxes = None,
    classes: Annotated[list[str] | None, option("--classes", "A,B", "Report only these classes.")] = None,
    class_score: flags.ClassScore = None,
    agnostic: Annotated[
        bool, option("--agnostic", None, "Let boxes of different classes suppress each other.")
    ] = False,
    tile: Annotated[int | None, option("--tile", "PIXELS", "Cut images into tiles, to find small objects.")] = None,
    out: Annotated[str | None, option("--out", "DIR", "Write detections.jsonl and each --format here.")] = None,
    formats: Annotated[
        list[str] | None,
        option(
            "--format",
            "NAME",
            "images (the default), jsonl, csv, coco, coco-dataset, yolo, voc, crops or parquet.",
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
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Detect objects in images, videos or a camera. For HTTP, see `serve`."""
    prepare_to_predict()
    from yolotiny.predicting.job import Job
    from yolotiny.predicting.opening import EngineChoices
    from yolotiny.predicting.query import Query
    from yolotiny.tasks.on_the_way import runnable_or_frozen
    from yolotiny.tasks.predict import local_rows

    opened = runnable_or_frozen(bundle)
    query = Query.of(opened.spec, score, nms, max_boxes, classes or None, class_score, agnostic, tile)
    choices = EngineChoices(backend, device, precision, threads, reduced_decode)
    if ray and out and not formats:
        formats = ["jsonl"]
    with Job.planned(opened, query, sources, out, formats or (), shard, resume=resume, overwrite=overwrite) as job:
        if ray:
            from yolotiny.cluster.batch import ray_rows

            rows = ray_rows(job, choices, None if ray == LOCAL_RAY else ray, actors)
        else:
            rows = local_rows(job, choices, frames, every)
        try:
            with closing(job.record(rows)) as recorded:
                for number, row in enumerate(recorded):
                    _show(row, as_json, listed=out is None or len(job.sources) <= _MOST_LISTED)
                    if not number:
                        settle_for_more_results()
        except KeyboardInterrupt:
            log.info("Stopped early. %s", job.tally)
            raise
    if out:
        log.info("Wrote %s", out)
    log.info("%s", job.tally)
    if job.earlier.failed:
        log.info("%d of the sources could not be read before --resume.", len(job.earlier.failed))
    if job.failures:
        raise Exit(YolotinyError.exit_status)
