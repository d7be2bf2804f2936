"""What the Python and the C++ runner must read as `predict` does.

Each demand takes `detect(*arguments)`, which runs a runner and returns the process, the export, and a scratch folder.
"""

import itertools
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import yolotiny
from tests.cameras import cameras
from tests.helpers import AS_SAVED, DATA, IMAGES, REPORTED
from tests.platforms.models import lines_of, succeeded

VIDEO = DATA / "conveyor.mp4"


def assert_same(line, expected, pixels=0.5):
    assert (line["width"], line["height"]) == (expected.width, expected.height), line
    assert [one["label"] for one in line["detections"]] == expected.labels.tolist(), line
    for one, box in zip(line["detections"], expected.boxes.tolist(), strict=True):
        assert one["box"] == pytest.approx(box, abs=pixels), line


def with_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def odd_images(folder):
    """Write one image in the ways that cameras and editors save it."""
    pixels = cv2.imread(str(IMAGES[0]))[:300]
    for bits in (10, 12, 16):
        deep = np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)
        # A hot pixel.
        deep[5, 5] = 65535
        cv2.imwrite(str(folder / f"{bits}-bits.png"), deep)
    cv2.imwrite(str(folder / "floats.tif"), pixels / np.float32(255), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    image = Image.fromarray(pixels[..., ::-1])
    for orientation in range(2, 9):
        image.save(folder / f"turned-{orientation}.webp", lossless=True, exif=with_orientation(orientation))
    image.save(folder / "turned.png", exif=with_orientation(6))
    image.save(folder / "turned.jpg", exif=with_orientation(8))
    image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda level: max(level - 128, 0)))
    image.save(folder / "transparent.png")
    image.save(folder / "transparent-turned.png", exif=with_orientation(5))
    pixels[-40:] = 128
    cv2.imwrite(str(folder / "whole-with-a-grey-end.jpg"), pixels)
    return sorted(folder.iterdir())


def reads_a_folder_of_odd_images(detect, export, scratch):
    (scratch / "in/deeper").mkdir(parents=True)
    images = odd_images(scratch / "in/deeper")
    (scratch / "in/notes.txt").write_text("no image")
    shutil.copy(IMAGES[1], scratch / "in/.hidden.jpg")
    lines = lines_of(succeeded(detect(scratch / "in")))
    assert [line["source"] for line in lines] == list(map(str, images))
    predictor = yolotiny.Predictor(export)
    for line in lines:
        assert line["detections"]
        assert_same(line, predictor(line["source"]))


def refuses_a_cut_jpeg_and_goes_on(detect, export, scratch):
    (scratch / "cut.jpg").write_bytes(IMAGES[0].read_bytes()[:6000])
    child = detect(scratch / "cut.jpg", AS_SAVED / "cut-closed.jpg", IMAGES[0])
    cut, closed, whole = lines_of(child)
    assert (child.returncode, "cut.jpg" in cut["error"], "ends before" in closed["error"]) == (2, True, True)
    assert whole["detections"]


def reads_every_frame_of_a_video(detect, export, scratch):
    predictor = yolotiny.Predictor(export)
    for video in (
        VIDEO,
        AS_SAVED / "video/trimmed.mp4",
        AS_SAVED / "video/vfr.webm",
        REPORTED / "video-pause/pause.mp4",
    ):
        lines = lines_of(succeeded(detect(video)))
        for line, expected in zip(lines, predictor.video(video), strict=True):
            assert (line["source"], line["frame"]) == (str(video), expected.frame)
            assert line["time"] == pytest.approx(expected.time, abs=0.002)
            assert_same(line, expected, pixels=1.5)


def names_a_cut_video_after_its_frames(detect, export, scratch):
    whole = (AS_SAVED / "video/vfr.webm").read_bytes()
    (scratch / "cut.webm").write_bytes(whole[: len(whole) * 3 // 4])
    child = detect(scratch / "cut.webm")
    *frames, last = lines_of(child)
    assert (child.returncode, f"truncated or damaged after {len(frames)} frames" in last["error"]) == (2, True)
    assert frames


def follows_a_stream_through_a_break_and_hides_its_password(detect, export, scratch):
    connections = itertools.count()
    before, after = (cv2.imencode(".jpg", cv2.imread(str(one))[:320, :320])[1].tobytes() for one in IMAGES[:2])

    def frames_at(_):
        return itertools.repeat(after) if next(connections) else [before] * 30

    with cameras(frames_at) as url:
        child = succeeded(detect(url.replace("//", "//me:secret@") + "/live?token=secret", "--max-frames", 40))
    lines = lines_of(child)
    assert (len(lines), {line["source"] for line in lines}, "secret" in child.stdout) == (40, {f"{url}/live"}, False)
    assert_same(lines[-1], yolotiny.Predictor(export)(after), pixels=3)


def names_a_camera_that_is_not_there(detect, export, scratch):
    child = detect(97)
    assert (child.returncode, lines_of(child)[0]["error"].startswith("camera:97 cannot be opened")) == (2, True)


DEMANDS = [
    reads_a_folder_of_odd_images,
    refuses_a_cut_jpeg_and_goes_on,
    reads_every_frame_of_a_video,
    names_a_cut_video_after_its_frames,
    follows_a_stream_through_a_break_and_hides_its_password,
    names_a_camera_that_is_not_there,
]
