"""Detect objects, and print a line of JSON for each image or frame: python run.py [--score X] SOURCE...

A source is an image, a folder, a pattern, a video, a camera's number, or a stream's URL.
`python run.py --check` tests this device against the reference's answers in check/. Other programs import `Detector`.
Every number that this needs is in export.json. It runs on Python 3.6 and later.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import time
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.predicting.video.containers import is_video_file
from yolotiny.predicting.video.live import newest_frames
from yolotiny.predicting.video.video_file import VideoFile
from yolotiny.runtimes.machine import reuse_freed_memory

from detecting import detect
from drawings import Drawings
from images import read_reduced
from runtime import load_model
from self_test import self_test
from settings import EXPORT, HERE
from sources import connect, find_sources

TIMED_SECONDS = 2
# How many images each thread may be given before the first of them is printed. Those to be drawn are held until then.
AHEAD = 8
AHEAD_IF_DRAWN = 2
# What is printed for an image or a frame, with any pixels to draw on, and the frames per second of its video.
Result = namedtuple("Result", "line pixels frame_rate")


def failure(source, error):
    return Result({"source": source, "width": None, "height": None, "detections": [], "error": str(error)}, None, None)


def as_printed(one):
    return {**one, "score": round(one["score"], 5), "box": [round(side, 2) for side in one["box"]]}


def in_order(jobs, workers, ahead):
    """Call each job on a thread, and yield the results in order."""
    pending = deque()
    with ThreadPoolExecutor(workers) as pool:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) >= ahead * workers:
                # Waking for each result would cost a small model a tenth of its speed.
                pending[len(pending) // 2].exception()
                pending[0].exception()
            while pending and pending[0].done():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Detector:
    """The loaded model. Any number of threads may call it at once."""

    def __init__(self, threads=0, device="CPU", streams=1):
        """With `threads` 0 it takes all cores. They are shared among `streams` images at once."""
        self.model = load_model(HERE, EXPORT, threads, streams, device)
        self.streams = streams
        self.keeps_pixels = False

    def __call__(self, image, score=None):
        """Return the detections in a file or in BGR pixels, best first. `score` replaces the stored thresholds."""
        if not isinstance(image, np.ndarray):
            pixels, size = read_reduced(image)
            return detect(self.model, pixels, score, size)
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise YolotinyError(f"The image is {image.dtype} of shape {image.shape}. Give BGR uint8 [H, W, 3].")
        return detect(self.model, image, score)

    def stream(self, *sources, score=None):
        """Yield what the command prints for these sources, as dictionaries."""
        return (result.line for result in self.results(*find_sources(sources), score))

    def of_image(self, path, score):
        try:
            pixels, (width, height) = read_reduced(path)
        except YolotinyError as error:
            return failure(path, error)
        found = list(map(as_printed, detect(self.model, pixels, score, (width, height))))
        line = {"source": path, "width": width, "height": height, "detections": found}
        return Result(line, pixels if self.keeps_pixels else None, None)

    def of_frame(self, video, frame, score):
        height, width = frame.pixels.shape[:2]
        line = {"source": video.label, "frame": frame.number, "time": frame.time, "width": width, "height": height}
        line["detections"] = list(map(as_printed, detect(self.model, frame.pixels, score)))
        return Result(line, frame.pixels if self.keeps_pixels else None, video.frame_rate)

    def jobs(self, files, score, every, most):
        """Each thread takes an image all the way, so reading overlaps the network."""
        for path in files:
            if not is_video_file(Path(path)):
                yield partial(self.of_image, path, score)
                continue
            try:
                video = VideoFile(path)
                for frame in itertools.islice(video.frames(every), most):
                    yield partial(self.of_frame, video, frame, score)
            except YolotinyError as error:
                yield partial(failure, path, error)

    def results(self, files, live, score=None, every=1, most=None):
        """Yield the files' results in order, and then those of each live source's newest frame, in turn."""
        ahead = AHEAD_IF_DRAWN if self.keeps_pixels else AHEAD
        yield from in_order(self.jobs(files, score, every, most), self.streams + (self.streams > 1), ahead)
        connected = []
        for video in live:
            try:
                connect(video)
                connected.append(video)
            except YolotinyError as error:
                yield failure(video.label, error)
        with contextlib.closing(newest_frames(connected, every, most)) as frames:
            for video, frame in frames:
                yield (
                    failure(video.label, frame) if isinstance(frame, Exception) else self.of_frame(video, frame, score)
                )


def images_per_second(detector, files):
    """Time the files from reading to boxes: the best of a few rounds, after one that warms up."""
    rates = []
    first = time.perf_counter()
    while len(rates) < 2 or time.perf_counter() < first + TIMED_SECONDS:
        start = time.perf_counter()
        count = 0
        for result in detector.results(files, []):
            if "error" in result.line:
                raise YolotinyError(result.line["error"])
            count += 1
        rates.append(count / (time.perf_counter() - start))
    return max(rates[1:])


def print_results(results, folder, every):
    """Print each line, and with a folder, draw. Return the exit status."""
    status = 0
    with contextlib.ExitStack() as stack:
        drawings = folder and stack.enter_context(contextlib.closing(Drawings(folder, every)))
        for result in stack.enter_context(contextlib.closing(results)):
            print(json.dumps(result.line), flush=True)
            if "error" in result.line:
                status = 2
            elif drawings:
                drawings.add(result)
    return status


def parse_arguments():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--score", type=float, help="One confidence threshold, in place of those in export.json.")
    parser.add_argument("--draw", metavar="FOLDER", help="Also save each image and video there, with its boxes.")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Take every Nth frame of a video.")
    parser.add_argument("--max-frames", type=int, metavar="N", help="Stop each video or camera after N frames.")
    parser.add_argument("--threads", type=int, default=cores, help="How many cores to use; by default, all.")
    parser.add_argument("--device", default="CPU", help="As the runtime names it: GPU or NPU in OpenVINO, or CUDA.")
    parser.add_argument("--time", action="store_true", help="Print the images per second, and not the detections.")
    parser.add_argument("--check", action="store_true", help="Test this device. The exit status is 0 or 1.")
    arguments = parser.parse_args()
    if arguments.check == bool(arguments.sources):
        parser.error("give either sources or --check")
    if min(arguments.threads, arguments.every) < 1 or (arguments.max_frames is not None and arguments.max_frames < 1):
        parser.error("--threads, --every and --max-frames must be 1 or more")
    if not 0 <= (arguments.score or 0) <= 1:
        parser.error("--score must be from 0 to 1")
    return arguments


def run(arguments):
    files, live = find_sources(arguments.sources)
    if arguments.time and live:
        raise YolotinyError("A camera or a stream sets its own pace. Give --time only files.")
    # Images side by side, each on a core of its own, go faster than one after the other on all. Live ones would lag.
    is_many = len(files) >= arguments.threads or any(is_video_file(Path(path)) for path in files)
    streams = 1 if live else arguments.threads if is_many else len(files)
    cv2.setNumThreads(1)
    reuse_freed_memory(below=None, one_heap=True)
    try:
        detector = Detector(arguments.threads, arguments.device, streams)
    except Exception as error:  # Each runtime has error types of its own.
        raise YolotinyError(f"the model cannot be loaded: {error}. See README.md for what it needs.") from None
    if arguments.time:
        print(f"{images_per_second(detector, files):.4g} images per second")
        return 0
    detector.keeps_pixels = bool(arguments.draw)
    results = detector.results(files, live, arguments.score, arguments.every, arguments.max_frames)
    return print_results(results, arguments.draw, arguments.every)


def main():
    arguments = parse_arguments()
    try:
        return self_test(arguments.threads, arguments.device) if arguments.check else run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Whoever read the lines has gone. Python would complain again as it flushes them at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (YolotinyError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
