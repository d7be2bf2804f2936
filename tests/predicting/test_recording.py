"""A recording that is stopped at the worst moment still plays, with every frame that it was given."""

import signal
from functools import partial

import av
import numpy as np
import pytest

from yolotiny import YolotinyError
from yolotiny.files.disk import replacing
from yolotiny.predicting.video import writing

# More frames than the encoder holds back, so that some packets are written before the end.
GREYS = range(0, 240, 3)
RATE = 25


class Interrupted:
    """PyAV's container, with a signal just before the first call of one method that has work to do."""

    def __init__(self, container, method, number):
        self.container = container
        self.method = method
        self.number = number

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name == self.method and arguments != ([],):
                self.method = None
                signal.raise_signal(self.number)
            return getattr(self.container, name)(*arguments, **options)

        return call


def record(path, given):
    with writing.recording(partial(replacing, path), RATE) as file:
        for number, grey in enumerate(GREYS):
            given.append(grey)
            file.add(np.full((32, 32, 3), grey, np.uint8), number / RATE)


@pytest.mark.parametrize("method", ["add_stream", "mux", "close"])
def test_a_signal_costs_no_frame(method, stopping_signal, tmp_path, monkeypatch):
    path = tmp_path / "out.mp4"
    really_open = av.open
    monkeypatch.setattr(av, "open", lambda *a, **k: Interrupted(really_open(*a, **k), method, stopping_signal))
    given = []
    with pytest.raises(KeyboardInterrupt):
        record(path, given)
    with really_open(path) as video:
        played = [frame.to_ndarray(format="bgr24").mean() for frame in video.decode(video=0)]
    assert played == pytest.approx(given, abs=4)


@pytest.mark.parametrize("method", ["__init__", "write"])
def test_a_recording_that_cannot_begin_names_the_cause_and_keeps_the_earlier_one(method, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no encoder")

    path = tmp_path / "out.mp4"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(writing._H264Writer, method, fail)
    with pytest.raises(YolotinyError, match=r"out\.mp4 could not be written: no encoder"):
        record(path, [])
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"out.mp4": b"earlier"}
