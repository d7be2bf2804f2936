import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.helpers import IMAGES
from yolotiny import YolotinyError
from yolotiny.images.finding import list_images
from yolotiny.images.loading import load_image, load_with_size, read_image_header
from yolotiny.spec.preprocessing import NORMALIZATIONS, Preprocessing

IMAGE = Image.open(IMAGES[1]).convert("RGB")
BGR = np.asarray(IMAGE)[..., ::-1]


def encoded(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def gap(pixels, expected=BGR):
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("RGB", "BMP"), ("RGB", "WEBP"), ("RGB", "TIFF")],
)
def test_colour_modes(mode, kind):
    image = IMAGE.quantize() if mode == "P" else IMAGE.convert(mode)
    assert gap(load_image(encoded(image, kind))) < 4
    assert gap(load_image(image)) < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_grey(kind):
    grey = IMAGE.convert("L")
    assert gap(load_image(encoded(grey, kind)), np.asarray(grey)[..., None]) < 2


@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
@pytest.mark.parametrize("progressive", [0, 1])
@pytest.mark.parametrize("size", [(397, 319), (5, 3)])
def test_a_jpeg_has_the_very_pixels_that_opencv_reads(sampling, progressive, size):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor, cv2.IMWRITE_JPEG_PROGRESSIVE, progressive]
    data = cv2.imencode(".jpg", cv2.resize(BGR, size), options)[1]
    assert np.array_equal(load_image(data.tobytes()), cv2.imdecode(data, cv2.IMREAD_COLOR))
    halved = load_with_size(data.tobytes(), lambda width, height: (width / 2, height / 2))
    assert np.array_equal(halved.pixels, cv2.imdecode(data, cv2.IMREAD_REDUCED_COLOR_2))
    assert (halved.width, halved.height) == size


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("order", "value"), [("<", "H2x"), (">", "H2x"), (">", "I")])
def test_a_jpeg_is_turned_as_pillow_turns_it(orientation, order, value, tmp_path):
    start = {"<": b"II*\0", ">": b"MM\0*"}[order] + struct.pack(f"{order}IH", 8, 2)
    maker = struct.pack(f"{order}HHI4s", 0x010F, 2, 4, b"cam\0")
    turn = struct.pack(f"{order}HHI{value}I", 0x0112, 4 if value == "I" else 3, 1, orientation, 0)
    (path := tmp_path / "a.jpg").write_bytes(encoded(IMAGE, "JPEG", exif=b"Exif\0\0" + start + maker + turn))
    expected = ImageOps.exif_transpose(Image.open(path))
    assert np.abs(load_image(path)[..., ::-1].astype(int) - expected).mean() < 0.5
    assert read_image_header(path).upright_size == expected.size


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_pixels_and_header_both_follow_xmp_where_exif_has_no_orientation(mode, tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "cam"
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    Image.new(mode, (80, 40)).save(path := tmp_path / "a.jpg", exif=exif, xmp=xmp)
    assert load_image(path).shape[1::-1] == read_image_header(path).upright_size == (40, 80)


@given(st.sampled_from([b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08", b""]), st.binary(max_size=40))
def test_a_damaged_exif_block_costs_no_pixel(start, rest):
    assert load_image(encoded(IMAGE, "JPEG", exif=b"Exif\0\0" + start + rest)).size == BGR.size


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_exif_rotation(kind, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (path := tmp_path / "turned").write_bytes(encoded(IMAGE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif))
    assert gap(load_image(path)) < 3
    assert read_image_header(path).upright_size == IMAGE.size


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("pixels", [BGR, BGR[..., :1]], ids=["colour", "grey"])
def test_sixteen_bit_files(bits, pixels):
    deep = (pixels * ((2**bits - 1) / 255)).astype(np.uint16)
    assert gap(load_image(cv2.imencode(".png", deep)[1].tobytes()), pixels) < 0.5


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.98])
def test_a_truncated_file_is_an_error(kind, share):
    data = encoded(IMAGE, kind)
    with pytest.raises(YolotinyError, match="damaged"):
        load_image(data[: int(len(data) * share)])


@pytest.mark.parametrize("side", [10000, 20000])
def test_a_huge_image_is_refused_from_its_header(side):
    data = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(YolotinyError, match="limit"):
        load_image(data)


def test_a_jpeg_past_the_limit_is_refused():
    with pytest.raises(YolotinyError, match="400x320 pixels; the limit is 1,000"):
        load_with_size(IMAGES[1], most_pixels=1000)


@pytest.mark.parametrize("bad", [BGR / 255, np.zeros((3, 8, 8), np.uint8), None])
def test_other_arrays_are_refused_with_what_is_expected(bad):
    with pytest.raises(YolotinyError, match="BGR uint8"):
        load_image(bad)


def test_any_file_name(tmp_path):
    names = ["a b.JPG", "图片.jpg", os.fsdecode(b"\xff.jpg"), "no-extension"]
    for name in (*names, ".hidden.jpg"):
        (tmp_path / name).write_bytes(IMAGES[1].read_bytes())
    assert [gap(load_image(path)) < 1 for path in list_images(tmp_path)] == [True] * 4


@pytest.mark.parametrize(
    ("steps", "shape"),
    [
        (Preprocessing(100, 100), (80, 100)),
        (Preprocessing(100, 100, "stretch"), (160, 200)),
        (Preprocessing(220, 176), (160, 200)),
        (Preprocessing(230, 230), (320, 400)),
    ],
)
def test_reduced_decoding_keeps_nearly_the_needed_size_and_knows_the_source(steps, shape):
    image = load_with_size(IMAGES[1], steps.scaled_size)
    assert (image.pixels.shape[:2], image.width, image.height) == (shape, 400, 320)


@given(st.sampled_from([1, 10, 333, 10000]), st.sampled_from([1, 10, 777]), st.sampled_from([0, 32]))
def test_letterbox_fits_any_shape_and_maps_back(width, height, trim):
    canvas, place = Preprocessing(96, 64).fit(np.full((height, width, 3), 255, np.uint8), trim)
    assert (canvas == 255).all(2).sum() == place.width * place.height > 0
    assert canvas.shape[0] % 32 == canvas.shape[1] % 32 == 0
    rows, columns = np.nonzero(canvas[..., 0] == 255)
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    np.testing.assert_allclose(place.to_source(box, width, height), [[0, 0, width, height]], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "red", "blue"),
    [("unit", 1, 0), ("symmetric", 1, -1), ("none", 255, 0), ("imagenet", (1 - 0.485) / 0.229, -0.406 / 0.225)],
)
def test_normalisations_by_arithmetic(name, red, blue):
    pure_red = np.array([[[[0, 0, 255]]]], np.uint8)
    assert Preprocessing(1, 1, normalize=NORMALIZATIONS[name]).to_input(pure_red).ravel()[[0, 2]] == pytest.approx(
        [red, blue], abs=1e-5
    )
    assert Preprocessing(1, 1, normalize=NORMALIZATIONS[name], channels="bgr").to_input(pure_red).ravel()[
        [2, 0]
    ] == pytest.approx([red, blue], abs=1e-5)


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_normalising_can_be_undone(name):
    steps = Preprocessing(1, 1, normalize=NORMALIZATIONS[name])
    assert np.array_equal(steps.to_pixels(steps.to_input(BGR[None].copy())[0]), BGR)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_float_tiff_from_0_to_1_is_read_and_another_range_is_named(channels):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 7, channels), np.uint8)
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    fractions, heights = (cv2.imencode(".tif", pixels / np.float32(top), plain)[1].tobytes() for top in (255, 0.1))
    np.testing.assert_array_equal(load_image(fractions), np.broadcast_to(pixels[..., :3], (9, 7, 3)))
    with pytest.raises(YolotinyError, match="floating-point samples from"):
        load_image(heights)
