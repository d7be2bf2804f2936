"""Video as data: which frames are taken, and that near copies neither leak nor count as evidence."""

import gc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolotiny
from tests.helpers import DATA, IMAGES, LABELS, SHAPES
from yolotiny.bundle.bundle import open_bundle
from yolotiny.datasets.dataset import Sample
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.footage import sittings_in
from yolotiny.measuring.image_sets import ImageSet, held_out
from yolotiny.measuring.intervals import images_with_boxes
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.verifying.evidence import drop_in_ap50


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def crossing(count):
    """Frames in which a bright square crosses a dark scene."""
    frames = np.full((count, 72, 128, 3), 40, np.uint8)
    for frame, left in zip(frames, np.linspace(0, 110, count).astype(int), strict=True):
        frame[20:50, left : left + 16] = 250
    return list(frames)


def read(images):
    return ImageSet.read(LABELS, None, images, None, "")


def test_every_frame_with_motion_is_taken_and_few_of_a_still_scene(tmp_path):
    still = [np.full((72, 128, 3), 40, np.uint8)] * 580
    images = read(write_video(tmp_path / "door.avi", [*still, *crossing(40), *still]))
    with_square = [cv2.imread(str(path)).max() > 200 for path in images.paths]
    assert (sum(with_square), 50 < with_square.count(False) < 70) == (40, True)
    stretches = [sample.stretch for sample in images.samples]
    assert (stretches == sorted(stretches), len(set(stretches))) == (True, 32)
    paths = images.part([0]).paths
    del images
    gc.collect()
    assert not paths[0].exists()


def test_a_long_video_is_sampled_from_its_start_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("yolotiny.measuring.footage._MOST_KEPT", 10)
    images = read(write_video(tmp_path / "long.avi", crossing(111)))
    lefts = [np.argmax(cv2.imread(str(path))[35, :, 0] > 200) for path in images.paths]
    assert (len(lefts), lefts[0], lefts[-1] > 100, max(np.diff(lefts)) <= 16) == (10, 0, True, True)


def test_a_folder_may_hold_videos_and_images(tmp_path):
    for name in ("a.avi", "b.AVI"):
        write_video(tmp_path / name, crossing(10))
    cv2.imwrite(str(tmp_path / "still.png"), crossing(2)[0])
    assert [sample.stretch is None for sample in read(tmp_path).samples] == [False] * 20 + [True]


def test_each_video_is_a_sitting_and_so_is_each_part_of_a_long_one(tmp_path):
    lengths = ([900], [5999], [900, 900], [6000], [900, 400_000])
    assert [sittings_in(one) for one in lengths] == [1, 1, 2, 2, 3]
    for name in ("day.avi", "night.avi"):
        write_video(tmp_path / name, [np.full((48, 64, 3), level, np.uint8) for level in range(0, 240, 20)])
    assert ImageSet.read(LABELS, None, tmp_path, None, "").sittings == 2


def test_a_folder_of_frames_is_taken_for_a_video_and_one_of_photos_is_not(tmp_path):
    for name, frames in {"frames": crossing(40), "photos": [cv2.imread(str(path)) for path in IMAGES * 2]}.items():
        (tmp_path / name).mkdir()
        for number, frame in enumerate(frames):
            cv2.imwrite(str(tmp_path / name / f"{number:03d}.jpg"), frame)
    assert [read(tmp_path / name).samples[0].stretch for name in ("frames", "photos")] == [0, None]


@given(st.lists(st.integers(1, 6), min_size=2, max_size=12), st.floats(0.1, 0.5), st.integers(0, 99))
def test_no_stretch_is_split(lengths, share, seed):
    stretches = np.repeat(np.arange(len(lengths)), lengths)
    samples = [replace(Sample.of(DATA, []), stretch=int(one)) for one in stretches]
    count = max(int(share * len(samples)), 1)
    held, rest = held_out(samples, count, seed)
    assert sorted(held + rest) == list(range(len(samples)))
    assert held and rest and not set(stretches[held]) & set(stretches[rest])
    assert abs(len(held) - count) < max(lengths)


def test_copies_of_a_frame_do_not_narrow_the_interval(bundle):
    model = open_bundle(bundle).read_model()
    photos = ImageSet.read(LABELS, SHAPES / "instances.json", None, None, "").samples[:12]
    copies = [one for one in photos for _ in range(9)]
    in_stretches = [replace(one, stretch=place // 9) for place, one in enumerate(copies)]
    errors = []
    for samples in (photos, copies, in_stretches):
        before, after = (
            Accuracy.measure(unsaved_engine(model.at_size(size)), samples) for size in ((192, 192), (96, 96))
        )
        errors.append(drop_in_ap50(before, after).error)
    assert images_with_boxes(before.outcomes) == 12
    assert errors[1] < 0.5 * errors[0]
    assert errors[2] == pytest.approx(errors[0], rel=0.25)


def test_bad_videos_are_refused(cli, bundle, tmp_path, monkeypatch):
    export = ("export", bundle, "--for", "pc", "--out", tmp_path / "e", "--images")
    (tmp_path / "cut.mp4").write_bytes((DATA / "conveyor.mp4").read_bytes()[:3000])
    cli(*export, tmp_path / "cut.mp4").refused("cut.mp4", "truncated")
    cli(*export, write_video(tmp_path / "short.avi", crossing(3))).refused("short.avi", "at least 8")
    cli(*export, "camera:0").refused("Record a few minutes")
    monkeypatch.setattr("yolotiny.measuring.footage._MOST_READ", 20)
    cli(*export, DATA / "conveyor.mp4").refused("conveyor.mp4", "the limit is 20")


def test_optimize_takes_a_video(own_bundle):
    assert yolotiny.optimize(own_bundle, images=DATA / "conveyor.mp4", max_drop=0.2)
    assert open_bundle(own_bundle).manifest.variants
