"""`serve`: the HTTP interface on Ray Serve, which supplies the replicas, the batching and the queue."""

import asyncio
import logging
import os
import signal
import socket
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from yolotiny.bundle.bundle import open_bundle
from yolotiny.cluster.shipping import gpus_for, pack, ray_session, unpack
from yolotiny.errors import YolotinyError, gist, log
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.predicting.results import Row
from yolotiny.support.extras import require
from yolotiny.support.images import encode_image
from yolotiny.support.machine import usable_cores
from yolotiny.support.overlap import ordered_map
from yolotiny.tasks.verify import require_verified

_Request = tuple[bytes, float | None, float | None]


@dataclass(frozen=True)
class ServeOptions:
    bundle: str
    token: str | None = None
    replicas: int = 1
    max_batch: int = 8
    max_queue: int = 64
    max_body_mb: float = 20
    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None


def _answer(engine: Engine, requests: list[_Request]) -> list[Row]:
    def one(request: _Request) -> Row:
        data, score, nms = request
        try:
            picture = engine.load(data)
        except YolotinyError as error:
            return {"error": str(error)}
        return engine.detect(
            picture, engine.settings.with_thresholds(score, nms, None), streaming=len(requests) > 1
        ).to_json()

    return list(ordered_map(one, requests, engine.workers))


def _keep_replica_port_private() -> None:
    """Once it is constructed, a replica opens a port for other replicas on every interface, with no authentication."""
    replica = require("ray.serve._private.replica")
    if bind := getattr(replica, "add_port_to_grpc_server", None):
        replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))


def _replica_class(max_batch: int, digest: bytes | None, max_bytes: int) -> Any:
    serve = require("ray.serve", "Serving")

    class Detector:
        def __init__(self, files: dict[str, bytes], choices: EngineChoices, one_machine: bool) -> None:
            if one_machine:
                _keep_replica_port_private()
            self.engine = unpack(files, choices)
            # Compile both routes now, so that no request waits for that.
            blank = encode_image(np.zeros((8, 8, 3), np.uint8), ".png"), None, None
            for count in (1, 2):
                _answer(self.engine, [blank] * count)

        def describe(self) -> dict[str, Any]:
            content = self.engine.bundle.manifest.to_json()
            plan = self.engine.plan
            keys = ("architecture", "labels", "anchors", "masks", "preprocessing", "thresholds", "sha256")
            return {
                **{key: content[key] for key in keys},
                "backend": plan.backend,
                "device": plan.device,
                "precision": str(plan.precision),
            }

        # With no wait, a lone request goes at once, and those that arrive meanwhile form the next batch.
        @serve.batch(max_batch_size=max_batch, batch_wait_timeout_s=0)
        async def detect(self, requests: list[_Request]) -> list[Row]:
            return await asyncio.to_thread(_answer, self.engine, requests)

        def __serve_build_asgi_app__(self) -> Any:
            from yolotiny.serving.routes import build_api

            return build_api(lambda data, score, nms: self.detect((data, score, nms)), self.describe, digest, max_bytes)

    return serve.ingress()(Detector)


def _application(options: ServeOptions, *, one_machine: bool) -> Any:
    serve = require("ray.serve", "Serving")
    (gpus, device) = gpus_for(options.device)
    from yolotiny.serving.routes import token_digest

    threads = options.threads or max(1, usable_cores() // options.replicas)
    digest = token_digest(options.token) if options.token else None
    deployment = serve.deployment(
        _replica_class(options.max_batch, digest, int(options.max_body_mb * 1e6)),
        num_replicas=options.replicas,
        max_ongoing_requests=2 * options.max_batch,
        max_queued_requests=options.max_queue,
        ray_actor_options={"num_cpus": min(threads, usable_cores() / options.replicas), "num_gpus": gpus},
        logging_config={"log_level": "ERROR", "enable_access_log": False},
    )
    return deployment.bind(
        pack(open_bundle(options.bundle)),
        EngineChoices(options.backend, device, options.precision, threads),
        one_machine,
    )


def application(arguments: dict[str, Any]) -> Any:
    """The `import_path` of a Ray Serve config; its `args` are the flags of `yolotiny serve`."""
    options = ServeOptions(**{"token": os.environ.get("YOLOTINY_TOKEN"), **arguments})
    require_verified(options.bundle, "served")
    return _application(options, one_machine=False)


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise YolotinyError(
            f"{host}:{port} cannot be listened on: {error.strerror}. Choose another --host or --port."
        ) from error


def serve(options: ServeOptions, host: str, port: int) -> None:
    """Serve until interrupted or terminated."""
    if options.token is not None and not options.token.strip():
        raise YolotinyError("--token is empty, which would let everyone in. Give a token, or leave the flag out.")
    _require_free(host, port)
    require_verified(options.bundle, "served")
    # A choice that cannot run is far easier to understand here than from inside a replica.
    Engine(
        open_bundle(options.bundle),
        EngineChoices(options.backend, gpus_for(options.device)[1], options.precision, options.threads),
    )
    if host not in ("127.0.0.1", "localhost", "::1") and not options.token:
        log.warning("Listening on %s without a token: anyone who can reach it can use it.", host)
    stop = threading.Event()
    with ray_session(None) as ray:
        ray_serve = require("ray.serve", "Serving")
        # Requests are answered a moment before `run` returns, so a signal may come at any time from here.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        if gpus_for(options.device)[0] * options.replicas > (cards := ray.cluster_resources().get("GPU", 0)):
            raise YolotinyError(
                f"{options.replicas} replicas need a GPU each, and there are {cards:g}. Lower --replicas."
            )
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            quiet = {"log_level": "ERROR", "enable_access_log": False}
            ray_serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            ray_serve.run(_application(options, one_machine=True), name="yolotiny")
        except RuntimeError as error:
            raise YolotinyError(f"{options.bundle} could not be served: {gist(error)}") from error
        log.info("Serving %s at http://%s:%d (POST /predict; see /docs). Ctrl-C stops it.", options.bundle, host, port)
        stop.wait()
        ray_serve.shutdown()
