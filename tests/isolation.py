"""Run a scenario in a network namespace with no route out, since Ray and Paddle's launcher listen and probe."""

import os
import socket
import subprocess
import sys

import pytest

from tests.helpers import ROOT

# Its own process namespace ends whatever the scenario started. The second interface stands for a machine's real one.
_SETUP = (
    "ip link set lo up && ip link add outer type veth peer name peer && ip address add 192.0.2.1/24 dev outer"
    ' && ip link set outer up && ip link set peer up && "$@"; exit $?'
)
PREFIX = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--mount-proc",
    "--fork",
    "--kill-child",
    "sh",
    "-c",
    _SETUP,
    "sh",
]


def _available():
    try:
        return subprocess.run([*PREFIX, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


needs_namespace = pytest.mark.skipif(not _available(), reason="cannot make a network namespace (unshare, iproute2)")


def isolated(*arguments, cwd=ROOT):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(ROOT), "PATH": path}
    command = [*PREFIX, sys.executable, *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment, cwd=cwd)
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-6000:]
    return child.stdout


def is_isolated():
    return {name for _, name in socket.if_nameindex()} >= {"outer", "peer"}


if __name__ == "__main__":
    # python -m tests.isolation COMMAND...
    os.execvp(PREFIX[0], [*PREFIX, *sys.argv[1:]])
