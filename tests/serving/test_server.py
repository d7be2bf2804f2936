"""The real server, in a process of its own on loopback, and without Ray."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.cluster.scenarios import wait_until
from tests.helpers import IMAGES, without

IMAGE = IMAGES[0].read_bytes()


@contextmanager
def server(bundle, *flags, setup=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", setup + without("ray", "paddle"), "serve", bundle, "--port", port, *flags]

    def ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(ready, 60)
            yield process, port
        finally:
            process.kill()


def begin_upload(port):
    connection = socket.create_connection(("127.0.0.1", port), 30)
    connection.sendall(
        f"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: {len(IMAGE)}\r\n\r\n".encode() + IMAGE[:99]
    )
    return connection


def post(port):
    return httpx.post(f"http://127.0.0.1:{port}/predict", content=IMAGE, timeout=30)


def test_stalled_uploads_hold_no_place_and_are_ended(letterboxed):
    setup = "import yolotiny.serving.uploads as uploads; uploads.STALL_SECONDS = 2; "
    with server(letterboxed, "--max-queue", 1, "--max-batch", 1, setup=setup) as (_, port), ExitStack() as stack:
        stalled = [stack.enter_context(begin_upload(port)) for _ in range(16)]
        assert len(post(port).json()["detections"]) == 2
        assert {connection.recv(12) for connection in stalled} == {b"HTTP/1.1 408"}


def test_a_full_queue_gives_503_and_the_others_are_right(letterboxed):
    slow = "import time, yolotiny.serving.dispatching as d; answer = d.Dispatcher._answer; "
    slow += "d.Dispatcher._answer = lambda *a: (time.sleep(0.3), answer(*a)); "
    with (
        server(letterboxed, "--max-queue", 1, "--max-batch", 1, setup=slow) as (_, port),
        ThreadPoolExecutor(12) as pool,
    ):
        replies = list(pool.map(post, [port] * 12))
    assert {reply.status_code for reply in replies} == {200, 503}
    assert all(len(reply.json()["detections"]) == 2 for reply in replies if reply.is_success)


def test_sigterm_finishes_what_was_accepted(letterboxed):
    with server(letterboxed) as (process, port), begin_upload(port) as connection:
        assert post(port).is_success
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)), 10)
        connection.sendall(IMAGE[99:])
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert process.wait(30) == 0
