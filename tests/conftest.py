import functools
import json
import logging
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass

import pytest
import typer.main
from hypothesis import HealthCheck, settings

import yolotiny
from tests.helpers import EVERYTHING, FLUID, LABELS, darknet_bytes, network_of, random_arrays
from yolotiny.cli.main import build_app, run
from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import gist, log
from yolotiny.images.drawn import drawn_scenes
from yolotiny.training.run_folder import HISTORY_CHART, RunFolder

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
_CACHE = tempfile.TemporaryDirectory(prefix="yolotiny-tests-")
os.environ["XDG_CACHE_HOME"] = _CACHE.name


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def refused(self, *words):
        assert self.status == 2, self
        for word in words:
            assert str(word) in self.err, self.err


@pytest.fixture(scope="session")
def command_line():
    """The `yolotiny` command, built once. Typer would build it anew for each call."""
    return typer.main.get_command(build_app())


@pytest.fixture
def cli(capfd, command_line):
    """Run the command line in this process. A traceback would fail the test."""

    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            run(command_line, "yolotiny", [str(argument) for argument in arguments])
        log.handlers, log.propagate = [], True
        log.setLevel(logging.NOTSET)
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return call


def _times_by_flops(models):
    return [model.network.flops(*model.spec.size) for model in models]


@pytest.fixture(scope="session", autouse=True)
def _brief_timing():
    """No test depends on a measured speed, so a search need not time for long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolotiny.optimizing.search._FIRST_ROUNDS", 1)
        patch.setattr("yolotiny.optimizing.search._FINAL_ROUNDS", 2)
        patch.setattr("yolotiny.measuring.timing._TURNS", 1)
        # A busy machine can hide what pruning gains on the demo. tests/installs runs `slim` by the real clock.
        patch.setattr("yolotiny.optimizing.pruning.pruner.best_times", _times_by_flops)
        yield


def _in_this_process(function, *arguments):
    try:
        return function(*arguments)
    except yolotiny.YolotinyError:
        raise
    except Exception as error:
        raise ChildFailedError(gist(error)) from error


def _children_except_for(*runtimes):
    """Return an `in_child` for exported files that runs these runtimes in this process."""

    def call(function, runtime, *arguments):
        return (_in_this_process if runtime in runtimes else in_child)(function, runtime, *arguments)

    return call


@pytest.fixture(scope="session", autouse=True)
def _runtimes_without_children():
    """Each child process spends a second or more on its imports.

    Tests that start a command, or that ask for `real_children`, still cover that route.
    """
    for_exports = _children_except_for("paddle", "onnxruntime", "openvino", "opencv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolotiny.importing.paddle.paddle_runs.in_child", _in_this_process)
        patch.setattr("yolotiny.importing.onnx.onnx_runs.in_child", _in_this_process)
        patch.setattr("yolotiny.verifying.export_checks.in_child", for_exports)
        yield


@pytest.fixture
def real_children(monkeypatch):
    """Run each exported file in a child process, as the product does. Paddle alone takes too long to import."""
    monkeypatch.setattr("yolotiny.verifying.export_checks.in_child", _children_except_for("paddle"))


@pytest.fixture(scope="session", autouse=True)
def _scenes_drawn_once():
    """Hundreds of comparisons ask for the same few scenes."""
    remembered = functools.lru_cache(maxsize=8)(drawn_scenes)

    def copies(width, height):
        return [scene.copy() for scene in remembered(width, height)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolotiny.verifying.candidates.side_by_side.drawn_scenes", copies)
        patch.setattr("yolotiny.verifying.self_test.images.drawn_scenes", copies)
        yield


@pytest.fixture(scope="session", autouse=True)
def _history_drawn_once():
    """A run's chart takes longer to draw than a test's epoch takes to train."""
    plot = RunFolder._plot

    def plot_first(folder, history):
        if not (folder.path / HISTORY_CHART).exists():
            plot(folder, history)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "_plot", plot_first)
        yield


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """The demo with every model file. Tests must not change it."""
    out = tmp_path_factory.mktemp("demo") / "bundle"
    yolotiny.freeze("demo", out, end_to_end=True)
    return out


@pytest.fixture(scope="session")
def letterboxed(tmp_path_factory):
    out = tmp_path_factory.mktemp("letterboxed") / "bundle"
    yolotiny.freeze("demo", out, resize="letterbox", onnx_only=True)
    return out


@pytest.fixture
def own_bundle(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.fixture
def quick_freeze(tmp_path):
    def freeze(weights=FLUID / "single-bare", name="quick", **options):
        yolotiny.freeze(weights, tmp_path / name, **{"onnx_only": True, "labels": LABELS, **options})
        return tmp_path / name

    return freeze


@pytest.fixture
def arrays():
    return yolotiny.read_checkpoint(FLUID / "folder")


@pytest.fixture
def everything(tmp_path):
    """Darknet weights, with their cfg beside them, for the network that has every kind of layer."""
    (tmp_path / "all.cfg").write_text(EVERYTHING)
    (tmp_path / "all.weights").write_bytes(darknet_bytes(random_arrays(network_of(EVERYTHING))))
    return tmp_path / "all.weights"


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def stopping_signal(request):
    """A signal that raises KeyboardInterrupt in this process, as it does in a command."""
    before = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    signal.signal(request.param, before or signal.SIG_DFL)
