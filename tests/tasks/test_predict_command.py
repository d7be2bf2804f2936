import json
import os
import shutil
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from tests.helpers import IMAGES, SHAPES, snapshot
from yolotiny.extras import require

FOLDER = SHAPES / "images"


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 320))
    for frame in range(frames):
        writer.write(cv2.imread(str(IMAGES[frame % 2 * 3])))
    writer.release()
    return path


def test_json_lines_for_files_folders_and_globs(cli, bundle):
    outcome = cli("predict", bundle, FOLDER, "--json")
    assert [row["source"] for row in outcome.lines] == list(map(str, IMAGES))
    assert outcome.lines[1].keys() == {"source", "width", "height", "detections"}
    assert outcome.lines[1]["detections"][0].keys() == {"label", "class_id", "score", "box"}
    assert "Using" in outcome.err
    assert cli("predict", bundle, FOLDER / "0*.jpg", IMAGES[10], "--json").lines == outcome.lines[:11]


def test_a_bad_image_is_reported_and_the_rest_go_on(cli, bundle, tmp_path):
    for name in ("a.jpg", os.fsdecode(b"c\xff.jpg")):
        shutil.copy(IMAGES[0], tmp_path / name)
    (tmp_path / "b.jpg").write_bytes(IMAGES[0].read_bytes()[:3000])
    outcome = cli("predict", bundle, tmp_path, "--json", "--out", tmp_path / "out", "--format", "images,parquet")
    outcome.refused("b.jpg is truncated")
    assert [(len(row["detections"]), "error" in row) for row in outcome.lines] == [(2, False), (0, True), (2, False)]
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 2


def test_every_output_format(cli, bundle, tmp_path):
    out = tmp_path / "out"
    assert (
        cli("predict", bundle, FOLDER, "--out", out, "--format", "images,coco", "--format", "yolo,parquet").status == 0
    )
    written = rows(out / "detections.jsonl")
    results = COCO(SHAPES / "instances.json").loadRes(str(out / "detections.coco.json"))
    assert len(results.anns) == sum(len(row["detections"]) for row in written)
    assert require("pyarrow.parquet").read_table(out / "detections.parquet")["detections"].to_pylist() == [
        row["detections"] for row in written
    ]
    kind, x, y, w, h = np.loadtxt(out / "labels/01.txt")[0]
    first = written[1]["detections"][0]
    assert [kind, (x - w / 2) * 400, (y + h / 2) * 320] == pytest.approx(
        [first["class_id"], first["box"][0], first["box"][3]], abs=0.01
    )
    assert np.abs(cv2.imread(str(out / "01.jpg")).astype(int) - cv2.imread(str(IMAGES[1]))).max() > 100


def test_equal_names_do_not_overwrite_each_other(cli, bundle, tmp_path):
    other = shutil.copy(IMAGES[1], tmp_path / "00.jpg")
    cli("predict", bundle, IMAGES[0], other, "--out", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.jpg")) == ["00-2.jpg", "00.jpg"]


def test_inputs_and_other_folders_are_left_alone(cli, bundle, tmp_path):
    shutil.copy(IMAGES[0], tmp_path)
    before = snapshot(tmp_path)
    cli("predict", bundle, tmp_path, "--out", tmp_path).refused("inside --out")
    cli("predict", bundle, FOLDER, "--out", tmp_path).refused("left alone")
    assert snapshot(tmp_path) == before


def test_video(cli, bundle, tmp_path):
    outcome = cli("predict", bundle, write_video(tmp_path / "clip.avi", 9), "--json", "--out", tmp_path / "out")
    assert [(row["frame"], len(row["detections"])) for row in outcome.lines] == [(n, 2 - n % 2) for n in range(9)]
    assert cv2.VideoCapture(str(tmp_path / "out/clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 9
    os.truncate(tmp_path / "clip.avi", (tmp_path / "clip.avi").stat().st_size // 3)
    cli("predict", bundle, tmp_path / "clip.avi").refused("truncated")


def test_camera(cli, bundle, tmp_path, monkeypatch):
    clip, real = str(write_video(tmp_path / "clip.avi", 9)), cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda source: real(clip if source == 0 else ""))
    assert [row["source"] for row in cli("predict", bundle, "camera:0", "--frames", 4, "--json").lines] == [
        "camera:0"
    ] * 4
    cli("predict", bundle, "camera:1").refused("camera:1 cannot be opened")


def test_ctrl_c_keeps_the_video_so_far(bundle, tmp_path):
    command = [
        sys.executable,
        "-m",
        "yolotiny",
        "predict",
        bundle,
        write_video(tmp_path / "clip.avi", 600),
        "--json",
        "--out",
        tmp_path / "out",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        errors = child.communicate(timeout=60)[1]
    assert (child.returncode, "Traceback" in errors) == (130, False)
    assert 0 < cv2.VideoCapture(str(tmp_path / "out/detections.partial/clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) < 600


def test_shards_cover_everything_once_and_are_stable(cli, bundle, tmp_path):
    def names(folder, shard):
        return [
            os.path.basename(row["source"]) for row in cli("predict", bundle, folder, "--json", "--shard", shard).lines
        ]

    parts = [names(FOLDER, f"{index}/3") for index in range(3)]
    assert all(parts)
    assert sorted(name for part in parts for name in part) == [path.name for path in IMAGES]
    moved = shutil.copytree(FOLDER, tmp_path / "elsewhere")
    (moved / parts[0][0]).unlink()
    assert names(moved, "1/3") == parts[1]
    cli("predict", bundle, FOLDER, "--shard", "3/3").refused("from 0")


def test_resume_skips_what_is_written_and_mends_a_torn_line(cli, bundle, tmp_path):
    arguments = ("predict", bundle, FOLDER, "--json", "--out", tmp_path / "out", "--format", "jsonl")
    whole, file = cli(*arguments).lines, tmp_path / "out/detections.jsonl"
    stored = rows(file)
    file.write_text("".join(file.read_text().splitlines(True)[:10])[:-20])
    assert cli(*arguments, "--resume").lines == whole[9:]
    assert rows(file) == stored
    cli(*arguments, "--resume", "--score", 0.9).refused("other thresholds")
    assert cli(*arguments, "--resume").lines == []
