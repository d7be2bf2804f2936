"""The settings that lie beside a model, and PyTorch's files."""

import base64
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest

from tests.helpers import AS_SAVED, CHECKPOINTS, MOBILENET, SHAPES, assert_heads
from yolotiny import YolotinyError
from yolotiny.bundle.bundle import open_bundle
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.numpy_ops import forward

ANCHORS = np.arange(1.5, 13).reshape(6, 2)
PADDLEX = f"""
Model: YOLOv3
Transforms:
- Resize: {{interp: AREA, target_size: !!python/tuple [96, 128]}}
- Normalize: {{mean: [0.1, 0.2, 0.3], std: [0.5, 0.5, 0.25]}}
TransformsMode: BGR
_Attributes:
  labels: ['no', '007', 红]
  hook: !!python/object/apply:os.mkdir [ran]
_init_params:
  anchor_masks: [[3, 4, 5], [1, 2, 3]]
  anchors: !!python/object/apply:numpy.core.multiarray._reconstruct
    args: [!!python/name:numpy.ndarray '', !!python/tuple [0], !!binary Yg==]
    state: !!python/tuple
    - 1
    - !!python/tuple [6, 2]
    - !!python/object/apply:numpy.dtype
      args: [f8, false, true]
      state: !!python/tuple [3, <, null, null, null, -1, -1, 0]
    - false
    - !!binary {base64.b64encode(ANCHORS.tobytes()).decode()}
"""


def test_paddlex_settings_are_read_and_no_tag_is_constructed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = shutil.copy(CHECKPOINTS / "paddle-3.3/state-dict.pdparams", tmp_path / "model.pdparams")
    (tmp_path / "model.yml").write_text(PADDLEX)
    spec = load_model(weights, Choices()).model.spec
    steps = spec.preprocessing
    assert (spec.labels, spec.size, spec.heads.masks[1]) == (("no", "007", "红"), (96, 128), (1, 2, 3))
    assert np.array_equal(spec.heads.anchors, ANCHORS)
    # A black pixel becomes -mean / std, in the order in which the file lists them.
    assert steps.to_input(np.zeros((1, 1, 1, 3), np.uint8)).ravel() == pytest.approx([-0.2, -0.4, -1.2])
    assert (steps.channels, steps.interpolation, (tmp_path / "ran").exists()) == ("bgr", "area", False)


def test_a_label_list_that_does_not_fit_names_both_counts_and_flags_win(cli, tmp_path):
    folder = shutil.copytree(MOBILENET / "export", tmp_path / "export")
    with (folder / "infer_cfg.yml").open("a") as file:
        file.writelines(f"- class{number}\n" for number in range(77))
    flags = ("freeze", "--weights", folder, "--onnx-only", "--out", tmp_path / "b")
    cli(*flags).refused("infer_cfg.yml has 80 labels", "3 classes", "--labels")
    manifest = cli(*flags, "--labels", "a,b,c", "--interpolation", "linear", "--json").json
    assert [manifest["origins"][name] for name in ("labels", "interpolation", "resize")] == ["given", "given", "read"]


@pytest.mark.parametrize(
    ("mean", "std", "white"),
    [("0.485,0.456,0.406", "0.229,0.224,0.225", 0.515 / 0.229), ("104,117,123", "1", 151), (0.5, 0.25, 2)],
)
def test_mean_and_std_as_shares_or_as_pixel_values(quick_freeze, mean, std, white):
    steps = open_bundle(quick_freeze(mean=mean, std=std)).spec.preprocessing
    assert steps.to_input(np.full((1, 1, 1, 3), 255, np.uint8)).ravel()[0] == pytest.approx(white)


@pytest.mark.parametrize("name", ["zip.pt", "before-1.6.pt"])
def test_pytorch_state_dicts(name, tmp_path):
    model = load_model(AS_SAVED / "pytorch" / name, Choices()).model
    assert_heads(lambda image: forward(model.network, model.weights, image), SHAPES / "expected-heads.npz")
    for length in (20, 3000, 200_000):
        (tmp_path / name).write_bytes((AS_SAVED / "pytorch" / name).read_bytes()[:length])
        with pytest.raises(YolotinyError, match="truncated"):
            load_model(tmp_path / name, Choices())


def test_a_pytorch_file_never_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Payload(), 2))
    with pytest.raises(YolotinyError, match="allow-list"):
        load_model(tmp_path / "model.pt", Choices())
    assert not (tmp_path / "ran").exists()


def test_a_variance_a_hair_below_zero_is_a_healthy_zero(arrays, tmp_path):
    arrays["batch_norm_3.w_2"][0] = -7e-44
    np.savez(tmp_path / "w.npz", **arrays)
    assert load_model(tmp_path / "w.npz", Choices()).model.weights["batch_norm_3.w_2"][0] < 0


def export_with_config(tmp_path, change):
    config = shutil.copytree(MOBILENET / "export", tmp_path / "export") / "infer_cfg.yml"
    config.write_text(change(config.read_text()))
    return config.parent


def test_an_export_shows_boxes_from_its_draw_threshold():
    spec = load_model(MOBILENET / "export", Choices()).model.spec
    assert (spec.score, spec.read_from["score"]) == (0.5, "infer_cfg.yml")


@pytest.mark.parametrize(("left", "cause"), [("", "it is empty"), ("mode: paddle\n", "it is cut short")])
def test_an_emptied_config_is_refused(tmp_path, left, cause):
    with pytest.raises(YolotinyError, match=rf"infer_cfg\.yml.*{cause}"):
        load_model(export_with_config(tmp_path, lambda _: left), Choices())


def test_keep_ratio_with_pad_is_top_left_on_the_fill_value(tmp_path):
    steps = "{type: Resize, keep_ratio: true, target_size: [160, 160]}, {type: Pad, fill_value: [90, 90, 90]}"
    folder = export_with_config(tmp_path, lambda _: f"Preprocess: [{steps}, {{type: Permute}}]")
    preprocessing = load_model(folder, Choices()).model.spec.preprocessing
    assert (preprocessing.resize, preprocessing.padding) == ("top-left", 90)
