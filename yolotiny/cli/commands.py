"""The commands of `yolotiny`, grouped by job, each with an example for its help."""

from collections.abc import Callable
from dataclasses import dataclass

from yolotiny.cli import (
    bench,
    compare,
    convert,
    deploy,
    diagnose,
    evaluate,
    export,
    features,
    freeze,
    inspect,
    optimize,
    predict,
    serve,
    slim,
    train,
    verify,
)
from yolotiny.cli.parsers import CommandParser, PredictParser


@dataclass(frozen=True)
class Command:
    name: str
    run: Callable[..., None]
    # What follows the command's name.
    arguments: str
    parser: type[CommandParser] = CommandParser

    @property
    def example(self) -> str:
        return f"yolotiny {self.name} {self.arguments}"


FREEZE = Command("freeze", freeze.command, "--weights demo --onnx --out bundle")

COMMANDS_BY_JOB = {
    "Import a model": [
        FREEZE,
        Command("diagnose", diagnose.command, "bundle --data val.json"),
        Command("inspect", inspect.command, "model.pdparams"),
        Command("convert", convert.command, "tiny.weights --out tiny.pdparams"),
    ],
    "Run it": [
        Command("predict", predict.command, "bundle photos --out results", PredictParser),
        Command("serve", serve.command, "bundle --port 8000"),
    ],
    "Check it and measure its accuracy": [
        Command("verify", verify.command, "bundle --data val.json --min-ap50 0.8"),
        Command("eval", evaluate.command, "bundle --data val.json --report eval.html"),
        Command("compare", compare.command, "old new --data val.json"),
    ],
    "Make it faster": [
        Command("optimize", optimize.command, "bundle --data val.json"),
        Command("slim", slim.command, "bundle --data train.json --out pruned"),
        Command("bench", bench.command, "bundle --images photos"),
    ],
    "Deploy it": [
        Command("export", export.command, "bundle --to ncnn --runner cpp --out pi"),
        Command("deploy", deploy.command, "bundle --target docker --out server"),
    ],
    "Train it": [
        Command("train", train.command, "--data train.json --out runs/first"),
        Command("pretrain", train.pretrain_command, "--data classes --out runs/backbone"),
        Command("features", features.command, "bundle photo.jpg --out features.png"),
    ],
}
