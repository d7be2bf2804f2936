"""The commands of `yolotiny`, grouped by job, each with an example for its help."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from yolotiny.cli.parsers import CommandParser, PredictParser


@dataclass(frozen=True)
class Command:
    name: str
    # What follows the command's name.
    arguments: str
    parser: type[CommandParser] = CommandParser

    @property
    def run(self) -> Callable[..., None]:
        """The function whose parameters are the flags. Only the command that is called is ever imported."""
        module, function = _ELSEWHERE.get(self.name, (self.name, "command"))
        run: Callable[..., None] = getattr(import_module(f"yolotiny.cli.{module}"), function)
        return run

    @property
    def example(self) -> str:
        return f"yolotiny {self.name} {self.arguments}"


_ELSEWHERE = {"eval": ("evaluate", "command"), "pretrain": ("train", "pretrain_command")}
FREEZE = Command("freeze", "--weights demo --onnx --out bundle")

COMMANDS_BY_JOB = {
    "The three steps": [
        FREEZE,
        Command("export", "bundle --for pc --data val.json --out fast"),
        Command("verify", "bundle --candidate fast --data val.json --min-ap50 0.8"),
    ],
    "Run it": [
        Command("predict", "bundle photos --out results", PredictParser),
        Command("serve", "bundle --port 8000"),
        Command("deploy", "bundle --target docker --out server"),
    ],
    "Measure it": [
        Command("eval", "bundle --data val.json --report eval.html"),
        Command("compare", "old new --data val.json"),
        Command("bench", "bundle --images photos"),
    ],
    "Make a bundle faster": [
        Command("optimize", "bundle --data val.json"),
        Command("slim", "bundle --data train.json --out pruned"),
    ],
    "Find what is wrong": [
        Command("inspect", "model.pdparams"),
        Command("diagnose", "bundle --data val.json"),
        Command("features", "bundle photo.jpg --out features.png"),
    ],
    "Train it": [
        Command("train", "--data train.json --out runs/first"),
        Command("pretrain", "--data classes --out runs/backbone"),
        Command("convert", "tiny.weights --out tiny.pdparams"),
    ],
}
COMMANDS = {command.name: command for commands in COMMANDS_BY_JOB.values() for command in commands}
