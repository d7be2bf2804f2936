"""Specialise a model, and race its `run.py` against the usual script on the original, from JPEG files.

    python benchmarks/specialising.py --help

A video's first 60% are given to the search. On the rest, the original's boxes above 0.5 are the labels.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from common import REAL, YOLOTINY, measured, print_table
from export_speed import Program
from peers import SCORE
from predict_speed import BCCD, Race, baseline, each_model, frozen, race_parser

import yolotiny

YOLOV8N = REAL / "onnx/yolov8n.onnx"
# The weights, the settings for freezing them, the video if there is one, and the allowed drop.
CASES = {
    "people": (YOLOV8N, {"classes": "person"}, REAL / "video/people.mp4", 0.03),
    "cars": (YOLOV8N, {"classes": "car"}, REAL / "video/cars.mp4", 0.03),
    "bccd": (BCCD / "yolo-v3-tiny", {"labels": BCCD / "labels.txt"}, None, 0.015),
    "yolov8n-bccd": (REAL / "onnx/yolov8n-bccd.onnx", {}, None, 0.015),
}
SEEN_SHARE = 0.6
SURE = 0.5
DARK = 0.35
TIMED_IMAGES = 500


def split_video(video, folder):
    """Write the first part as a video, and the rest as JPEG files, also darkened."""
    reader = cv2.VideoCapture(video)
    seen = round(SEEN_SHARE * reader.get(cv2.CAP_PROP_FRAME_COUNT))
    size = [int(reader.get(side)) for side in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
    writer = cv2.VideoWriter(folder / "seen.mp4", cv2.VideoWriter.fourcc(*"mp4v"), reader.get(cv2.CAP_PROP_FPS), size)
    for name in ("unseen", "dark"):
        (folder / name).mkdir()
    while (frame := reader.read()[1]) is not None:
        number = int(reader.get(cv2.CAP_PROP_POS_FRAMES))
        if number <= seen:
            writer.write(frame)
        else:
            cv2.imwrite(folder / f"unseen/{number:05d}.jpg", frame)
            cv2.imwrite(folder / f"dark/{number:05d}.jpg", cv2.convertScaleAbs(frame, alpha=DARK))
    writer.release()


def write_labels(bundle, folder):
    """Write the original's sure boxes on the unseen frames as COCO files: for those, and for their dark copies."""
    predictor = yolotiny.Predictor(bundle)
    paths = sorted((folder / "unseen").iterdir())
    boxes = [
        {"image_id": number, "category_id": 1, "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]}
        for number, found in enumerate(predictor.stream(paths, SURE))
        for box in found.boxes
    ]
    for name in ("unseen", "dark"):
        images = [{"id": number, "file_name": str(folder / name / path.name)} for number, path in enumerate(paths)]
        categories = [{"id": 1, "name": predictor.labels[0]}]
        (folder / f"{name}.json").write_text(
            json.dumps({"images": images, "annotations": boxes, "categories": categories})
        )


def only_class(runner, class_id):
    """Keep one class of the usual script's, which runs the whole original."""
    return lambda paths, least: [rows[rows[:, 5] == class_id] * [1, 1, 1, 1, 1, 0] for rows in runner(paths, least)]


def search(bundle, folder, flags):
    """Run the command, unless its export is there, and say what it took."""
    if not (folder / "export").exists():
        seconds, megabytes, status = measured(
            [*YOLOTINY, "export", bundle, "--for", "pc", *flags, "--out", folder / "export"]
        )
        print(
            f"The search took {seconds / 60:.1f} minutes and {megabytes / 1000:.1f} GB, and ended with status {status}."
        )
    return folder / "export"


def print_shares(export, paths):
    """Time each stage of `run.py` on one core."""
    run = runpy.run_path(export / "run.py")
    model = run["Detector"](threads=1).model
    cv2.setNumThreads(1)
    stamps = []
    for path in paths:
        start = time.perf_counter()
        pixels, size = run["read_reduced"](path)
        decoded = time.perf_counter()
        tensor = run["prepare"](pixels)
        prepared = time.perf_counter()
        outputs = model(tensor)
        ran = time.perf_counter()
        json.dumps([run["as_printed"](one) for one in run["postprocess"](outputs, *pixels.shape[1::-1], SCORE, size)])
        stamps.append((start, decoded, prepared, ran, time.perf_counter()))
    cv2.setNumThreads(-1)
    decoding, resizing, network, rest = seconds = np.median(np.diff(stamps), 0)
    shares = [f"{one / seconds.sum():.0%}" for one in (decoding, network, resizing + rest)]
    print_table(("Milliseconds", "JPEG decoding", "Network", "The rest"), [(f"{1000 * seconds.sum():.2f}", *shares)])


def main():
    parser = race_parser(__doc__, CASES)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--video", type=Path, help="another video, for the cases that have one")
    options = parser.parse_args()
    for case, folder, _ in each_model(options, CASES):
        weights, settings, video, max_drop = CASES[case]
        video = video and (options.video or video)
        bundle = frozen(weights, folder, onnx_only=True, **settings)
        if video and not (folder / "dark.json").exists():
            split_video(video, folder)
            write_labels(bundle, folder)
        data = ("--images", folder / "seen.mp4") if video else ("--data", BCCD, "--split", "trainval")
        export = search(bundle, folder, (*data, "--max-drop", max_drop, "--minutes", options.minutes))
        whole = bundle
        if video:
            (folder / "whole").mkdir(exist_ok=True)
            whole = frozen(weights, folder / "whole", onnx_only=True)
        runners = baseline(whole, weights if weights.suffix == ".onnx" else None)
        if video:
            class_id = yolotiny.Predictor(whole).labels.index(settings["classes"])
            runners = {name: only_class(runner, class_id) for name, runner in runners.items()}
        runners["`run.py`"] = Program(sys.executable, "-B", export / "run.py")
        race = Race(runners, bundle, *((folder / "unseen.json",) if video else (BCCD, "test")))
        race.timed_paths = race.paths * max(TIMED_IMAGES // len(race.paths), 1)
        race.run(options.rounds)
        print_shares(export, race.timed_paths)
        if video:
            dark = Race(runners, bundle, folder / "dark.json")
            print_table(("At 35% brightness", "AP50"), [(name, f"{dark.ap50(name):.3f}") for name in runners])


if __name__ == "__main__":
    main()
