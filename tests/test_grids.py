import cv2
import numpy as np
import pytest

from tests.helpers import IMAGES
from yolotiny import YolotinyError
from yolotiny.grids import channel_grid, image_grid, image_with_features


def test_every_image_appears_whole():
    tiles = [np.full((5 + n, 9 - n), 100 + n, np.uint8) for n in range(5)]
    sheet = image_grid(tiles, columns=2)
    assert [(sheet[..., 0] == 100 + n).sum() for n in range(5)] == [tile.size for tile in tiles]


@pytest.mark.filterwarnings("error")
def test_flat_and_broken_channels_are_drawn():
    features = np.stack([np.zeros((4, 4)), np.full((4, 4), np.nan), np.eye(4)])
    assert image_with_features(np.zeros((9, 9, 3), np.uint8), features).shape[1] > channel_grid(features).shape[1] > 160


def test_floats_are_not_images():
    with pytest.raises(YolotinyError, match="uint8"):
        image_grid([np.zeros((4, 4))])


def test_features_command(cli, bundle, tmp_path):
    images = []
    for layer in ("conv2d_0", "7"):
        assert cli("features", bundle, IMAGES[0], "--out", tmp_path / "f.png", "--layer", layer).status == 0
        images.append(cv2.imread(str(tmp_path / "f.png")))
    assert images[1].shape[1] > images[0].shape[1]
    cli("features", bundle, IMAGES[0], "--out", tmp_path / "f.png", "--layer", "conv2d_6").refused("conv2d_5, conv2d_8")
    cli("features", bundle, tmp_path / "f.png", "--out", tmp_path / "f.png").refused("overwrite")
