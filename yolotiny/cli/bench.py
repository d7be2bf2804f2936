from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, print_json, table

# The milliseconds of each, in the order of `stages_ms`.
_STAGES = ("decoding", "preprocessing", "network", "post-processing")


def command(
    bundle: flags.Runnable,
    images: Annotated[str | None, option("--images", "DIR", "Images to time; by default the demo's.")] = None,
    runs: Annotated[int, option("--runs", "N", "Images to time for each row.")] = 100,
    backend: Annotated[str | None, option("--backend", "NAME", "Only this backend.", flags.RUNNING)] = None,
    device: flags.Device = "cpu",
    precision: Annotated[
        str | None, option(flags.NUMBER_FORMAT, "NAME", "Only this number format.", flags.RUNNING)
    ] = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Measure speed and memory on each backend. For accuracy, see `eval`."""
    from yolotiny.arguments import call_with
    from yolotiny.tasks.bench import bench

    report = call_with(bench, locals())
    if as_json:
        print_json(asdict(report))
        return
    header = ("backend", "number format", "median ms", "p99 ms", "images/s", *_STAGES, "cold start s", "MB")
    rows = []
    for row in report.rows:
        speeds = [figure(value, ".1f") for value in (row.median_ms, row.p99_ms, row.images_per_second)]
        times = [figure(value, ".2f") for value in (*row.stages_ms.values(), row.cold_start_s)]
        rows.append((row.backend, row.precision, *speeds, *times, figure(row.memory_mb, ".0f")))
    print(report.machine, table(header, rows, right=range(2, len(header))), sep="\n")
