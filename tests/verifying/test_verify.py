import os
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import yolotiny
from tests.helpers import CHECKPOINTS, DATA, FLUID, SHAPES, flip_bit, python, reseal, without
from yolotiny.runtimes.paddle_inference import parse_program
from yolotiny.testing import assert_verified

COCO = SHAPES / "instances.json"
HOLDERS = ["model.pdiparams", "model.onnx", "end_to_end.onnx", "end_to_end.pdiparams"]
FILES = [*HOLDERS, "model.pdmodel", "end_to_end.pdmodel", "reference.npz", "manifest.json"]


def failures(bundle, **gates):
    return {check.name: check.detail for check in yolotiny.verify(bundle, **gates).checks if check.status == "fail"}


def replace_values(path, *pairs):
    data = original = path.read_bytes()
    for old, new in pairs:
        start = original.index(old.tobytes())
        data = data[:start] + new.tobytes() + data[start + new.nbytes :]
    path.write_bytes(data)


def test_a_good_bundle_passes_every_gate(cli, bundle):
    gates = (
        "--weights",
        FLUID / "single-momentum",
        "--data",
        COCO,
        "--min-ap50",
        0.99,
        "--baseline",
        bundle,
        "--max-size-mb",
        1,
    )
    outcome = cli("verify", bundle, *gates, "--max-latency-ms", 60000, "--require", "paddle,onnxruntime", "--json")
    assert (outcome.status, outcome.json["passed"]) == (0, True)
    assert {check["status"] for check in outcome.json["checks"]} == {"pass"}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "harm", [flip_bit, lambda path: os.truncate(path, path.stat().st_size - 9), os.unlink], ids=["bit", "cut", "gone"]
)
def test_damage_to_any_file_fails_with_its_name(cli, own_bundle, name, harm):
    harm(own_bundle / name)
    outcome = cli("verify", own_bundle, "--json")
    assert (outcome.status, outcome.json["passed"]) == (1, False)
    assert any(name in check["detail"] for check in outcome.json["checks"] if check["status"] == "fail")


@pytest.mark.parametrize("name", HOLDERS)
def test_exchanged_tensors_fail_even_with_fresh_file_hashes(own_bundle, arrays, name):
    first, second = arrays["conv2d_5.w_0"], arrays["conv2d_10.w_0"]
    replace_values(own_bundle / name, (first, second), (second, first))
    reseal(own_bundle)
    text = " ".join(failures(own_bundle).values())
    assert name in text
    assert "conv2d_5.w_0 holds the values of conv2d_10.w_0" in text
    assert name.startswith("end_to_end") or "first layer that diverges is conv2d_5" in text


def test_parameters_from_another_run(own_bundle, arrays, tmp_path):
    np.savez(tmp_path / "other.npz", **{name: array * np.float32(1.001) for name, array in arrays.items()})
    assert list(failures(own_bundle, weights=tmp_path / "other.npz")) == ["source"]
    yolotiny.freeze(tmp_path / "other.npz", tmp_path / "other", end_to_end=True, labels=SHAPES / "labels.txt")
    for name in HOLDERS:
        shutil.copy(tmp_path / "other" / name, own_bundle)
    assert {f"hash {name}" for name in HOLDERS} <= failures(own_bundle).keys()


def test_insane_values(own_bundle, arrays):
    replace_values(own_bundle / "model.pdiparams", (arrays["batch_norm_3.w_2"], -arrays["batch_norm_3.w_2"]))
    assert "negative variance in batch_norm_3.w_2" in failures(own_bundle)["values model.pdmodel"]


def test_a_changed_graph_names_the_first_layer(own_bundle):
    model = onnx.load(own_bundle / "model.onnx")
    [node for node in model.graph.node if node.op_type == "Relu"][2].op_type = "Abs"
    onnx.save(model, own_bundle / "model.onnx")
    program = parse_program((own_bundle / "model.pdmodel").read_bytes())
    [op for op in program.blocks[0].ops if op.type == "relu"][4].type = "abs"
    (own_bundle / "model.pdmodel").write_bytes(program.SerializeToString())
    reseal(own_bundle)
    found = failures(own_bundle)
    assert "first layer that diverges is conv2d_3" in found["layers model.onnx"]
    assert "(abs, which writes relu_4.tmp_0), this operator is not supported" in found["parameters model.pdmodel"]


@pytest.mark.parametrize("key", ["head0", "second_head1"])
def test_each_backend_is_held_to_the_reference(own_bundle, key):
    stored = dict(np.load(own_bundle / "reference.npz"))
    stored[key][-1, 0, 0, 0] += 0.003
    np.savez(own_bundle / "reference.npz", **stored)
    reseal(own_bundle)
    assert {f"outputs {name}" for name in ("paddle", "onnxruntime", "openvino", "opencv")} <= failures(
        own_bundle
    ).keys()


def test_end_to_end_models_with_other_anchors(own_bundle, tmp_path):
    yolotiny.freeze("demo", tmp_path / "other", end_to_end=True, masks="3,4,5;1,2,3")
    for name in ("end_to_end.onnx", "end_to_end.pdmodel"):
        shutil.copy(tmp_path / "other" / name, own_bundle)
    reseal(own_bundle)
    assert list(failures(own_bundle)) == ["boxes end_to_end.onnx", "boxes end_to_end.pdmodel"]


def test_accuracy_baseline_and_budgets_can_fail(bundle, quick_freeze):
    worse = quick_freeze(masks="0,1,2;3,4,5")
    found = failures(worse, data=COCO, min_ap50=0.9, baseline=bundle, max_size_mb=0.1, max_latency_ms=0)
    assert list(found) == ["accuracy", "classes", "baseline", "size", "latency"]
    assert list(failures(worse, baseline=bundle)) == ["baseline"]
    assert not failures(bundle, data=COCO, baseline=worse)


def test_a_skip_is_shown_and_require_makes_it_fail(bundle):
    code = without("paddle", "openvino")
    child = python("-c", code, "verify", bundle, "--require", "onnxruntime")
    assert (child.returncode, child.stdout.count("\nskip ")) == (0, 3)
    assert python("-c", code, "verify", bundle, "--require", "paddle").returncode == 1


def test_no_gpu_fails_when_one_is_asked_for(letterboxed):
    assert "device" in failures(letterboxed, device="cuda:99")


def test_a_lone_onnx_file(bundle, tmp_path):
    path = shutil.copy(bundle / "model.onnx", tmp_path / "m.onnx")
    assert_verified(path, require=["onnxruntime"])
    flip_bit(path)
    with pytest.raises(AssertionError, match=r"m\.onnx has changed"):
        assert_verified(path)


def test_users_text_stays_text_in_reports(cli, letterboxed, tmp_path):
    odd = shutil.copytree(letterboxed, tmp_path / "a|<b>&*c*\x07")
    flip_bit(odd / "model.onnx")
    outcome = cli("verify", odd, "--json", "--junit", tmp_path / "j.xml", "--markdown", tmp_path / "m.md")
    suite, checks = ElementTree.parse(tmp_path / "j.xml").find("testsuite"), outcome.json["checks"]
    for tag, status in (("failure", "fail"), ("skipped", "skip")):
        assert len(suite.findall(f"testcase/{tag}")) == sum(check["status"] == status for check in checks) > 0
    assert "a|<b>&*c*" in suite.find("testcase/failure").get("message")
    markdown = (tmp_path / "m.md").read_text()
    assert "<b>" not in markdown
    assert {line.replace("\\|", "").count("|") for line in markdown.splitlines()[4:]} == {4}
    cli("verify", odd, "--junit", odd / "manifest.json").refused("overwrite")


@pytest.mark.parametrize(
    "model", ["paddle-1.8/frozen-combined", "paddle-1.8/frozen-folder", "paddle-2.6/frozen", "paddle-3.3/frozen"]
)
def test_a_model_we_did_not_make(cli, model, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / model, tmp_path / "m")
    assert cli("verify", folder).status == 0
    largest = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size - 1000)
    outcome = cli("verify", folder)
    assert (outcome.status, "1,000 bytes" in outcome.out) == (1, True)


def test_a_shifted_model_we_did_not_make():
    assert "one place late" in failures(DATA / "fluid/frozen-shifted")["byte sizes"]


def test_usage_errors_are_not_verdicts(cli, bundle):
    cli("verify", bundle, "--min-ap50", 0.5).refused("--data")
    cli("verify", bundle, "--data", COCO, "--min-ap50", 87).refused("0 to 1")
    cli("verify", bundle, "--require", "keras").refused("onnxruntime")
    cli("verify", FLUID / "single-bare").refused("is a checkpoint")
    cli("verify", "nowhere").refused("does not exist")
