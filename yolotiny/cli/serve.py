from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.process import prepare_to_predict

_LOAD = "Load"


def command(
    bundle: flags.Runnable,
    host: Annotated[str, option("--host", "ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("--port", "N", "The port to listen on.", min=1, max=65535)] = 8000,
    token: Annotated[
        str | None, option("--token", "TEXT", "Require this bearer token.", envvar="YOLOTINY_TOKEN")
    ] = None,
    replicas: Annotated[
        int, option("--replicas", "N", "Copies of the model. More than one needs Ray.", _LOAD, min=1)
    ] = 1,
    max_batch: Annotated[int, option("--max-batch", "N", "The most images a replica takes at once.", _LOAD, min=1)] = 8,
    max_queue: Annotated[int, option("--max-queue", "N", "Waiting requests beyond this get 503.", _LOAD, min=1)] = 64,
    max_body_mb: Annotated[float, option("--max-body-mb", "MB", "Larger requests get 413.", _LOAD, min=0.001)] = 20,
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    threads: flags.Threads = None,
) -> None:
    """Answer HTTP requests on this machine. For another one, see `deploy`."""
    from yolotiny.serving.options import ServeOptions

    prepare_to_predict()
    options = ServeOptions(
        bundle, token, replicas, max_batch, max_queue, max_body_mb, backend, device, precision, threads
    )
    if replicas > 1:
        from yolotiny.cluster.serving import serve_replicas

        serve_replicas(options, host, port)
    else:
        from yolotiny.serving.server import serve

        serve(options, host, port)
