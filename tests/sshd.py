"""A real sshd on loopback, as the device of `export --on`. `tests/platforms/install.sh ssh` installs it."""

import os
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.helpers import TOOLS

HOST = "the-pi-in-the-shed"
_BIN = TOOLS / "ssh/bin"
# As root, sshd would need a user and a folder of the system's. So it runs as the only user of a namespace of its own.
_AS_OWN_USER = 'mount --bind passwd /etc/passwd && exec unshare --user --map-user=1000 --map-group=1000 "$@"'

needs_sshd = pytest.mark.skipif(not (_BIN / "sshd").exists(), reason="needs tests/platforms/install.sh ssh")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _configure(folder, port):
    for name in ("home", "tmp", "bin"):
        (folder / name).mkdir()
    for key in ("host", "user"):
        subprocess.run([_BIN / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "passwd").write_text(f"pi::1000:1000::{folder / 'home'}:/bin/sh\n")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder / 'host'}\nAuthorizedKeysFile {folder / 'user.pub'}\n"
        f"StrictModes no\nPidFile none\nPasswordAuthentication no\nSetEnv TMPDIR={folder / 'tmp'}\n"
    )
    (folder / "ssh_config").write_text(
        f"Host closed\nPort {_free_port()}\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser pi\nIdentityFile {folder / 'user'}\nBatchMode yes\n"
        f"UserKnownHostsFile {folder / 'known'}\nStrictHostKeyChecking accept-new\n"
    )
    client = folder / "bin/ssh"
    client.write_text(f'#!/bin/sh\nexec {shlex.join([str(_BIN / "ssh"), "-F", str(folder / "ssh_config")])} "$@"\n')
    client.chmod(0o755)


@contextmanager
def serving(folder):
    """Let the `ssh` on the PATH reach `HOST`, whose `home` and `tmp` are in `folder`. `closed` has no server."""
    _configure(folder, _free_port())
    sshd = [_BIN / "sshd", "-D", "-E", folder / "log", "-f", folder / "sshd_config"]
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _AS_OWN_USER, "sh", *sshd]
    (folder / "log").touch()
    with subprocess.Popen(command, cwd=folder) as server, pytest.MonkeyPatch.context() as patch:
        try:
            while "listening" not in (log := (folder / "log").read_text()):
                assert server.poll() is None, log
                time.sleep(0.02)
            patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
            yield
        finally:
            server.terminate()


def left_behind(folder):
    return [*(folder / "home").rglob("*"), *(folder / "tmp").rglob("*")]
