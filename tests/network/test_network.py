import numpy as np
import pytest

from tests.helpers import EVERYTHING, SHAPES, assert_heads, load_network, network_of
from yolotiny import YolotinyError
from yolotiny.formats.cfg.parsing import parse_cfg
from yolotiny.formats.cfg.presets import built_in
from yolotiny.formats.cfg.writing import write_cfg
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.layers import MaxPool
from yolotiny.network.numpy_ops import NumpyOperations, forward


def test_yolov3_tiny_has_darknets_figures():
    network = built_in("yolov3-tiny")
    assert sum(np.prod(shape) for shape in network.shapes().values()) == 8_858_734
    assert round(network.flops(416, 416) / 1e9, 2) == 5.56
    assert [(head.stride, head.layer.priors[0]) for head in network.heads] == [(32, (81, 82)), (16, (10, 14))]


def test_paddle_tiny_has_two_unread_layers():
    network = built_in("paddle-tiny")
    assert [block.name for block in network.unread_blocks] == ["conv2d_6", "conv2d_7"]
    assert (len(network.shapes(unread=True)), len(network.shapes())) == (69, 59)


def test_numpy_forward_equals_paddle_1_8(arrays):
    template = built_in("paddle-tiny")
    network = template.resized({block.index: len(arrays[block.kernel]) for block in template.blocks}, 3)
    assert_heads(lambda image: forward(network, arrays, image), SHAPES / "expected-heads.npz")


def test_padded_cells_never_win_a_pool():
    x = -np.array([[[[1.0, 2], [3, 4]]]])
    assert NumpyOperations({}).max_pool(x, MaxPool((0,), 2, 1, 0)).tolist() == x.tolist()


def test_a_written_cfg_reads_back():
    cfg = parse_cfg(EVERYTHING, "all")
    assert parse_cfg(write_cfg(cfg.network, cfg.stated), "again") == cfg


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.strip().upper().encode("utf-16"),
        lambda text: (
            text.replace("filters=14", "filters = 14#(n+5)*2 中文")
            .replace("[yolo]", "; note\n[yolo] # head")
            .encode("gbk")
        ),
    ],
)
def test_cfg_as_people_save_it(tmp_path, save):
    (path := tmp_path / "my net.cfg").write_bytes(save(EVERYTHING))
    assert load_network(path) == network_of(EVERYTHING)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("activation=relu", "activation=selu", "selu is not supported"),
        ("[dropout]", "[reorg]", "reorg"),
        ("size=5", "dilation=2\nsize=5", "dilation"),
        ("filters=16", "filters=many", "numbers"),
        ("layers=-1,6", "layers=-1,60", "does not come before"),
        ("channels=1", "channels=4", "channels=4"),
        ("mask=2,3", "mask=2,9", "from 0 to 3"),
        ("scale_x_y=1.2", "scale_x_y=1,2", "one number"),
        ("layers=-1,-2", "layers=-1;-2", "semicolon"),
    ],
)
def test_anything_else_is_refused_with_its_line(old, new, words):
    line = EVERYTHING.split("\n").index(old) + 1
    with pytest.raises(YolotinyError, match=f"all.cfg, line {line}: .*{words}"):
        parse_cfg(EVERYTHING.replace(old, new, 1), "all.cfg")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("filters=14", "filters=15", "needs filters=14"),
        ("layers=-1,6", "layers=-1,0", "different sizes"),
        ("filters=16", "filters=16\nfilters=8", "already set"),
    ],
)
def test_layers_that_do_not_fit_together(old, new, words):
    with pytest.raises(YolotinyError, match=rf"line \d+: .*{words}"):
        parse_cfg(EVERYTHING.replace(old, new, 1), "all.cfg")


def test_a_wrong_size_names_the_nearest_that_work():
    with pytest.raises(YolotinyError, match="384x288 or 416x320"):
        load_model("demo", Choices(size="400x300"))
