"""PicoDet and PP-YOLOE. The expected detections and AP are those of PaddleDetection's own deploy code."""

import json
import pickle
import shutil

import numpy as np
import pytest

import yolotiny
from tests.exporting.test_export import all_targets, script_share
from tests.helpers import BACKENDS, IMAGES, PICODET, PPYOLOE, REAL, SHAPES, matched_share, needs_real_data
from tests.importing.random_graphs import save_random_detector
from yolotiny.extras import installed
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.numpy_ops import forward

pytestmark = pytest.mark.skipif(not installed("paddle"), reason="paddle is not installed")
COCO = SHAPES / "instances.json"
AP50 = {"picodet-xs": 0.993, "ppyoloe-plus": 1.0}


def share(predictor, folder):
    found = {path: predictor(path, score=0.3).to_json()["detections"] for path in IMAGES[:10]}
    expected = json.loads((folder / "expected-detections.json").read_text())
    extra = sum(map(len, found.values())) / sum(map(len, expected.values()))
    return matched_share(found.get, folder / "expected-detections.json") / max(extra, 1)


@pytest.fixture(scope="module", params=[PICODET, PPYOLOE], ids=lambda folder: folder.name)
def frozen(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("anchor-free") / "bundle"
    yolotiny.freeze(request.param / "export", out, end_to_end=True)
    return request.param, out


@pytest.mark.parametrize("backend", BACKENDS)
def test_detections_equal_paddledetections(frozen, backend, monkeypatch):
    # Trying oneDNN in a child process takes longer than all the rest.
    monkeypatch.setattr("yolotiny.runtimes.paddle_session._onednn_is_safe", lambda *_: False)
    folder, bundle = frozen
    assert share(yolotiny.Predictor(bundle, backend), folder) >= 0.95


def test_nothing_is_assumed_and_the_graphs_nms_wins(frozen):
    folder, bundle = frozen
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert "assumed" not in manifest["origins"].values()
    assert (manifest["anchors"], manifest["network"], manifest["formula"]) == ([], None, "distances")
    assert manifest["thresholds"]["nms"] == {PICODET: 0.6, PPYOLOE: 0.7}[folder]
    assert yolotiny.evaluate(bundle, COCO).ap50 == pytest.approx(AP50[folder.name], abs=0.01)


@pytest.mark.parametrize("target", all_targets(slow=("openvino", "paddledetection", "litert")))
def test_each_exports_script_finds_them_too(frozen, tmp_path, target):
    folder, bundle = frozen
    options = {"outputs": "decoded"} if target == "onnx" else {}
    assert {check.status for check in yolotiny.export_model(bundle, target, tmp_path / "e", **options).checks} == {
        "pass"
    }
    # That graph holds the bundle's threshold, which no flag can lower.
    score = 0.5 if target == "paddledetection" else 0.3
    assert script_share(tmp_path / "e", folder / "expected-detections.json", score) >= 0.95


def test_the_other_commands_take_it_or_refuse_it_by_name(cli, frozen, tmp_path):
    _, bundle = frozen
    assert "a distance head" in cli("inspect", bundle).out
    assert cli("features", bundle, IMAGES[0], "--out", tmp_path / "f.png").status == 0
    assert "anchors" not in yolotiny.diagnose(bundle, images=SHAPES / "images", sheet=tmp_path / "s.png").untested
    briefly = ("--epochs", 1, "--size", 64, "--workers", 0)
    assert cli("train", "--weights", bundle, "--data", COCO, *briefly, "--out", tmp_path / "run").status == 0
    cli("convert", bundle, "--out", tmp_path / "a.weights").refused("distance heads", "Darknet")
    cli("freeze", "--weights", bundle, "--anchors", "1,2", "--out", tmp_path / "b").refused("have no anchors")
    assert cli("convert", bundle, "--out", tmp_path / "a.safetensors").status == 0
    again = yolotiny.freeze(tmp_path / "a.safetensors", tmp_path / "b", onnx_only=True)
    assert again["layers"] == json.loads((bundle / "manifest.json").read_text())["layers"]


@pytest.mark.skipif(not installed("ai_edge_litert"), reason="LiteRT is not installed")
@pytest.mark.parametrize("frozen", [PICODET], indirect=True, ids=["picodet-xs"])
def test_the_coarsest_grid_may_end_in_partial_cells(frozen, tmp_path):
    """PicoDet's stock 416 is no multiple of its stride of 64. LiteRT's writer must work out such grids itself."""
    _, bundle = frozen
    image = np.random.default_rng(0).normal(size=(1, 3, 160, 224)).astype(np.float32)
    assert [head.shape[2:] for head in yolotiny.Predictor(bundle).raw(image)][:2] == [(3, 4), (5, 7)]
    assert yolotiny.export_model(bundle, "litert", tmp_path / "e", size=224).checks[0].status == "pass"
    with pytest.raises(yolotiny.YolotinyError, match="multiples of 32"):
        yolotiny.export_model(bundle, "onnx", tmp_path / "e", size=208)


@needs_real_data
@pytest.mark.parametrize("form", ["picodet-xs/export-raw", "ppyoloe-plus/export-no-nms"])
def test_the_other_export_forms_reach_the_same_ap(tmp_path, form):
    manifest = yolotiny.freeze(REAL / "paddledetection" / form, tmp_path / "b", onnx_only=True)
    assert manifest["origins"]["formula"] == ("assumed" if form.endswith("raw") else "read")
    assert yolotiny.evaluate(tmp_path / "b", COCO).ap50 == pytest.approx(AP50[form.partition("/")[0]], abs=0.01)


@needs_real_data
def test_a_checkpoint_loads_into_its_export_unless_that_merged_its_branches(cli, tmp_path):
    def freeze(folder):
        weights = REAL / "paddledetection" / folder.name / "model_final.pdparams"
        return cli("freeze", "--weights", weights, "--arch", folder / "export", "--onnx-only", "--out", tmp_path / "b")

    assert "pass    source graph" in freeze(PICODET).out
    assert share(yolotiny.Predictor(tmp_path / "b"), PICODET) >= 0.95
    freeze(PPYOLOE).refused("merged the branches", "give that export as --weights")


def test_a_single_learnt_number_comes_from_the_checkpoint_and_not_from_the_export(tmp_path):
    def detector(gain):
        def build(builder, image):
            x = builder.head(image, 8)
            weighted = builder.parameter(1) * builder.head(x, 8)
            name = next(name for name, values in builder.values.items() if values.size == 1)
            builder.values[name] = np.float32([gain])
            return [builder.head(x + weighted)]

        return build

    save_random_detector(tmp_path / "early/model", 0, True, detector(0.5))
    image, (expected,) = save_random_detector(tmp_path / "late/model", 0, True, detector(2.0))
    (tmp_path / "late.pdparams").write_bytes(pickle.dumps(yolotiny.read_checkpoint(tmp_path / "late")))
    model = load_model(tmp_path / "late.pdparams", Choices(arch=tmp_path / "early")).model
    np.testing.assert_allclose(forward(model.network, model.weights, image)[0], expected, atol=1e-4)


def test_a_zero_kernel_under_a_trained_bias_is_still_damage(cli, tmp_path):
    """The sample PP-YOLOE has a head that training never touched, whose kernel of zeros is sound."""
    folder = shutil.copytree(PPYOLOE / "export", tmp_path / "export")
    kernel = yolotiny.read_checkpoint(folder)["conv2d_91.w_0"].tobytes()
    data = (folder / "model.pdiparams").read_bytes()
    (folder / "model.pdiparams").write_bytes(data.replace(kernel, bytes(len(kernel))))
    cli("freeze", "--weights", folder, "--onnx-only", "--out", tmp_path / "b").refused("zero-filled in conv2d_91.w_0")
