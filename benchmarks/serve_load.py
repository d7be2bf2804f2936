"""A bounded load on `serve`, against `stream`; with --ray also a two-node job: python benchmarks/serve_load.py

It runs itself again inside a network namespace with no route out.
"""

import json
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from common import REAL, ROOT, WEIGHTS, YOLOTINY, coco_images, family_memory

sys.path.insert(0, str(ROOT))
import yolotiny
from tests.cluster import scenarios
from tests.isolation import isolated

CLIENTS = 32
REQUESTS_EACH = 10
ROUNDS = 3
STALLED = 16


def load_test(bundle):
    images, predictor = [Path(path).read_bytes() for path in coco_images()], yolotiny.Predictor(bundle)
    expected = [found.to_json()["detections"] for found in predictor.stream(images)]
    start = time.perf_counter()
    with scenarios.serving([*YOLOTINY, "serve", bundle]) as server:
        print(f"ready after {time.perf_counter() - start:.1f} s")
        for _ in range(ROUNDS):
            start = time.perf_counter()
            streamed = len(predictor.batch(images)) / (time.perf_counter() - start)
            start = time.perf_counter()
            counts, seconds = scenarios.load(images, expected, CLIENTS, REQUESTS_EACH)
            served, p99 = counts["right"] / (time.perf_counter() - start), np.percentile(seconds, 99)
            # With 32 images always waiting, even `stream` would take this long over each.
            ideal, memory = CLIENTS / streamed, family_memory(psutil.Process(server.pid))
            print(
                f"{dict(counts)}: {served:.0f} images/s, {served / streamed:.2f} of stream; "
                f"p99 {p99:.2f} s, {p99 / ideal:.2f} times; {memory:.0f} MB"
            )
        with ExitStack() as stalled:
            for _ in range(STALLED):
                upload = stalled.enter_context(socket.create_connection(("127.0.0.1", 8000)))
                upload.sendall(b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\nabc")
            print(f"with {STALLED} stalled uploads: {dict(scenarios.load(images, expected, CLIENTS, 2)[0])}")
    return expected


def cluster_test(bundle, expected, out):
    report = scenarios.two_nodes_with_a_killed_worker(bundle, REAL / "coco/images", out)
    rows = [json.loads(line) for line in (out / "detections.jsonl").read_text().splitlines()]
    equal = sum(scenarios.same(row["detections"], other) for row, other in zip(rows, expected, strict=True))
    once = [row["source"] for row in rows] == coco_images()
    print(f"{report}; each image once: {once}; equal results: {equal} of {len(rows)}")


if __name__ == "__main__":
    if "--isolated" not in sys.argv:
        print(isolated(__file__, "--isolated", *sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            yolotiny.freeze(WEIGHTS, f"{folder}/bundle", arch="yolov3-tiny", onnx_only=True)
            expected = load_test(f"{folder}/bundle")
            if "--ray" in sys.argv:
                cluster_test(f"{folder}/bundle", expected, Path(folder, "out"))
