"""Each export, run by its own script where yolotiny cannot be imported."""

import json
import os
import re

import numpy as np
import onnx
import pytest
import yaml

import yolotiny
from tests.helpers import (
    EVERYTHING,
    IMAGES,
    LABELS,
    NEWER_LAYERS,
    REAL,
    SHAPES,
    matched_share,
    needs_real_data,
    python,
    save_darknet,
    without,
)
from tests.importing.random_graphs import save_random_detector
from yolotiny.bundle.bundle import open_bundle
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import ExportRequest, Outputs
from yolotiny.extras import installed
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.table import open_session
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.candidates.candidate_checks import check_candidate

COCO = SHAPES / "instances.json"


def all_targets(slow=()):
    """Each target as a test's parameter. Those named `slow` are left to `make test-slow`."""
    parameters = []
    for name, target in TARGETS.items():
        missing = pytest.mark.skipif(not all(map(installed, target.packages)), reason=f"{name} is not installed")
        parameters.append(pytest.param(name, marks=[missing, pytest.mark.slow] if name in slow else missing))
    return parameters


ALL = all_targets()
ALONE = """
import runpy, sys
sys.modules['yolotiny'] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name='__main__')
"""


def script_share(folder, expected_file, score):
    child = python("-c", ALONE, folder / "run.py", "--score", score, *IMAGES)
    assert child.returncode == 0, child.stderr
    rows = [json.loads(line) for line in child.stdout.splitlines() if line.startswith("{")]
    found = {row["source"]: row["detections"] for row in rows}
    return matched_share(lambda path: found[str(path)], expected_file, score + 0.01)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    out = tmp_path_factory.mktemp("shapes") / "bundle"
    yolotiny.freeze("demo", out, onnx_only=True, score=0.25)
    return out


@pytest.mark.usefixtures("real_children")
@pytest.mark.parametrize("target", ALL)
def test_the_script_finds_paddles_boxes_and_the_folder_is_a_candidate(cli, shapes, tmp_path, target):
    report = cli("export", shapes, "--to", target, "--out", tmp_path / "e", "--json").json
    assert {"export.json", "labels.txt", "run.py", "sample.npy", "expected.npz", "README.md"} < set(report["files"])
    assert {check["status"] for check in report["checks"]} == {"pass"}
    assert script_share(tmp_path / "e", SHAPES / "expected-detections.json", 0.25) >= 0.95
    assert all(
        check.status == "pass" for check in check_candidate(open_bundle(shapes), tmp_path / "e", None, Limits(0))
    )


@needs_real_data
@pytest.mark.parametrize("target", all_targets(slow=TARGETS.keys() - {"ncnn"}))
def test_the_script_finds_paddledetections_boxes(tmp_path, target):
    folder = REAL / "paddledetection/ppyolo-tiny"
    yolotiny.freeze(
        folder / "model_final.pdparams", tmp_path / "b", onnx_only=True, size=160, labels=LABELS, score=0.05
    )
    yolotiny.export_model(tmp_path / "b", target, tmp_path / "e")
    assert script_share(tmp_path / "e", folder / "expected-detections.json", 0.05) >= 0.95


def heads_of_export(model, target, folder):
    """Write the raw heads for a target, and run them in this process."""
    target = TARGETS[target]
    folder.mkdir()
    target.write(ExportRequest(model.folded(), Outputs.HEADS), folder)
    return open_session(Artifact(folder / target.file, target.runtimes[0], model.spec))


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize("seed", range(6))
def test_random_networks_give_what_paddle_computes(tmp_path, target, seed):
    image, expected = save_random_detector(tmp_path / "in/model", seed, pir=True)
    file = heads_of_export(load_model(tmp_path / "in", Choices()).model, target, tmp_path / "e")
    axes = (0, 2, 3, 1) if target == "litert" else (0, 1, 2, 3)
    outputs = file.run(np.ascontiguousarray(image[:1].transpose(axes)))
    for number, head in enumerate(expected):
        np.testing.assert_allclose(outputs[f"head{number}"], head[:1].transpose(axes), atol=1e-3)


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize("cfg", [EVERYTHING, NEWER_LAYERS], ids=["older", "newer"])
def test_every_kind_of_layer(tmp_path, target, cfg):
    yolotiny.freeze(save_darknet(tmp_path, cfg), tmp_path / "b", onnx_only=True, channels="bgr")
    if (target, cfg) == ("paddledetection", EVERYTHING):
        with pytest.raises(yolotiny.YolotinyError, match="three channels"):
            yolotiny.export_model(tmp_path / "b", target, tmp_path / "e")
        assert not (tmp_path / "e").exists()
    else:
        assert {check.status for check in yolotiny.export_model(tmp_path / "b", target, tmp_path / "e").checks} == {
            "pass"
        }


@pytest.mark.parametrize(
    ("target", "outputs", "opset"),
    [("onnx", "decoded", 11), ("onnx", "boxes", 18), pytest.param("openvino", "boxes", None, marks=pytest.mark.slow)],
)
def test_more_in_the_graph_with_a_fixed_size_and_batch(shapes, tmp_path, target, outputs, opset):
    yolotiny.export_model(shapes, target, tmp_path / "e", outputs=outputs, opset=opset, batch=2)
    assert script_share(tmp_path / "e", SHAPES / "expected-detections.json", 0.25) >= 0.95
    if opset:
        model = onnx.load(tmp_path / "e/model.onnx")
        assert [side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim] == [2, 3, 256, 256]
        assert (model.opset_import[0].version, "BatchNormalization" in {node.op_type for node in model.graph.node}) == (
            opset,
            False,
        )


@pytest.mark.parametrize(
    ("target", "precision"),
    [("onnx", "fp16"), ("ncnn", "fp16"), ("litert", "fp16"), ("litert", "int8"), ("openvino", "int8")],
)
def test_lower_precisions_are_smaller_and_gated(shapes, tmp_path, target, precision):
    exported = yolotiny.export_model(shapes, target, tmp_path / "e", precision=precision, data=COCO, max_drop=0.1)
    assert {check.name: check.status for check in exported.checks}["accuracy"] == "pass"
    weights = max(path.stat().st_size for path in (tmp_path / "e").glob("model.*") if path.suffix != ".xml")
    assert weights < 0.6 * (shapes / "model.onnx").stat().st_size


def test_int8_that_loses_too_much_is_refused_with_the_figure(cli, shapes, tmp_path):
    """At a quarter of its size, the model misses most of what it found before."""
    flags = ("--to", "litert", "--precision", "int8", "--size", 64, "--images", SHAPES / "images")
    outcome = cli("export", shapes, *flags, "--out", tmp_path / "e")
    assert (outcome.status, os.listdir(tmp_path)) == (1, [])
    assert re.search(r"agreement with fp32.*AP50 fell by 0\.[5-9]", outcome.err)
    assert "another --size" in outcome.err


def test_a_wrong_writer_or_script_leaves_nothing(shapes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "yolotiny.exporting.targets.ncnn_files._NcnnGraph.concat",
            lambda self, parts: self.layer("Concat", parts[::-1], {}),
        )
        with pytest.raises(yolotiny.YolotinyError, match="off the reference"):
            yolotiny.export_model(shapes, "ncnn", tmp_path / "e")
    monkeypatch.setattr("yolotiny.exporting.targets.description.tidy", lambda value: float(value) + 9)
    with pytest.raises(yolotiny.YolotinyError, match=r"run\.py: --check: fail in preprocessing"):
        yolotiny.export_model(shapes, "ncnn", tmp_path / "e")
    assert not os.listdir(tmp_path)


def test_labels_stay_text(quick_freeze, tmp_path):
    labels = ["no", '"""; import os #', "猫: <<x>>"]
    yolotiny.export_model(quick_freeze(labels=labels), "paddledetection", tmp_path / "e")
    assert yaml.safe_load((tmp_path / "e/infer_cfg.yml").read_text("ascii"))["label_list"] == labels
    assert (tmp_path / "e/labels.txt").read_text("utf-8").splitlines() == labels
    assert load_model(tmp_path / "e", Choices()).model.spec.labels == tuple(labels)


def test_refusals(cli, shapes, tmp_path):
    export = ("export", shapes, "--out", tmp_path / "e", "--to")
    cli(*export, "ncnn", "--outputs", "boxes").refused("cannot hold", "heads")
    cli(*export, "onnx", "--outputs", "boxes", "--opset", 11).refused("13 to 21")
    cli(*export, "litert", "--precision", "int8").refused("--images")
    cli(*export, "onnx", "--size", 100).refused("96x96")
    assert "yolotiny[edge]" in python("-c", without("ncnn"), *export, "ncnn").stderr
    assert [cli(*export, "ncnn").status for _ in range(2)] == [0, 0]
    # What the README's own commands leave there stays, and is not in the way.
    built = [tmp_path / "e" / name for name in ("web/node_modules/a/b.js", "web/package-lock.json", "build/detect")]
    for path in built:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("built")
    assert (cli(*export, "ncnn").status, {path.read_text() for path in built}) == (0, {"built"})
    (tmp_path / "e/run.py").write_text("mine")
    cli(*export, "ncnn").refused("run.py")
    cli("export", shapes, "--to", "ncnn", "--out", shapes).refused("overwrite")
