"""Accidents are refused with their layer, and harmless changes are not."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import yolotiny
from tests.helpers import FLUID, IMAGES, REAL, SHAPES, needs_real_data
from yolotiny.bundle.bundle import open_bundle
from yolotiny.importing.normalization import infer_normalization
from yolotiny.verifying.audit.auditing import audit_weights

BCCD = REAL / "bccd"


def reversed_filters(arrays):
    arrays["conv2d_4.w_0"] = arrays["conv2d_4.w_0"][::-1].copy()


def exchanged_scale_and_offset(arrays):
    arrays["batch_norm_2.w_0"], arrays["batch_norm_2.b_0"] = arrays["batch_norm_2.b_0"], arrays["batch_norm_2.w_0"]


def hole(arrays):
    arrays["conv2d_5.w_0"].reshape(-1)[1001:2025] = 0


def flipped_exponent_bit(arrays):
    arrays["conv2d_3.w_0"].reshape(-1).view(np.uint32)[77] ^= 1 << 30


def unchanged(arrays):
    pass


def half_precision(arrays):
    arrays.update({name: values.astype(np.float16) for name, values in arrays.items()})


def pruned(arrays):
    kernel = arrays["conv2d_4.w_0"]
    kernel[np.abs(kernel) < np.quantile(np.abs(kernel), 0.3)] = 0


@pytest.fixture(params=["shapes", pytest.param("bccd", marks=needs_real_data)])
def freeze_with(request, cli, tmp_path):
    """Freeze a model after a change, with its own images if asked."""
    source, own = {
        "shapes": (FLUID / "folder", SHAPES / "images"),
        "bccd": (BCCD / "yolo-v3-tiny", BCCD / "JPEGImages"),
    }[request.param]

    def freeze(change, *flags, images=False):
        arrays = yolotiny.read_checkpoint(source)
        arrays = {name: np.array(values) for name, values in arrays.items() if name.endswith(("_0", "_1", "_2"))}
        change(arrays)
        save_file(arrays, tmp_path / "w.safetensors")
        flags += ("--images", own) if images else ()
        return cli("freeze", "--weights", tmp_path / "w.safetensors", "--onnx-only", "--out", tmp_path / "b", *flags)

    return freeze


@pytest.mark.parametrize(
    ("change", "images", "words"),
    [
        (reversed_filters, False, ("conv2d_4.w_0", "shuffled")),
        (exchanged_scale_and_offset, True, ("batch_norm_2", "exchanged")),
        (hole, False, ("conv2d_5.w_0", "zeros")),
        (flipped_exponent_bit, False, ("conv2d_3.w_0", "bit")),
    ],
)
def test_an_accident_is_refused_with_its_layer(freeze_with, tmp_path, change, images, words):
    freeze_with(change, images=images).refused(*words)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("change", [pytest.param(unchanged, marks=pytest.mark.slow), half_precision, pruned])
def test_a_harmless_change_freezes(freeze_with, change):
    assert freeze_with(change, "--json", images=True).json["audit"]["result"] in ("sound", "doubtful")


@needs_real_data
def test_images_unlike_the_training_set_are_no_accident(freeze_with):
    assert freeze_with(unchanged, "--images", REAL / "coco/images").status == 0


def test_accepted_suspect_weights_are_recorded_and_shown(cli, freeze_with, tmp_path):
    assert freeze_with(reversed_filters, "--accept-suspect", "--json").json["audit"]["result"] == "suspect"
    (audit,) = (check for check in cli("verify", tmp_path / "b", "--json").json["checks"] if check["name"] == "audit")
    assert audit["status"] != "pass"
    assert "conv2d_4.w_0" in audit["detail"]


def test_untrained_weights_are_not_called_sound(cli, everything, tmp_path):
    outcome = cli("freeze", "--weights", everything, "--onnx-only", "--out", tmp_path / "b")
    assert (outcome.status, "not audited" in outcome.out) == (0, True)


def test_a_freeze_ends_with_what_was_only_assumed(cli, tmp_path):
    outcome = cli("freeze", "--weights", FLUID / "folder", "--size", 256, "--onnx-only", "--out", tmp_path / "b")
    assumed, command = outcome.out.splitlines()[-2:]
    assert ("anchors" in assumed, " size" in assumed, "yolotiny diagnose" in command) == (True, False, True)


def test_a_repair_that_leaves_no_evidence_explains_nothing(bundle, monkeypatch):
    def scores(model, images, blocks):
        return [0.0] if len(blocks) == 1 else [0.01] * 3 + [9.0] * (len(blocks) - 3)

    monkeypatch.setattr("yolotiny.verifying.audit.behaviour.layer_scores", scores)
    monkeypatch.setattr("yolotiny.verifying.audit.behaviour.Behaviour._activation", lambda _: [])
    model = open_bundle(bundle).read_model()
    audit = audit_weights(model, {}, IMAGES, infer_normalization(model, IMAGES))
    assert (audit.result, "exchanged back" in audit.detail) == ("doubtful", False)
