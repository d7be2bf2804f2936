"""Serve in this one process, on uvicorn."""

import signal
import socket

from yolotiny.errors import YolotinyError, log
from yolotiny.extras import require, require_installed
from yolotiny.predicting.opening import EngineChoices
from yolotiny.runtimes.machine import LARGE_FRAME_BYTES, reuse_freed_memory
from yolotiny.serving.options import ServeOptions
from yolotiny.tasks.verify import verified_engine

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Take the port, or refuse with the cause."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise YolotinyError(
            f"{host}:{port} cannot be listened on: {error.strerror}. Choose another --host or --port."
        ) from error


def announce(options: ServeOptions, host: str, port: int) -> None:
    """Say where the service is, and warn if it is open to all."""
    if host not in ("127.0.0.1", "localhost", "::1") and not options.token:
        log.warning("Listening on %s without a token: anyone who can reach it can use it.", host)
    log.info("Serving %s at http://%s:%d (POST /predict; see /docs). Ctrl-C stops it.", options.bundle, host, port)


def serve(options: ServeOptions, host: str, port: int) -> None:
    """Serve until interrupted or terminated, and then finish the requests that were accepted."""
    for package in ("uvicorn", "fastapi", "prometheus_client"):
        require_installed(package, "Serving")
    listen(host, port).close()
    engine = verified_engine(
        options.bundle, EngineChoices(options.backend, options.device, options.precision, options.threads)
    )
    reuse_freed_memory(below=LARGE_FRAME_BYTES)
    from yolotiny.serving.routes import build_api

    uvicorn = require("uvicorn")
    api = build_api(engine, options.limits)
    server = uvicorn.Server(uvicorn.Config(api, log_level="error", access_log=False, lifespan="off", ws="none"))

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises a signal again once it has finished, which would otherwise end the process with an error.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with listen(host, port) as listener:
        # Connections inherit this. Without it, each answer waits 40 ms for the client's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        announce(options, host, port)
        server.run([listener])
