import os
from typing import Annotated

import typer

from yolotiny.cli import flags
from yolotiny.cli.config import VerifyConfig
from yolotiny.cli.flags import option
from yolotiny.cli.output import checks_table, print_json
from yolotiny.errors import CheckFailedError, YolotinyError

_GATES = "Further checks"
_REPORTS = "Reports"


def command(
    bundle: flags.Bundle,
    weights: Annotated[
        str | None, option("--weights", "PATH", "The checkpoint that it must equal bit for bit.", _GATES)
    ] = None,
    data: flags.Data = None,
    images: flags.Images = None,
    split: flags.Split = None,
    min_ap50: flags.MinAp50 = None,
    min_ap: flags.MinAp = None,
    min_class_recall: flags.MinClassRecall = None,
    min_recall: flags.MinRecall = None,
    min_precision: flags.MinPrecision = None,
    candidate: Annotated[
        str | None,
        option("--candidate", "PATH", "An export folder or a converted file that must be this model.", _GATES),
    ] = None,
    baseline: Annotated[
        str | None, option("--baseline", "PATH", "A bundle or another detector that it must not fall behind.", _GATES)
    ] = None,
    max_drop: Annotated[
        float, option("--max-drop", "X", "The allowed drop in AP50, for --baseline and --candidate.", _GATES)
    ] = 0.01,
    max_ap_drop: flags.MaxApDrop = None,
    max_class_drop: Annotated[
        float | None, option("--max-class-drop", "X", "The allowed drop in any class's AP50; by default 0.1.", _GATES)
    ] = None,
    max_size_mb: Annotated[
        float | None, option("--max-size-mb", "MB", "The largest allowed size of the model.", _GATES)
    ] = None,
    max_latency_ms: Annotated[
        float | None, option("--max-latency-ms", "MS", "The longest allowed median time for an image.", _GATES)
    ] = None,
    require: Annotated[
        list[str] | None, option("--require", "BACKEND", "Fail if this backend is skipped.", _GATES)
    ] = None,
    device: Annotated[str, option("--device", "DEVICE", "cpu; cuda:N or webgpu runs the GPU too.", _GATES)] = "cpu",
    junit: Annotated[str | None, option("--junit", "FILE", "Write JUnit XML.", _REPORTS)] = None,
    markdown: Annotated[str | None, option("--markdown", "FILE", "Write a Markdown table.", _REPORTS)] = None,
    config: VerifyConfig = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Pass or fail a bundle and its export, as a gate for CI.

    It also checks any Paddle inference model against its own graph.
    """
    from yolotiny.arguments import call_with
    from yolotiny.files.outputs import OutputFile
    from yolotiny.tasks.inspect import protect_checkpoints
    from yolotiny.tasks.verify import verify
    from yolotiny.verifying.reports import SIGNATURE

    if junit and markdown and os.path.realpath(junit) == os.path.realpath(markdown):
        raise YolotinyError(f"--junit and --markdown both name {junit}. Give each its own file.")
    files = {}
    for flag, target in {"--junit": junit, "--markdown": markdown}.items():
        if target:
            protect_checkpoints(target, bundle, weights, baseline)
            inputs = (bundle, baseline, data, images, candidate, config)
            files[flag] = OutputFile(target, overwrite, flag, SIGNATURE).checked(*inputs)
    report = call_with(verify, locals())
    if junit:
        files["--junit"].write(report.to_junit())
    if markdown:
        files["--markdown"].write(report.to_markdown())
    if as_json:
        print_json(report.to_json())
    else:
        print(checks_table(report.checks))
        print(report.summary)
    if not report.passed:
        raise typer.Exit(CheckFailedError.exit_status)
