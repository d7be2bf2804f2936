import os
import resource
import signal
from dataclasses import replace

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import (
    BACKENDS,
    CHECKPOINTS,
    FLUID,
    NEWER_LAYERS,
    ROOT,
    SHAPES,
    assert_heads,
    python,
    save_darknet,
    snapshot,
    without,
)
from yolotiny.exporting import paddle2onnx_converter, paddle_writer
from yolotiny.extras import installed, require

HEADS = SHAPES / "expected-heads.npz"


@pytest.mark.parametrize("source", sorted(CHECKPOINTS.glob("*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_layout_freezes_with_no_flag(cli, source, tmp_path):
    assert cli("freeze", "--weights", source, "--out", tmp_path / "b").status == 0
    assert (tmp_path / "b/model.pdiparams").read_bytes() == (FLUID / "frozen-combined/__params__").read_bytes()
    assert_heads(yolotiny.Predictor(tmp_path / "b", "paddle").raw, HEADS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_heads_equal_paddle_1_8_on_each_backend(bundle, backend):
    assert_heads(yolotiny.Predictor(bundle, backend).raw, HEADS)


@pytest.mark.parametrize(
    "options", [{"end_to_end": True}, {}, {"onnx_only": True, "end_to_end": True, "normalize": "imagenet"}]
)
def test_every_kind_of_layer_agrees_on_every_backend(everything, tmp_path, options):
    yolotiny.freeze(everything, tmp_path / "b", **options)
    required = ["openvino", "onnxruntime", "opencv"] if options else ["openvino", "paddle"]
    verdict = yolotiny.verify(tmp_path / "b", require=required)
    assert verdict.passed, verdict


@pytest.mark.parametrize("options", [{"end_to_end": True}, {}, {"onnx_only": True}])
def test_the_newer_layers_agree_on_every_backend(tmp_path, options):
    yolotiny.freeze(save_darknet(tmp_path, NEWER_LAYERS), tmp_path / "b", **options)
    verdict = yolotiny.verify(tmp_path / "b")
    assert verdict.passed, verdict


def test_settings_are_shown_with_their_origins(cli, tmp_path):
    outcome = cli(
        "freeze",
        "--weights",
        CHECKPOINTS / "paddle-2.6/frozen",
        "--masks",
        "3,4,5;1,2,3",
        "--out",
        tmp_path / "b",
        "--json",
    )
    assert [outcome.json["origins"][key] for key in ("arch", "size", "masks", "normalize")] == [
        "inferred",
        "read",
        "given",
        "assumed",
    ]
    assert (outcome.json["labels"], outcome.json["pruned"]) == (["0", "1", "2"], ["conv2d_6", "conv2d_7"])


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--size", "250", "224x224 or 256x256"),
        ("--size", "big", "640x352"),
        ("--masks", "0,1,2", "each head"),
        ("--masks", "3,4,9;0,1,2", "beyond"),
        ("--anchors", "1,2,3", "anchors"),
        ("--normalize", "x", "symmetric"),
        ("--score", "nan", "0 to 1"),
        ("--arch", "v9", "built-in"),
    ],
)
def test_unusable_settings(cli, tmp_path, flag, value, words):
    cli("freeze", "--weights", "demo", "--out", tmp_path / "b", flag, value).refused(words)


def test_the_onnx_contract(bundle):
    model = onnx.load(bundle / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["image", "head0", "head1"]
    assert [bool(side.dim_param) for side in model.graph.input[0].type.tensor_type.shape.dim] == [
        True,
        False,
        True,
        True,
    ]
    kernel = next(tensor for tensor in model.graph.initializer if tensor.name == "conv2d_0.w_0")
    assert kernel.raw_data == (FLUID / "folder/conv2d_0.w_0").read_bytes()[30:]


def test_the_same_input_gives_the_same_files_with_no_path_in_them(bundle, tmp_path):
    assert (
        python("-m", "yolotiny", "freeze", "--weights", "demo", "--end-to-end", "--out", tmp_path / "b").returncode == 0
    )
    for pattern in ("model.*", "end_to_end.*"):
        assert all(path.read_bytes() == (tmp_path / "b" / path.name).read_bytes() for path in bundle.glob(pattern))
    for content in snapshot(bundle).values():
        assert not any(os.fsencode(path) in content for path in (ROOT, bundle.parent, "site-packages"))


@pytest.mark.parametrize("static", [False, True])
def test_freezing_twice_leaves_paddles_mode_as_it_was(tmp_path, static):
    paddle = require("paddle")
    paddle.enable_static() if static else paddle.disable_static()
    try:
        before = paddle.in_dynamic_mode(), paddle.framework.in_pir_mode(), paddle.static.default_main_program()
        assert yolotiny.freeze("demo", tmp_path / "b") == yolotiny.freeze("demo", tmp_path / "b")
        assert (
            paddle.in_dynamic_mode(),
            paddle.framework.in_pir_mode(),
            paddle.static.default_main_program(),
        ) == before
    finally:
        paddle.disable_static()
    assert float(paddle.ones([2]).sum()) == 2


def test_pir(cli, tmp_path):
    outcome = cli("freeze", "--weights", "demo", "--paddle-format", "pir", "--onnx", "--out", tmp_path / "b")
    if require("paddle").__version__.startswith("2."):
        outcome.refused("needs Paddle 3")
        return
    assert "own writer" in outcome.err
    assert (tmp_path / "b/model.json").exists()
    assert_heads(yolotiny.Predictor(tmp_path / "b", "paddle").raw, HEADS)


def test_onnx_only_needs_no_paddle_and_no_runtime(tmp_path):
    code = without("paddle", "paddle2onnx", "onnxruntime", "openvino")
    assert python("-c", code, "freeze", "--weights", "demo", "--onnx-only", "--out", tmp_path / "b").returncode == 0
    assert_heads(yolotiny.Predictor(tmp_path / "b").raw, HEADS)
    assert (
        'pip install "yolotiny[cpu]"'
        in python("-c", code, "freeze", "--weights", "demo", "--out", tmp_path / "c").stderr
    )


def test_another_paddle2onnx_is_never_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(paddle2onnx_converter.metadata, "version", lambda _: "2.1.0")
    outcome = cli("freeze", "--weights", "demo", "--onnx", "--json", "--out", tmp_path / "b")
    assert (outcome.json["writers"]["onnx"], "own writer" in outcome.err) == ("yolotiny", True)


@pytest.mark.skipif(not installed("paddle2onnx"), reason="paddle2onnx is not installed")
@pytest.mark.parametrize(
    "body", ["import os; os.abort()", "raise SystemExit(0)", "open(a[2], 'w')", "open(a[2], 'w').write('junk')"]
)
def test_a_failing_paddle2onnx_is_one_error(own_bundle, tmp_path, monkeypatch, body):
    (tmp_path / "paddle2onnx.py").write_text(f"def export(*a, **k): {body}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = snapshot(own_bundle)
    with pytest.raises(yolotiny.YolotinyError, match="paddle2onnx could not write"):
        yolotiny.freeze("demo", own_bundle, onnx=True)
    assert snapshot(own_bundle) == before


@pytest.mark.parametrize("limit", [10_000, 281_000, 400_000])
def test_a_failed_write_leaves_the_previous_bundle(own_bundle, limit):
    before = snapshot(own_bundle.parent)
    arguments = ("-B", "-m", "yolotiny", "freeze", "--weights", "demo", "--size", 320, "--onnx", "--out", own_bundle)
    child = python(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert child.returncode == 2, child.stderr
    assert "could not be written" in child.stderr
    assert "Traceback" not in child.stderr
    assert snapshot(own_bundle.parent) == before


def test_a_killed_run_leaves_the_previous_bundle_and_the_next_cleans_up(own_bundle):
    before = snapshot(own_bundle)
    code = "import os, sys, yolotiny.tasks.freeze as p; p.check_new_bundle = lambda _: os.kill(os.getpid(), 9); "
    code += "p.freeze('demo', sys.argv[1], onnx_only=True)"
    assert python("-c", code, own_bundle).returncode == -signal.SIGKILL
    assert snapshot(own_bundle) == before
    yolotiny.freeze("demo", own_bundle, onnx_only=True)
    assert os.listdir(own_bundle.parent) == ["bundle"]


def test_a_save_with_exchanged_tensors_is_caught(tmp_path, monkeypatch):
    write = paddle_writer.write_paddle

    def exchanging(model, path):
        exchanged = {"conv2d_1.w_0": model.weights["conv2d_2.w_0"], "conv2d_2.w_0": model.weights["conv2d_1.w_0"]}
        write(replace(model, weights={**model.weights, **exchanged}), path)

    monkeypatch.setattr(paddle_writer, "write_paddle", exchanging)
    with pytest.raises(yolotiny.YolotinyError, match=r"conv2d_1\.w_0 holds the values of conv2d_2\.w_0"):
        yolotiny.freeze("demo", tmp_path / "b")
    assert not os.listdir(tmp_path)


def test_nothing_of_the_users_is_overwritten(cli, own_bundle, tmp_path):
    (own_bundle / "NOTES.md").write_text("mine")
    cli("freeze", "--weights", "demo", "--onnx-only", "--out", own_bundle)
    assert sorted(os.listdir(own_bundle)) == ["NOTES.md", "manifest.json", "model.onnx", "reference.npz"]
    before = snapshot(tmp_path)
    cli("freeze", "--weights", "demo", "--out", tmp_path).refused("not a yolotiny bundle")
    cli("freeze", "--weights", "demo", "--out", own_bundle / "NOTES.md").refused("not a folder")
    cli("freeze", "--weights", own_bundle, "--out", own_bundle).refused("overwrite the input")
    assert snapshot(tmp_path) == before


def test_a_bundle_freezes_again_with_its_own_settings(quick_freeze, tmp_path):
    first = quick_freeze(size="320x192", normalize="unit", anchors=[(1.5, 2)] * 6)
    manifest = yolotiny.freeze(first, tmp_path / "again", onnx_only=True, channels="bgr")
    assert manifest["preprocessing"] == {
        "width": 320,
        "height": 192,
        "resize": "stretch",
        "normalize": "unit",
        "channels": "bgr",
        "interpolation": "linear",
        "mean": [0, 0, 0],
        "std": [255, 255, 255],
        "padding": 128,
    }
    assert (manifest["labels"][2], manifest["anchors"][5]) == ("triangle", [1.5, 2])


def test_images_settle_the_normalisation(arrays, tmp_path):
    # Weights for `symmetric` become weights for `unit`: x' = 2x - 1.
    arrays["batch_norm_0.w_1"] += arrays["conv2d_0.w_0"].sum((1, 2, 3))
    arrays["conv2d_0.w_0"] *= 2
    np.savez(tmp_path / "w.npz", **arrays)
    manifest = yolotiny.freeze(tmp_path / "w.npz", tmp_path / "b", onnx_only=True, images=SHAPES / "images")
    assert (manifest["preprocessing"]["normalize"], manifest["origins"]["normalize"]) == ("unit", "inferred")


def test_a_bundle_with_a_damaged_manifest_can_be_frozen_over(own_bundle):
    os.truncate(own_bundle / "manifest.json", 500)
    yolotiny.freeze("demo", own_bundle, onnx_only=True)
    assert sorted(os.listdir(own_bundle)) == ["manifest.json", "model.onnx", "reference.npz"]


def test_importing_paddle_leaves_the_users_logging_alone():
    code = "import logging as l, yolotiny.extras as e; e.require('paddle'); print(l.root, l.root.handlers)"
    assert python("-c", code).stdout.strip() == "<RootLogger root (WARNING)> []"
