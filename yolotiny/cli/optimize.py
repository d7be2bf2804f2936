from dataclasses import asdict

from yolotiny.cli import flags
from yolotiny.cli.output import figure, print_json, table


def command(
    bundle: flags.Bundle,
    data: flags.Data = None,
    images: flags.Footage = None,
    split: flags.Split = None,
    max_drop: flags.MaxDrop = None,
    max_ap_drop: flags.MaxApDrop = None,
    backend: flags.Backend = "auto",
    device: flags.Device = "cpu",
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
) -> None:
    """Quantize a bundle for `predict` and `serve`. `export` does its own.

    It also tries trimmed padding and reduced JPEG decoding. The results are stored in the bundle.
    """
    from yolotiny.arguments import call_with
    from yolotiny.tasks.optimize import optimize

    trials = call_with(optimize, locals())
    if as_json:
        print_json([asdict(trial) for trial in trials])
        return
    rows = []
    for trial in trials:
        figures = figure(trial.ap50), figure(trial.drop, "+.4f"), figure(trial.images_per_second, ".0f")
        rows.append((trial.precision, *figures, "yes" if trial.kept else "no", trial.detail))
    print(table(("number format", "AP50", "drop", "images/s", "kept", ""), rows, right=(1, 2, 3)))
