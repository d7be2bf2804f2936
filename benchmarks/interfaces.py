"""Time each feature through each interface, on small and large inputs: python benchmarks/interfaces.py --help

Each row runs in a new process. *Start* ends with its first result, or for a job with one result, with its imports.
"""

import argparse
import http.client
import itertools
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from common import COCO, ROOT, WEIGHTS, YOLOTINY, print_table
from interface_inputs import FASTEST, Inputs

from yolotiny.runtimes import machine

CLIENTS = 32
SHAPES = ROOT / "tests/data/shapes/instances.json"
CLASSES = ROOT / "tests/data/shape-classes"
STREAM = """
import sys, yolotiny
predictor, source = yolotiny.Predictor(sys.argv[1]), sys.argv[2]
for _ in predictor.video(source) if source.endswith(".mp4") else predictor.stream(source):
    print(flush=True)
"""
FUNCTIONS = {"eval": "evaluate", "export": "export_model"}
# These have no Python function. Each imports its module in `tasks`.
ONLY_COMMANDS = {"pretrain": "train", "deploy": "deploy", "features": "features"}
CALL = "import yolotiny; job = yolotiny.{}; print(flush=True); job(*{!r}, **{!r}); print(flush=True)"


def line_times(command, environment=None):
    """Return the seconds after which each line was printed."""
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as child:
        times = [time.perf_counter() - start for _ in child.stdout]
    assert child.returncode == 0, command
    return times


def rate(times):
    """Results a second over the last three quarters, by when every shape has been compiled."""
    skipped = len(times) // 4
    return (len(times) - 1 - skipped) / (times[-1] - times[skipped])


def detecting(times):
    return times[0], f"{rate(times):.1f} a second" if len(times) > 1 else ""


@contextmanager
def serving(bundle):
    """Yield a function that posts some images over one connection, and returns when each was answered."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(images):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        times = []
        for image in images:
            connection.request("POST", "/predict", image.read_bytes())
            reply = connection.getresponse()
            assert (reply.status, bool(reply.read())) == (200, True)
            times.append(time.perf_counter())
        return times

    with subprocess.Popen([*YOLOTINY, "serve", bundle, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.01)
            yield post
        finally:
            server.terminate()


def served_times(bundle, folder):
    images = sorted(folder.iterdir())
    start = time.perf_counter()
    with serving(bundle) as post, ThreadPoolExecutor(CLIENTS) as clients:
        # The clients share one queue, so that all of them are busy until the end.
        answered = itertools.chain(*clients.map(post, [iter(images)] * CLIENTS))
        return sorted(moment - start for moment in answered)


def detection_rows(inputs):
    cases = {
        "1 image, optimized yolov3-tiny": ("optimized", "one_image"),
        "400 images, optimized yolov3-tiny": ("optimized", "some_images"),
        "10,000 images, demo": ("demo", "many_images"),
        "24 megapixels, Yolo-Fastest": ("fastest", "large_images"),
        "720p video, demo": ("demo", "hd_mp4"),
        "4K video, Yolo-Fastest": ("fastest", "uhd_mp4"),
        "1,000 classes": ("many_classes", "some_images"),
    }

    def timer(interface, model, name):
        bundle, source = getattr(inputs, model), getattr(inputs, name)
        commands = {
            "command": [*YOLOTINY, "predict", bundle, source, "--json"],
            "Python": [sys.executable, "-c", STREAM, bundle, source],
        }
        if interface == "HTTP":
            return None if source.is_file() else lambda: detecting(served_times(bundle, source))
        if interface in commands:
            return lambda: detecting(line_times(commands[interface]))
        runner = inputs.export(bundle).get(interface)
        if runner is None or (interface == "web" and source.is_file()):
            return None
        # The web runner has one thread, and is given fewer images.
        sources = sorted(source.iterdir())[: 1000 if model == "demo" else 12] if interface == "web" else [source]
        return lambda: detecting(line_times([*runner, *sources]))

    for case, names in cases.items():
        for interface in ("command", "Python", "HTTP", "`run.py`", "C++", "web"):
            yield "detect", case, interface, partial(timer, interface, *names)


def job_rows(inputs):
    """Each job is its command, the Python function, its arguments, and the flags that both take."""
    out = {"out": inputs.folder / "out"}
    report = {"report": inputs.folder / "out.html"}

    def jobs():
        yield "freeze", "demo", lambda: (["demo"], {"onnx": True, **out})
        yield "freeze", "yolov3-tiny", lambda: ([WEIGHTS], {"arch": "yolov3-tiny", "onnx": True, **out})
        yield "inspect", "yolov3-tiny", lambda: ([WEIGHTS], {"arch": "yolov3-tiny"})
        yield (
            "convert",
            "Yolo-Fastest",
            lambda: ([FASTEST], {"out": inputs.folder / "out.safetensors", "overwrite": True}),
        )
        yield "verify", "demo", lambda: ([inputs.demo], {})
        yield "verify", "206 images, Yolo-Fastest", lambda: ([inputs.fastest], {"data": COCO})
        yield "export", "demo", lambda: ([inputs.demo], {"to": "onnx", **out})
        yield "export", "1,000 classes", lambda: ([inputs.many_classes], {"to": "ncnn", **out})
        in_int8 = {"to": "openvino", "precision": "int8", "data": SHAPES}
        yield "export", "int8 search, demo", lambda: ([inputs.demo], {**in_int8, **out})
        yield "eval", "24 images, demo", lambda: ([inputs.demo], {"data": SHAPES})
        yield "eval", "206 images, with a report", lambda: ([inputs.fastest], {"data": COCO, **report})
        for case, name in (("10,000 images, stored", "stored"), ("1,000 classes, stored", "stored_classes")):

            def stored(*files, name=name):
                folder = getattr(inputs, name)
                return [folder / file for file in files], {"data": folder / "truth.json"}

            yield "eval", case, partial(stored, "results.json")
            yield "compare", case, partial(stored, "results.json", "other.json")
        yield "diagnose", "demo", lambda: ([inputs.demo], {"data": SHAPES})
        yield "optimize", "demo", lambda: ([shutil.copytree(inputs.demo, out["out"])], {"data": SHAPES})
        yield "slim", "demo", lambda: ([inputs.demo], {"data": SHAPES, "minutes": 0, "max_drop": 0.1, **out})
        yield "bench", "demo", lambda: ([inputs.demo], {"images": SHAPES.with_name("images")})
        yield "train", "1 epoch, demo", lambda: ([], {"data": SHAPES, "weights": "demo", "epochs": 1, **out})
        yield "pretrain", "1 epoch", lambda: ([], {"data": CLASSES, "holdout": 0.2, "size": 64, "epochs": 1, **out})
        yield "deploy", "demo", lambda: ([inputs.demo], {"target": "docker", **out})
        yield "deploy", "yolov3-tiny", lambda: ([inputs.tiny], {"target": "docker", **out})
        drawn = {"out": inputs.folder / "out.png", "overwrite": True}
        yield "features", "demo", lambda: ([inputs.demo, inputs.many_images / "00000.jpg"], drawn)
        yield (
            "features",
            "24 megapixels, yolov3-tiny",
            lambda: ([inputs.tiny, inputs.large_images / "00000.jpg"], drawn),
        )

    def by_command(name, arguments, options):
        words = ["--weights", *arguments] if name == "freeze" else arguments
        for flag, value in options.items():
            words = [*words, f"--{flag.replace('_', '-')}", *([] if value is True else [value])]
        job = (
            f"import yolotiny.tasks.{ONLY_COMMANDS[name]}"
            if name in ONLY_COMMANDS
            else f"yolotiny.{FUNCTIONS.get(name, name)}"
        )
        imports = f"import yolotiny.cli.main, pydantic.types; {job}; print()"
        (start,) = line_times([sys.executable, "-c", imports])
        return start, f"{line_times([*YOLOTINY, name, *words])[-1] - start:.1f} s"

    def by_python(name, arguments, options):
        plain = {flag: str(value) if isinstance(value, Path) else value for flag, value in options.items()}
        code = CALL.format(FUNCTIONS.get(name, name), list(map(str, arguments)), plain)
        start, *_, end = line_times([sys.executable, "-c", code])
        return start, f"{end - start:.1f} s"

    def timer(run, name, make):
        shutil.rmtree(out["out"], ignore_errors=True)
        return partial(run, name, *make())

    for name, case, make in jobs():
        yield name, case, "command", partial(timer, by_command, name, make)
        if name not in ONLY_COMMANDS:
            yield name, case, "Python", partial(timer, by_python, name, make)


def ratios(inputs, rounds):
    """The figures that have a target, each as the median of rounds in which the two take turns."""
    image = next(inputs.one_image.iterdir())
    usual = [sys.executable, ROOT / "benchmarks/usual_script.py", inputs.tiny / "model.onnx", image]
    ours = {
        "command": [*YOLOTINY, "predict", inputs.optimized, image, "--json"],
        "Python": [sys.executable, "-c", STREAM, inputs.optimized, inputs.one_image],
    }

    def start_ratio(command, is_cached):
        with tempfile.TemporaryDirectory() as empty:
            environment = None if is_cached else {**os.environ, "XDG_CACHE_HOME": empty}
            return line_times(command, environment)[0] / line_times(usual)[0]

    def serve_ratio(bundle):
        streamed = line_times([sys.executable, "-c", STREAM, bundle, inputs.some_images])
        return rate(served_times(bundle, inputs.some_images)) / rate(streamed)

    for (interface, command), is_cached in itertools.product(ours.items(), (True, False)):
        name = f"First detection over the usual script's: {interface}, {'cached' if is_cached else 'empty cache'}"
        yield name, statistics.median(start_ratio(command, is_cached) for _ in range(3 * rounds))
    for name, bundle in (("yolov3-tiny", inputs.tiny), ("optimized yolov3-tiny", inputs.optimized)):
        yield f"`serve` over `stream`: {name}", statistics.median(serve_ratio(bundle) for _ in range(rounds))


def switch_to(checkout):
    """Make new processes, and their own children, import the package from there."""
    os.chdir(checkout)
    os.environ["PYTHONPATH"] = str(checkout)


def table_rows(inputs, only, checkouts):
    for *names, prepare in itertools.chain(detection_rows(inputs), job_rows(inputs)):
        if (not only or any(word in " ".join(names) for word in only)) and prepare():
            figures = []
            for checkout in checkouts:
                switch_to(checkout)
                start, rest = prepare()()
                figures += [f"{start:.2f} s", rest]
            yield *names, *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run only the rows that have one of these words; `ratios` is the second table"
    )
    parser.add_argument("--before", type=Path, help="another checkout, which takes turns with this one")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models and the inputs for the next run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = [options.before.absolute(), ROOT] if options.before else [ROOT]
    print(machine.describe())
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(options.keep or scratch)
        header = ["Start before", "Then before", "Start", "Then"][-2 * len(checkouts) :]
        print_table(["Feature", "Input", "Interface", *header], table_rows(inputs, options.only, checkouts))
        for checkout in checkouts if not options.only or "ratios" in options.only else ():
            switch_to(checkout)
            rows = ((name, f"{ratio:.2f}") for name, ratio in ratios(inputs, options.rounds))
            print_table(["Ratio", "Now" if checkout == ROOT else "Before"], rows)


if __name__ == "__main__":
    main()
