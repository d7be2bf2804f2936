import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

import yolotiny
from tests.helpers import SHAPES, python
from tests.isolation import isolated, needs_namespace
from yolotiny import read_checkpoint

COCO = SHAPES / "instances.json"
QUICK = ("--data", COCO, "--size", 128, "--workers", 0)


def history(run):
    with (run / "history.csv").open() as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def test_three_epochs_from_the_demo_keep_its_accuracy(cli, tmp_path):
    outcome = cli(
        "train", "--data", COCO, "--weights", "demo", "--epochs", 3, "--out", tmp_path / "run", "--workers", 0
    )
    assert "epoch 3/3" in outcome.err
    yolotiny.freeze(tmp_path / "run", tmp_path / "b", onnx_only=True)
    result = yolotiny.evaluate(tmp_path / "b", COCO)
    assert result.ap50 > 0.8
    assert result.ap == pytest.approx(history(tmp_path / "run")[-1]["ap"], abs=1e-3)
    assert cv2.imread(str(tmp_path / "run/history.png")) is not None


def test_a_rectangular_bgr_run_learns_and_records_its_settings(cli, tmp_path):
    spec = ("--size", "192x96", "--channels", "bgr", "--normalize", "imagenet", "--resize", "stretch")
    cli(
        "train",
        "--data",
        COCO,
        "--weights",
        "demo",
        *spec,
        "--epochs",
        25,
        "--lr",
        0.004,
        "--no-augment",
        "--workers",
        0,
        "--out",
        tmp_path / "run",
    )
    manifest = yolotiny.freeze(tmp_path / "run", tmp_path / "b", onnx_only=True)
    assert manifest["preprocessing"] == {
        "interpolation": "linear",
        "mean": [123.675, 116.28, 103.53],
        "std": [58.395, 57.12, 57.375],
        "width": 192,
        "height": 96,
        "resize": "stretch",
        "normalize": "imagenet",
        "channels": "bgr",
        "padding": 128,
    }
    rows = history(tmp_path / "run")
    assert yolotiny.evaluate(tmp_path / "b", COCO).ap50 == pytest.approx(rows[-1]["ap50"], abs=1e-3)
    assert rows[-1]["ap50"] > max(0.85, rows[0]["ap50"])


def test_any_architecture_from_scratch(cli, everything, tmp_path):
    assert (
        cli(
            "train",
            *QUICK,
            "--arch",
            everything.with_suffix(".cfg"),
            "--epochs",
            4,
            "--lr",
            0.01,
            "--no-augment",
            "--out",
            tmp_path / "run",
        ).status
        == 0
    )
    assert history(tmp_path / "run")[-1]["loss"] < history(tmp_path / "run")[0]["loss"]
    assert yolotiny.freeze(tmp_path / "run", tmp_path / "b", onnx_only=True)["labels"] == [
        "circle",
        "square",
        "triangle",
    ]


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    arguments = ["-m", "yolotiny", "train", "--data", COCO, "--weights", "demo", "--size", 128, "--epochs", 6, "--out"]
    assert python(*arguments, tmp_path / "whole", "--workers", 0).returncode == 0
    with subprocess.Popen(
        [sys.executable, *map(str, arguments), tmp_path / "cut"], stderr=subprocess.DEVNULL, start_new_session=True
    ) as child:
        while not (tmp_path / "cut/history.csv").exists() and child.poll() is None:
            time.sleep(0.02)
        os.killpg(child.pid, signal.SIGKILL)
    assert len(history(tmp_path / "cut")) < 6
    assert python("-m", "yolotiny", "train", "--resume", "--out", tmp_path / "cut").returncode == 0
    whole, resumed = (read_checkpoint(tmp_path / name / "last.safetensors") for name in ("whole", "cut"))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)
    assert history(tmp_path / "whole") == history(tmp_path / "cut")
    assert (
        len({json.dumps(json.loads((tmp_path / name / "run.json").read_text())["best"]) for name in ("whole", "cut")})
        == 1
    )


@needs_namespace
def test_two_ranks_see_every_image_once_and_end_equal(tmp_path, arrays):
    launch = (
        "-m",
        "paddle.distributed.launch",
        "--nproc_per_node",
        2,
        "--host",
        "127.0.0.1",
        "--log_dir",
        tmp_path / "logs",
    )
    isolated(*launch, Path(__file__).with_name("rank_scenario.py"), COCO, tmp_path)
    seen = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    for epoch in ("0", "1"):
        assert (len(seen[0][epoch]), len(seen[1][epoch]), len({*seen[0][epoch], *seen[1][epoch]})) == (12, 11, 23)
    first, second = (np.load(tmp_path / f"rank{rank}.npz") for rank in (0, 1))
    assert all(
        np.array_equal(first[name], second[name]) and not np.array_equal(first[name], arrays[name]) for name in first
    )


def test_a_new_class_widens_the_heads_and_frozen_layers_stay(cli, arrays, tmp_path):
    outcome = cli(
        "train",
        *QUICK,
        "--weights",
        "demo",
        "--labels",
        "circle,square,triangle,star",
        "--freeze",
        3,
        "--epochs",
        1,
        "--out",
        tmp_path / "run",
    )
    assert "Only the boxes keep their weights" in outcome.err
    trained = read_checkpoint(tmp_path / "run")
    assert trained["conv2d_11.b_0"].shape == (27,)
    unchanged = [
        np.array_equal(trained[name], arrays[name])
        for name in ("conv2d_2.w_0", "batch_norm_2.w_1", "conv2d_3.w_0", "batch_norm_3.w_1")
    ]
    assert unchanged == [True, True, False, False]


def test_only_kernels_get_weight_decay(cli, tmp_path):
    for decay in (0, 1):
        cli(
            "train",
            *QUICK,
            "--weights",
            "demo",
            "--epochs",
            1,
            "--batch",
            24,
            "--weight-decay",
            decay,
            "--out",
            tmp_path / str(decay),
        )
    plain, decayed = (read_checkpoint(tmp_path / name) for name in "01")
    names = [name for name in plain if not name.startswith("optimizer")]
    assert {name for name in names if not np.array_equal(plain[name], decayed[name])} == {
        name for name in names if plain[name].ndim == 4
    }


@pytest.mark.parametrize(("mode", "pick"), [("auto", min), ("max", max)])
def test_best_only_with_a_template(cli, tmp_path, mode, pick):
    cli(
        "train",
        *QUICK,
        "--weights",
        "demo",
        "--epochs",
        3,
        "--monitor",
        "loss",
        "--mode",
        mode,
        "--name",
        "e{epoch}",
        "--weights-only",
        "--out",
        tmp_path / "run",
    )
    best = f"e{pick(history(tmp_path / 'run'), key=lambda row: row['loss'])['epoch']:.0f}.safetensors"
    assert sorted(path.name for path in (tmp_path / "run").glob("*.safetensors")) == [best, "last.safetensors"]
    assert len(read_checkpoint(tmp_path / "run")) == 59


def test_every_n_epochs_and_lost_boxes(cli, tmp_path):
    outcome = cli(
        "train",
        *QUICK,
        "--weights",
        "demo",
        "--epochs",
        4,
        "--save-every",
        2,
        "--max-boxes",
        1,
        "--out",
        tmp_path / "run",
    )
    assert sorted(path.stem for path in (tmp_path / "run").glob("epoch*")) == ["epoch-002", "epoch-004"]
    assert outcome.err.count("Raise --max-boxes") == 1
    cli("train", *QUICK, "--out", tmp_path / "run").refused("--resume")
    cli("train", "--resume", "--epochs", 9, "--out", tmp_path / "run").refused("epochs=4")


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--name", "../{x}"),
        ("--monitor", "f1"),
        ("--freeze", "99"),
        ("--restarts", "5"),
        ("--device", "cuda:99"),
        ("--epochs", "0"),
    ],
)
def test_unusable_options_are_refused_before_anything_is_written(cli, tmp_path, flag, value):
    cli("train", *QUICK, "--weights", "demo", flag, value, "--out", tmp_path / "run").refused(value)
    assert not (tmp_path / "run").exists()


def test_a_bad_image_in_a_worker_is_one_clear_error(tmp_path):
    folder = shutil.copytree(SHAPES / "images", tmp_path / "images")
    os.truncate(folder / "05.jpg", 2000)
    child = python(
        "-m",
        "yolotiny",
        "train",
        "--data",
        COCO,
        "--images",
        folder,
        "--weights",
        "demo",
        "--workers",
        2,
        "--out",
        tmp_path / "run",
    )
    assert (child.returncode, "05.jpg is truncated" in child.stderr, "Traceback" in child.stderr) == (2, True, False)


def test_preview_draws_and_does_not_train(cli, tmp_path):
    assert cli("train", *QUICK, "--preview", tmp_path / "p.png", "--out", tmp_path / "run").status == 0
    assert cv2.imread(str(tmp_path / "p.png")).shape[:2] == (2 * 132 + 4, 4 * 132 + 4)
    assert not (tmp_path / "run").exists()


def test_pretrain_then_convert_then_train(cli, everything, tmp_path):
    rng = np.random.default_rng(0)
    for name, axis in (("across", 0), ("down", 1)):
        (tmp_path / "classes" / name).mkdir(parents=True)
        for number in range(16):
            stripes = np.indices((48, 48))[axis] // rng.integers(2, 5) % 2 * 200
            cv2.imwrite(str(tmp_path / "classes" / name / f"{number}.png"), stripes.astype(np.uint8))
    arch = ("--arch", everything.with_suffix(".cfg"), "--normalize", "symmetric", "--size", 32, "--workers", 0)
    cli(
        "pretrain",
        "--data",
        tmp_path / "classes",
        *arch,
        "--epochs",
        15,
        "--lr",
        0.02,
        "--holdout",
        0.25,
        "--out",
        tmp_path / "pre",
    )
    assert history(tmp_path / "pre")[-1]["accuracy"] == 1
    cli("freeze", "--weights", tmp_path / "pre", "--out", tmp_path / "b").refused("backbone only")
    assert "fc.w_0" in cli("convert", tmp_path / "pre", "--backbone", "--out", tmp_path / "start.safetensors").out
    cli(
        "train",
        *QUICK,
        "--weights",
        tmp_path / "start.safetensors",
        "--freeze",
        "backbone",
        "--epochs",
        1,
        "--out",
        tmp_path / "run",
    )
    assert np.array_equal(*(read_checkpoint(tmp_path / name)["conv2d_0.w_0"] for name in ("pre", "run")))
    assert (
        yolotiny.freeze(tmp_path / "run", tmp_path / "b", onnx_only=True)["preprocessing"]["normalize"] == "symmetric"
    )
