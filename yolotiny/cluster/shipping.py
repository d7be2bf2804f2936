"""Start or join Ray, and carry a bundle to its nodes."""

import atexit
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from yolotiny.bundle.names import END_TO_END_FILES, EXPORT_RECORD, MANIFEST
from yolotiny.errors import YolotinyError, gist
from yolotiny.exporting.targets.export_folder import ExportFolder
from yolotiny.extras import NO_REPORTING, require
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.opening import EngineChoices, Runnable, open_engine, open_runnable
from yolotiny.runtimes.choices import CPU, FIRST_CUDA, parse_device
from yolotiny.runtimes.machine import usable_cores

_CONNECT_SECONDS = 10


def _require_reachable(address: str) -> None:
    """Ray would go on trying for minutes."""
    host, _, port = address.rpartition("//")[2].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise YolotinyError(f"Ray at {address} cannot be reached: {gist(error)}. Check `ray status` there.") from error


@contextmanager
def ray_session(address: str | None) -> Iterator[Any]:
    """With no address, a private Ray that listens on loopback and ends with the block."""
    if address is None:
        # Despite its name this switch holds on Linux too; without it Ray binds its ports to the machine's own address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    elif ":" in address:
        _require_reachable(address)
    ray = require("ray", "Running on Ray")
    local = {"num_cpus": usable_cores(), "include_dashboard": False, "object_store_memory": 512 << 20}
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR, "runtime_env": {"env_vars": NO_REPORTING}}
    try:
        # Even with the dashboard and usage reporting off, Ray's API server asks cloud metadata addresses where it is.
        with mock.patch.object(require("ray._private.node").Node, "start_api_server"):
            ray.init(address or "local", **quiet, **({} if address else local))
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise YolotinyError(
            f"Ray at {address or 'this machine'} cannot be reached: {gist(error)}. Check `ray status`."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def pack(bundle: Runnable) -> dict[str, bytes]:
    """The files that a Predictor may need."""
    if isinstance(bundle, ExportFolder):
        bundle.require_unchanged(bundle.model_files)
        return {name: (bundle.path / name).read_bytes() for name in (EXPORT_RECORD, *bundle.model_files)}
    names = [name for name in bundle.manifest.files if name not in END_TO_END_FILES]
    files = {name: bundle.checked(name).read_bytes() for name in names}
    return files if bundle.lone else {**files, MANIFEST: bundle.locate(MANIFEST).read_bytes()}


def unpack(files: dict[str, bytes], choices: EngineChoices) -> Engine:
    folder = Path(tempfile.mkdtemp(prefix="yolotiny-", dir=_session_folder()))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return open_engine(open_runnable(folder), choices)


def _session_folder() -> str | None:
    """Ray kills its workers without warning, so their copies go where Ray keeps its own leftovers."""
    node = getattr(require("ray._private.worker"), "_global_node", None)
    return node and node.get_session_dir_path()


def gpus_for(device: str | int) -> tuple[int, str]:
    """How many GPUs to reserve for an actor, and the device it then sees. Ray chooses the GPUs."""
    asked = parse_device(device) or CPU
    # Ray cannot hand out WebGPU's adapters, so a node's actors share its best one.
    return (1, str(FIRST_CUDA)) if asked.gpus else (0, str(asked))
