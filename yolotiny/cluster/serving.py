"""The HTTP service on Ray Serve, which supplies the replicas and spreads them over a cluster."""

import logging
import os
import signal
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from yolotiny.cluster.shipping import gpus_for, pack, ray_session, unpack
from yolotiny.errors import YolotinyError, gist
from yolotiny.extras import require, require_installed
from yolotiny.images.loading import LoadedImage
from yolotiny.predicting.opening import EngineChoices, open_runnable
from yolotiny.runtimes.machine import usable_cores
from yolotiny.serving.options import RequestLimits, ServeOptions
from yolotiny.serving.server import announce, listen
from yolotiny.tasks.verify import require_verified, verified_engine

# Each replica has a queue of its own, which an upload joins only when it is complete. So Ray's must not be the limit.
_MOST_CONNECTIONS = 10_000
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


def _keep_replica_port_private() -> None:
    """Bind to loopback the port that a replica opens for other replicas, on every interface and with no password."""
    replica = require("ray.serve._private.replica")
    if bind := getattr(replica, "add_port_to_grpc_server", None):
        replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))


def _replica_class(limits: RequestLimits) -> Any:
    class Detector:
        def __init__(self, files: dict[str, bytes], choices: EngineChoices, one_machine: bool) -> None:
            if one_machine:
                _keep_replica_port_private()
            self.engine = unpack(files, choices)
            # Compile now, so that no request waits for that.
            blank = LoadedImage.of(np.zeros((8, 8, 3), np.uint8))
            self.engine.detect(blank, self.engine.spec, streaming=True)

        def __serve_build_asgi_app__(self) -> Any:
            from yolotiny.serving.routes import build_api

            return build_api(self.engine, limits)

    return require("ray.serve").ingress()(Detector)


def _application(options: ServeOptions, *, one_machine: bool) -> Any:
    serve = require("ray.serve", "Serving")
    gpus, device = gpus_for(options.device)
    threads = options.threads or max(1, usable_cores() // options.replicas)
    deployment = serve.deployment(
        _replica_class(options.limits),
        num_replicas=options.replicas,
        max_ongoing_requests=_MOST_CONNECTIONS,
        ray_actor_options={"num_cpus": min(threads, usable_cores() / options.replicas), "num_gpus": gpus},
        logging_config=_QUIET,
    )
    choices = EngineChoices(options.backend, device, options.precision, threads)
    return deployment.bind(pack(open_runnable(options.bundle)), choices, one_machine)


def application(arguments: Mapping[str, Any]) -> Any:
    """Build the application for a Ray Serve config, whose `args` are the flags of `yolotiny serve`."""
    options = ServeOptions(**{"token": os.environ.get("YOLOTINY_TOKEN") or None, **arguments})
    require_verified(options.bundle, "served")
    return _application(options, one_machine=False)


def serve_replicas(options: ServeOptions, host: str, port: int) -> None:
    """Serve several replicas on a private Ray, until interrupted or terminated."""
    require_installed("ray", "Serving more than one replica")
    listen(host, port).close()
    gpus, device = gpus_for(options.device)
    # A choice that cannot run is far easier to understand here than from inside a replica.
    verified_engine(options.bundle, EngineChoices(options.backend, device, options.precision, options.threads))
    stop = threading.Event()
    with ray_session(None) as ray:
        ray_serve = require("ray.serve", "Serving")
        # Requests are answered a moment before `run` returns, so a signal may come at any time from here.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        if gpus * options.replicas > (available := ray.cluster_resources().get("GPU", 0)):
            raise YolotinyError(
                f"{options.replicas} replicas need a GPU each, and there are {available:g}. Lower --replicas."
            )
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            ray_serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
            ray_serve.run(_application(options, one_machine=True), name="yolotiny")
        except RuntimeError as error:
            raise YolotinyError(f"{options.bundle} could not be served: {gist(error)}") from error
        announce(options, host, port)
        # On Windows, a wait without a timeout does not see Ctrl-C.
        while not stop.wait(1):
            pass
        ray_serve.shutdown()
