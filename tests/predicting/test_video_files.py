"""Video files as cameras and failed copies leave them, with PyAV and with OpenCV alone."""

import functools
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from tests.helpers import AS_SAVED, IMAGES
from yolotiny import YolotinyError
from yolotiny.predicting.video.video_file import VideoFile

FRAMES = 24
INDEX_FIRST = {"movflags": "+faststart"}
# Each file's codec, and its container's options.
KINDS = {
    "h264.mp4": ("libx264", INDEX_FIRST),
    "mpeg4.mp4": ("mpeg4", INDEX_FIRST),
    "fragments.mp4": ("libx264", {"movflags": "frag_keyframe+empty_moov"}),
    "h264.mkv": ("libx264", {}),
    "recorder.mkv": ("libx264", {"live": "1"}),
    "vp8.webm": ("libvpx", {}),
    "vp8.ivf": ("libvpx", {}),
    "vp8.ogv": ("libvpx", {}),
    "mpeg4.avi": ("mpeg4", {}),
    "h264.ts": ("libx264", {}),
    "h264.flv": ("libx264", {}),
    "mpeg2.mpg": ("mpeg2video", {}),
    "wmv2.wmv": ("wmv2", {}),
}
DAMAGES = {
    "second half zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "last fifth zeroed": lambda data: data[: len(data) * 4 // 5].ljust(len(data), b"\0"),
    "second half overwritten": lambda data: data[: len(data) // 2] + np.random.default_rng(0).bytes(len(data) // 2),
    "cut": lambda data: data[: len(data) * 2 // 3 | 1],
}


@pytest.fixture(autouse=True, params=["pyav", "opencv"])
def decoder(request, monkeypatch):
    monkeypatch.setattr("yolotiny.predicting.video.decoders.installed", lambda _: request.param == "pyav")
    return request.param


@functools.cache
def scenes():
    return [cv2.resize(cv2.imread(str(path)), (128, 96)) for path in IMAGES[:FRAMES]]


def write(path, codec, options, frames=None, prepare=lambda stream: None):
    frames = frames or scenes()
    with av.open(path, "w", options=options) as file:
        stream = file.add_stream(codec, 25, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.codec_context.gop_size = 6
        prepare(stream)
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        file.mux(stream.encode())
    return path


def read(path):
    return list(VideoFile(path).frames(1))


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_file_is_read_and_one_that_ends_early_is_refused(name, tmp_path):
    whole = write(tmp_path / name, *KINDS[name])
    assert len(read(whole)) == FRAMES
    data = whole.read_bytes()
    for damage, spoil in DAMAGES.items():
        whole.write_bytes(spoil(data))
        with pytest.raises(YolotinyError, match=r"truncated|damaged"):
            read(whole)
            pytest.fail(damage)


def test_the_command_does_not_exit_0_on_a_zeroed_tail(cli, letterboxed, tmp_path):
    video = write(tmp_path / "clip.mp4", "mpeg4", INDEX_FIRST)
    video.write_bytes(DAMAGES["second half zeroed"](video.read_bytes()))
    outcome = cli("predict", letterboxed, video)
    outcome.refused("clip.mp4")
    assert "Skipped nothing" not in outcome.err


@pytest.mark.parametrize(("name", "count"), [("trimmed.mp4", 20), ("vfr.webm", 24), ("clip.ts", 20)])
def test_a_wrong_frame_count_is_no_damage(name, count):
    assert len(read(AS_SAVED / "video" / name)) == count


def test_a_phones_own_data_after_its_video_is_no_damage(tmp_path):
    video = write(tmp_path / "phone.mp4", "libx264", {})
    video.write_bytes(video.read_bytes() + b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data" + bytes(600))
    assert len(read(video)) == FRAMES


def test_a_phones_video_is_read_upright(tmp_path):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    video = write(tmp_path / "turned.mp4", "libx264", {}, [pixels] * 2, lambda stream: stream.set_display_rotation(90))
    assert np.abs(read(video)[0].pixels.astype(int) - np.rot90(pixels)).mean() < 2


def test_av1_is_read_or_named(tmp_path):
    video = write(tmp_path / "av1.mp4", "libsvtav1", {}, scenes()[:3])
    try:
        assert len(read(video)) == 3
    except YolotinyError as error:
        assert cv2.__version__.startswith("4.")
        assert ("AV1" in str(error), "yolotiny[video]" in str(error)) == (True, True)


def test_wide_pixels_are_seen_and_drawn_in_the_scenes_shape(cli, letterboxed, tmp_path):
    def twice_as_wide(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    narrow = cv2.resize(cv2.imread(str(IMAGES[1])), (200, 320), interpolation=cv2.INTER_AREA)
    video = write(tmp_path / "narrow.mp4", "libx264", {}, [narrow] * 2, twice_as_wide)
    photo, frame, _ = cli("predict", letterboxed, IMAGES[1], video, "--json", "--out", tmp_path / "out").lines
    assert (frame["width"], frame["height"]) == (photo["width"], photo["height"]) == (400, 320)
    assert frame["detections"][0]["box"] == pytest.approx(photo["detections"][0]["box"], abs=3)
    with av.open(tmp_path / "out/narrow.mp4") as drawn:
        assert (drawn.streams.video[0].width, drawn.streams.video[0].height) == (400, 320)
