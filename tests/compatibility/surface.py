"""Describe what programs can rely on: names, signatures, flags, JSON keys and routes.

Each `release-N.json` is this description, as that release gave it. Never regenerate one: a later release adds a file.
"""

import inspect
import shutil

import typer.main

import yolotiny
from tests.helpers import CHECKPOINTS, FLUID, IMAGES, SHAPES
from yolotiny.cli.main import build_app

COCO = SHAPES / "instances.json"


def _parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        described.append(f"{parameter.name} {parameter.kind.name.lower()} {default}")
    return described


def signatures():
    # Programs construct no other type.
    callable_names = [name for name in yolotiny.__all__ if name.islower() or name in ("Detections", "Predictor")]
    public = {name: getattr(yolotiny, name) for name in callable_names}
    for module in (yolotiny.boxes, yolotiny.grids, yolotiny.testing):
        for name in module.__all__:
            public[f"{module.__name__}.{name}"] = getattr(module, name)
    for name in ("__call__", "batch", "stream", "raw", "video", "close"):
        public[f"Predictor.{name}"] = getattr(yolotiny.Predictor, name)
    return {name: _parameters(value) for name, value in public.items()}


def flags():
    described = {}
    for name, command in typer.main.get_command(build_app()).commands.items():
        described[name] = [
            f"{flag} {'required' if parameter.required else repr(parameter.default)}"
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        ]
    return described


def _key_paths(value, prefix=""):
    """Every key at any depth, with the JSON type of its value."""
    if isinstance(value, list):
        return {path for item in value for path in _key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, item in value.items():
        is_number = isinstance(item, int | float) and not isinstance(item, bool)
        paths.add(f"{prefix}{key} {'number' if is_number else type(item).__name__}")
        paths |= _key_paths(item, f"{prefix}{key}.")
    return paths


def json_keys(cli, folder):
    """Run each command with --json in `folder`."""
    bundle = folder / "bundle"
    one_epoch = ("--epochs", 1, "--size", 64, "--workers", 0)
    for name in ("a", "b"):
        shutil.copytree(SHAPES / "images", folder / "classes" / name)
    loose = folder / "loose"
    yolotiny.freeze("demo", loose, onnx_only=True, score=0.01)
    commands = {
        "freeze": ("--weights", "demo", "--end-to-end", "--out", bundle),
        "inspect": (bundle,),
        "inspect --diff": (CHECKPOINTS / "paddle-3.3/wrapped.pdparams", FLUID / "folder"),
        "convert": (FLUID / "folder", "--out", folder / "a.safetensors"),
        "verify": (bundle,),
        "eval": (bundle, "--data", COCO),
        "compare": (bundle, loose, "--data", COCO),
        "slim": (bundle, "--data", COCO, "--minutes", 0, "--max-drop", 0.3, "--out", folder / "slim"),
        "export": (bundle, "--to", "onnx", "--out", folder / "export"),
        "diagnose": (bundle, "--images", SHAPES / "images"),
        "predict": (bundle, IMAGES[0]),
        "bench": (bundle, "--backend", "opencv", "--runs", 1),
        "features": (bundle, IMAGES[0], "--out", folder / "features.png"),
        "deploy": (bundle, "--target", "triton", "--out", folder / "triton"),
        "optimize": (bundle, "--data", COCO, "--backend", "opencv"),
        "train": ("--data", COCO, "--weights", "demo", *one_epoch, "--out", folder / "run"),
        "pretrain": ("--data", folder / "classes", "--weights", "demo", *one_epoch, "--out", folder / "pretrained"),
    }
    described = {}
    for name, arguments in commands.items():
        words = name.split()
        if len(words) > 1:
            arguments = (arguments[0], words[1], arguments[1])
        described[name] = sorted(_key_paths(cli(words[0], *arguments, "--json").json))
    return described


def members(bundle):
    """The documented attributes of what the functions return."""
    predictor = yolotiny.Predictor(bundle)
    verdict = yolotiny.verify(bundle)
    results = {
        "Predictor": predictor,
        "Detections": predictor(IMAGES[0]),
        "verify": verdict,
        "verify.checks": verdict.checks[0],
        "evaluate": yolotiny.evaluate(bundle, COCO),
        "diagnose": yolotiny.diagnose(bundle, images=SHAPES / "images"),
        "optimize": yolotiny.optimize(bundle, data=COCO, backend="opencv")[0],
    }
    described = {name: [key for key in dir(value) if not key.startswith("_")] for name, value in results.items()}
    described["exported"] = yolotiny.__all__
    for name in yolotiny.__all__:
        if inspect.isclass(kind := getattr(yolotiny, name)) and not issubclass(kind, Exception):
            own = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())} - {*dir(dict), *dir(list)}
            described[f"type {name}"] = sorted(key for key in own if not key.startswith("_"))
    described["check names"] = [check.name for check in verdict.checks]
    return described
