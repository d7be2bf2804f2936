import hashlib
import json
import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.helpers import CHECKPOINTS, DATA, FLUID, SHAPES, assert_heads, darknet_bytes, random_arrays
from yolotiny import YolotinyError, read_checkpoint
from yolotiny.formats.cfg.presets import built_in
from yolotiny.formats.records import record_size, write_record
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.activations import Leaky
from yolotiny.network.numpy_ops import forward

STATE_DICT = CHECKPOINTS / "paddle-3.3/state-dict.pdparams"
ANSWERS = json.loads((DATA / "fluid/answers.json").read_text())


def assert_is_the_shapes_model(path):
    model = load_model(path, Choices()).model
    assert_heads(lambda image: forward(model.network, model.weights, image), SHAPES / "expected-heads.npz")


def test_records_equal_paddles_own_bytes(arrays):
    assert (record_size((16, 3, 3, 3)), record_size((256,)), record_size((1,), "int64")) == (1758, 1049, 32)
    assert all(write_record(array) == (FLUID / "folder" / name).read_bytes() for name, array in arrays.items())


def test_schedule_counter_does_not_shift_the_parameters(arrays):
    found = read_checkpoint(FLUID / "single-sgd-schedule")
    assert all(np.array_equal(found[name], array) for name, array in arrays.items())
    assert found["#00"].dtype == np.int64


@pytest.mark.parametrize("name", ANSWERS)
def test_other_optimizers_widths_and_frozen_layers_from_paddle_1_8(name):
    weights = load_model(DATA / "fluid" / name, Choices()).binding
    digest = hashlib.sha256(b"".join(weights.arrays[key].tobytes() for key in sorted(weights.arrays)))
    assert {"classes": weights.network.classes, "sha256": digest.hexdigest()} == ANSWERS[name]


@pytest.mark.parametrize(
    "given",
    [
        *(f"paddle-2.6/frozen/model{end}" for end in ("", ".pdmodel", ".pdiparams")),
        *(f"paddle-3.3/frozen/model{end}" for end in ("", ".json", ".pdiparams")),
        *(f"paddle-1.8/static-save/model{end}" for end in ("", ".pdmodel", ".pdparams")),
        *(f"paddle-1.8/frozen-{end}" for end in ("combined/__model__", "combined/__params__", "folder/__model__")),
    ],
)
def test_a_frozen_model_by_prefix_or_either_file(given):
    assert_is_the_shapes_model(CHECKPOINTS / given)


@pytest.mark.parametrize(
    "source", [STATE_DICT, FLUID / "frozen-combined/__params__", CHECKPOINTS / "paddle-2.6/frozen/model.pdiparams"]
)
def test_content_decides_and_not_the_extension(source, tmp_path):
    assert_is_the_shapes_model(shutil.copy(source, tmp_path / "my model.weights"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("inner", ["folder-momentum", "frozen-combined", "single-momentum"])
def test_archives(kind, inner, tmp_path):
    shutil.copytree(
        FLUID, tmp_path / "in", ignore=lambda folder, names: set(names) - {inner} if folder == str(FLUID) else ()
    )
    assert_is_the_shapes_model(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "in"))


def test_stray_files_in_a_folder(tmp_path):
    folder = shutil.copytree(FLUID / "folder", tmp_path / "f")
    for name in ("notes.txt", ".DS_Store", "empty", "._conv2d_0.w_0"):
        (folder / name).write_text(name.replace("empty", ""))
    shutil.copy(folder / "conv2d_1.w_0", folder / "conv2d_0.w_0.bak")
    assert_is_the_shapes_model(folder)


@pytest.mark.parametrize("source", [STATE_DICT, FLUID / "folder"])
def test_safetensors_npz_and_every_pickle_protocol(source, tmp_path):
    state = read_checkpoint(source)
    save_file(state, tmp_path / "a")
    np.savez_compressed(
        tmp_path / "b.npz", **{name: np.asfortranarray(array.astype(">f4")) for name, array in state.items()}
    )
    for protocol in (2, 3, 4, 5):
        (tmp_path / str(protocol)).write_bytes(
            pickle.dumps({"net": state, "optimizer": {"m": np.ones(9)}, "lr": np.float32(1)}, protocol)
        )
    for path in tmp_path.iterdir():
        assert_is_the_shapes_model(path)


def test_paddles_special_pickle_forms(tmp_path):
    class RawTensor:
        def __reduce__(self):
            return eval, ("data", {"data": np.arange(3.0)})

    slices = {
        "big@@.0": np.arange(4.0),
        "big@@.1": np.arange(4.0, 6),
        "UnpackBigParamInfor@@": {"big": {"OriginShape": (2, 3), "slices": ["big@@.0", "big@@.1"]}},
    }
    (path := tmp_path / "p").write_bytes(
        pickle.dumps({"raw": RawTensor(), "half": np.array([0x3FC0, 0xC000], np.uint16), **slices}, 2)
    )
    assert {name: array.tolist() for name, array in read_checkpoint(path).items()} == {
        "raw": [0, 1, 2],
        "half": [1.5, -2],
        "big": [[0, 1, 2], [3, 4, 5]],
    }


@pytest.mark.parametrize("header", [(0, 2, 0, 9, 0), (0, 2, 5, 9, 0), (0, 1, 0, 9), (0, 2, 0, 9)])
def test_darknet_headers_and_the_class_count_from_the_length(header, tmp_path):
    expected = random_arrays(built_in("yolov3-tiny").resized({}, 1))
    (path := tmp_path / "w").write_bytes(darknet_bytes(expected, header))
    assert path.stat().st_size == 34_704_996 - 4 * (5 - len(header))
    model = load_model(path, Choices()).model
    assert model.spec.labels == ("0",)
    assert all(np.array_equal(model.weights[name], array) for name, array in expected.items())


def test_anchors_and_size_are_read_from_a_graph():
    spec = load_model(DATA / "fluid/frozen-decoded", Choices()).model.spec
    assert [head.layer.priors for head in spec.heads.heads] == [
        ((40, 41), (50, 51), (60, 61)),
        ((10, 11), (20, 21), (30, 31)),
    ]
    assert (spec.size, spec.origins["anchors"], spec.origins["size"]) == ((128, 96), "read", "read")


def test_a_graph_with_another_activation_is_read_as_it_is_unless_a_network_is_named():
    network = load_model(DATA / "fluid/frozen-leaky", Choices()).model.network
    assert network.blocks[0].conv.activation == Leaky(0.02)
    with pytest.raises(YolotinyError, match=r"at conv2d_0 it has .*leaky slope=0.02 where the network has .*relu"):
        load_model(DATA / "fluid/frozen-leaky", Choices("paddle-tiny"))


def test_two_networks_in_one_file_are_refused(tmp_path):
    state = read_checkpoint(STATE_DICT)
    (path := tmp_path / "p").write_bytes(pickle.dumps({"model": state, "ema": state}))
    with pytest.raises(YolotinyError, match=r"ambiguous.*--select"):
        load_model(path, Choices())


def test_like_layers_with_no_order_are_refused(tmp_path):
    words = {"backbone.1.": "north.", "backbone.2.": "south.", "backbone.5.": "east.", "tip0.": "west."}
    state = read_checkpoint(STATE_DICT)
    for old, new in words.items():
        state = {name.replace(old, new): array for name, array in state.items()}
    save_file(state, tmp_path / "s")
    with pytest.raises(YolotinyError, match=r"ambiguous.*Number the layers"):
        load_model(tmp_path / "s", Choices())


def test_a_folder_of_several_checkpoints_is_refused():
    with pytest.raises(YolotinyError, match="several checkpoints"):
        load_model(FLUID, Choices())
