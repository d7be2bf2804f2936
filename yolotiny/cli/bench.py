from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import figure, print_json, table


def command(
    bundle: flags.Bundle,
    images: Annotated[str | None, option("--images", "DIR", "Pictures to time; by default the demo's.")] = None,
    runs: Annotated[int, option("--runs", "N", "Images to time for each row.")] = 100,
    backend: Annotated[str | None, option("--backend", "NAME", "Only this backend.", flags.RUNNING)] = None,
    device: flags.Device = "cpu",
    precision: Annotated[str | None, option("--precision", "NAME", "Only this precision.", flags.RUNNING)] = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Time each backend and kept precision: latency, throughput, stages, cold start and memory."""
    from yolotiny.measuring.timing import STAGES, bench

    report = bench(bundle, images, runs, backend, device, precision, threads)
    if as_json:
        print_json(report)
        return
    header = ("backend", "precision", "median ms", "p99 ms", "images/s", *STAGES, "cold start s", "MB")
    rows = (
        (
            *(row["backend"], row["precision"]),
            *(figure(row[key], ".1f") for key in ("median_ms", "p99_ms", "images_per_second")),
            *(figure(row["stages_ms"][stage], ".2f") for stage in STAGES),
            *(figure(row["cold_start_s"], ".2f"), figure(row["memory_mb"], ".0f")),
        )
        for row in report["rows"]
    )
    print(report["machine"], table(header, rows, right=range(2, len(header))), sep="\n")
