"""The real DALI and nvImageCodec, on their CPU back ends. `tests/gpu` runs the same on a GPU."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.helpers import AS_SAVED, IMAGES
from yolotiny import YolotinyError
from yolotiny.extras import installed
from yolotiny.images.loading import load_image, load_with_size
from yolotiny.predicting.gpu_decoding import GpuDecoder
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Preprocessing
from yolotiny.training.augment import centre_crop
from yolotiny.training.dali_loader import DaliLoader
from yolotiny.training.loading import Sharding

needs_dali = pytest.mark.skipif(not installed("nvidia.dali"), reason="the [dali] extra is not installed")
needs_codec = pytest.mark.skipif(not installed("nvidia.nvimgcodec"), reason="the [dali] extra is not installed")
ITEMS = [(path, number) for number, path in enumerate(IMAGES[:11])]


def assert_validation_tensors_agree(gpu, channels="rgb", planes=3):
    """The tolerance that the manual states, in pixel values: 1 on average, and 4 for 99 values in 100."""
    steps = Preprocessing(64, 96, normalize=NORMALIZATIONS["imagenet"], channels=Channels(channels), planes=planes)
    found = np.concatenate([images for images, _ in DaliLoader(steps, (64, 96), gpu, 1).centre_crops(ITEMS, 4)])
    expected = steps.to_input(np.stack([centre_crop(load_image(path), (64, 96)) for path, _ in ITEMS]))
    gaps = np.abs(found - expected) * steps.mean_and_divisor[1][:, None, None]
    assert (gaps.mean() <= 1, np.quantile(gaps, 0.99) <= 4) == (True, True), (gaps.mean(), gaps.max())


def assert_decodes_as_opencv(decoder):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.open(IMAGES[1]).save(stream := io.BytesIO(), "JPEG", exif=exif)
        data = stream.getvalue()
        assert np.abs(load_with_size(data, decoder=decoder).pixels.astype(int) - load_image(data)).mean() <= 1
    for damaged in (data[:3000], data[:3000] + b"\xff\xd9", (AS_SAVED / "cut-closed.jpg").read_bytes()):
        with pytest.raises(YolotinyError, match="truncated or damaged"):
            load_with_size(damaged, decoder=decoder)


@needs_dali
@pytest.mark.parametrize(("channels", "planes"), [("rgb", 3), ("bgr", 3), ("rgb", 1)])
def test_both_loaders_give_the_same_validation_tensors(channels, planes):
    assert_validation_tensors_agree(None, channels, planes)


@needs_dali
def test_the_shards_cover_each_image_once():
    loader = DaliLoader(Preprocessing(32, 32), (32, 32), None, 1)
    seen = []
    for rank in range(3):
        batches = Sharding(len(ITEMS), 3, ranks=3).batches(0, rank)
        shard = [ITEMS[index] for batch in batches for index in batch]
        loaded = [labels[:, 0].tolist() for _, labels in loader.training(shard, 3, 0, 0.5)]
        assert loaded == [batch for batch in batches if batch]
        seen += sum(loaded, [])  # noqa: RUF017
    assert sorted(seen) == list(range(len(ITEMS)))


@needs_dali
def test_pretraining_learns_and_names_a_damaged_image(cli, tmp_path):
    for name, level in (("dark", 40), ("light", 215)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(8):
            Image.new("RGB", (50 + number, 60), (level + number,) * 3).save(tmp_path / f"data/{name}/{number}.jpg")
    flags = ("--data", tmp_path / "data", "--weights", "demo", "--loader", "dali", "--size", 32, "--batch", 4)
    assert cli("pretrain", *flags, "--epochs", 12, "--out", tmp_path / "run", "--json").json["best"]["value"] == 1
    (tmp_path / "data/dark/3.jpg").write_bytes(b"junk")
    cli("pretrain", *flags, "--epochs", 1, "--out", tmp_path / "other").refused("3.jpg")


@needs_codec
def test_nvimagecodec_turns_and_refuses_as_opencv_does():
    assert_decodes_as_opencv(GpuDecoder(None))
