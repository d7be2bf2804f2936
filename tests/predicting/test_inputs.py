"""No input is dropped in silence. The files in tests/data/reported are rebuilt from public bug reports."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import yolotiny
from tests.helpers import AS_SAVED, IMAGES, REPORTED, python, without
from yolotiny.images.loading import load_image
from yolotiny.predicting.drawing import draw_boxes
from yolotiny.predicting.video.video_file import VideoFile

BROKEN = REPORTED / "broken-frame/broken.mp4"
MJPEG = REPORTED / "bare-mjpeg/camera.mjpeg"
DEEP = REPORTED / "fourteen-bit"
PHOTOS = REPORTED / "heic-in-folder/photos"


@pytest.fixture(params=["pyav", "opencv"])
def each_decoder(request, monkeypatch):
    monkeypatch.setattr("yolotiny.predicting.video.decoders.installed", lambda _: request.param == "pyav")


def labels(row):
    return sorted(one["label"] for one in row["detections"])


@pytest.mark.usefixtures("each_decoder")
def test_a_video_is_read_past_a_broken_frame(cli, bundle):
    outcome = cli("predict", bundle, BROKEN, "--json")
    *frames, last = outcome.lines
    assert (len(frames), frames[-1]["time"], "broken.mp4 is damaged: 1 of" in last["error"]) == (39, 3.9, True)
    assert (outcome.status, "39 frames. Skipped 1 frame that could not be decoded" in outcome.err) == (2, True)


@pytest.mark.usefixtures("each_decoder")
def test_a_video_is_read_through_a_pause(cli, bundle):
    outcome = cli("predict", bundle, REPORTED / "video-pause/pause.mp4", "--json")
    assert (outcome.status, len(outcome.lines), outcome.lines[-1]["time"]) == (0, 40, 123.9)
    assert "Read 0 images and 40 frames. Skipped nothing." in outcome.err


@pytest.mark.usefixtures("each_decoder")
@pytest.mark.parametrize("name", ["camera.mjpeg", "camera.MJPG", "camera.bin", "camera"])
def test_bare_motion_jpeg_is_a_video(cli, bundle, tmp_path, name):
    outcome = cli("predict", bundle, shutil.copy(MJPEG, tmp_path / name), "--json", "--every", 3)
    assert (outcome.status, [row["frame"] for row in outcome.lines]) == (0, list(range(0, 20, 3)))
    assert "for --every 3" in outcome.err


def test_a_cameras_http_answer_saved_to_a_file_is_a_video(tmp_path):
    parts = [b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + IMAGES[0].read_bytes() + b"\r\n"] * 5
    (tmp_path / "saved").write_bytes(b"".join(parts) + b"--frame--\r\n")
    assert len(list(VideoFile(tmp_path / "saved").frames(1))) == 5


def test_motion_jpeg_named_as_a_photo_is_refused_and_a_photo_with_previews_is_not(cli, bundle, tmp_path):
    cli("predict", bundle, shutil.copy(MJPEG, tmp_path / "camera.jpg")).refused("is a video", ".mjpeg")
    photo = Image.open(IMAGES[0])
    photo.save(tmp_path / "stereo.mpo", save_all=True, append_images=[photo] * 3)
    preview = cv2.imencode(".jpg", np.zeros((40, 40, 3), np.uint8))[1].tobytes()
    (tmp_path / "previews").write_bytes(IMAGES[0].read_bytes() + preview * 3)
    outcome = cli("predict", bundle, tmp_path / "stereo.mpo", tmp_path / "previews", "--json")
    assert (outcome.status, ["frame" in row for row in outcome.lines]) == (0, [False, False])


def turned_video(path):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 10, width=64, height=32)
        stream.set_display_rotation(90)
        for shade in range(3):
            pixels = np.zeros((32, 64, 3), np.uint8)
            pixels[:16, :16] = 100 + 50 * shade
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["clip.ts", "trimmed.mp4", "vfr.webm", "turned"])
def test_pyav_gives_the_frames_and_times_that_opencv_gives(name, tmp_path):
    path = turned_video(tmp_path / "turned.mp4") if name == "turned" else AS_SAVED / "video" / name
    capture = cv2.VideoCapture(str(path))
    for frame in VideoFile(path).frames(1):
        pixels = capture.read()[1]
        assert frame.time == pytest.approx(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, abs=1e-3)
        assert np.abs(frame.pixels.astype(int) - pixels).mean() < 1
    assert not capture.read()[0]


@contextmanager
def serving(folder):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_file_at_a_url_is_read_once_as_what_it_is(cli, bundle, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    video = shutil.copy(AS_SAVED / "video/trimmed.mp4", site / "my clip")
    shutil.copy(IMAGES[0], site / "snapshot.cgi")
    with serving(site) as url:
        outcome = cli(
            "predict", bundle, f"{url}/my clip", f"{url}/snapshot.cgi?x=1", "--json", "--out", tmp_path / "out"
        )
        assert len(list(yolotiny.Predictor(bundle).video(f"{url}/snapshot.cgi"))) == 1
        cli("predict", bundle, f"{url}/none.mp4").refused("none.mp4 cannot be opened")
        monkeypatch.setattr("yolotiny.predicting.video.downloading.MAX_DOWNLOAD_BYTES", 100)
        cli("predict", bundle, f"{url}/my clip").refused("over 100 bytes")
    local = cli("predict", bundle, video, IMAGES[0], "--json").lines
    assert [(row.get("frame"), labels(row)) for row in outcome.lines] == [
        (row.get("frame"), labels(row)) for row in local
    ]
    assert sorted(path.name for path in (tmp_path / "out").glob("stream*")) == ["stream-2.jpg", "stream.mp4"]


def test_heic_and_avif_are_read_or_named_with_their_extra(cli, bundle, monkeypatch):
    _, heic, avif = cli("predict", bundle, PHOTOS, "--json").lines
    assert (labels(heic), labels(avif)) == (["circle", "square"], ["triangle"])
    child = python("-c", without("pi_heif"), "predict", bundle, PHOTOS)
    assert (child.returncode, "b.heic is a HEIC image" in child.stderr, "yolotiny[heic]" in child.stderr) == (
        2,
        True,
        True,
    )
    assert "Read 2 images" in child.stderr


@pytest.mark.parametrize(("deep", "plain", "bits"), [("colour14", "colour8", 14), ("hot-pixel12", "grey8", 12)])
def test_deep_images_give_the_boxes_of_their_8_bit_twins(cli, bundle, deep, plain, bits):
    outcome = cli("predict", bundle, DEEP / f"{deep}.png", DEEP / f"{plain}.png", "--json")
    assert labels(outcome.lines[0]) == labels(outcome.lines[1]) != []
    assert f"scaled as {bits}-bit" in outcome.err


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("hot", [np.s_[:0], np.s_[0, 0], np.s_[:, 7], np.s_[0], np.s_[5:7, 5:7], np.s_[::9, ::9]])
def test_hot_pixels_rows_and_columns_do_not_darken_an_image(bits, hot):
    plain = np.tile(np.linspace(0, 255, 64), (48, 1))
    deep = np.rint(plain / 255 * (2**bits - 1)).astype(np.uint16)
    deep[hot] = 65535
    plain[hot] = 255
    assert np.abs(load_image(cv2.imencode(".png", deep)[1].tobytes())[..., 0] - plain).max() <= 1


def test_a_run_ends_by_saying_what_it_skipped(cli, bundle, tmp_path):
    shutil.copy(IMAGES[0], tmp_path)
    shutil.copy(BROKEN, tmp_path)
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "raw.CR2").write_bytes(b"II*\0")
    (tmp_path / "more").symlink_to(IMAGES[0].parent)
    frames = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "two.gif", save_all=True, append_images=frames[1:])
    outcome = cli("predict", bundle, tmp_path)
    summary = outcome.err.splitlines()[-1]
    for part in ("Read 2 images and 0 frames", "1 video", "broken.mp4", "(.cr2)", "more: it is a link", "empty.jpg"):
        assert part in summary
    assert (outcome.status, "two.gif holds several frames" in outcome.err) == (2, True)


def test_captions_leave_small_objects_visible():
    random = np.random.default_rng(0)
    corners = np.stack(np.meshgrid(np.arange(40, 3900, 60), np.arange(40, 600, 45)), -1).reshape(-1, 2)
    corners += random.integers(-8, 8, corners.shape)
    boxes = np.c_[corners, corners + 24]
    drawn = draw_boxes(
        np.zeros((700, 4000, 3), np.uint8), boxes, np.zeros(len(boxes), int), ["platelet 0.93"] * len(boxes)
    )
    hidden = [drawn[top + 2 : bottom - 2, left + 2 : right - 2].any(2).mean() for left, top, right, bottom in boxes]
    outlines = draw_boxes(np.zeros_like(drawn), boxes, np.zeros(len(boxes), int), [""] * len(boxes))
    assert max(hidden) < 0.4
    assert drawn.any(2).sum() > 2 * outlines.any(2).sum()


def test_using_yolotiny_leaves_the_hosts_settings_alone(bundle):
    script = f"""
import io, os, signal, warnings, cv2, yolotiny
from PIL import Image
def state():
    return cv2.utils.logging.getLogLevel(), cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS, sorted(Image.OPEN)
Image.init()
stopped = []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(1))
before, environment = state(), set(os.environ)
predictor = yolotiny.Predictor({str(bundle)!r})
predictor({str(PHOTOS / "b.heic")!r}), list(predictor.video({str(MJPEG)!r}))
assert state() == before
print(*set(os.environ) - environment)
yolotiny.Predictor({str(bundle)!r}, "paddle")
os.kill(os.getpid(), signal.SIGTERM)
Image.MAX_IMAGE_PIXELS = 100_000
Image.open({str(IMAGES[0])!r})
assert stopped
"""
    child = python("-c", script)
    assert (child.returncode, "DecompressionBombWarning" in child.stderr) == (0, True), child.stderr
    manual = (REPORTED.parents[2] / "docs/python.md").read_text()
    assert [name for name in child.stdout.splitlines()[0].split() if name not in manual] == []
