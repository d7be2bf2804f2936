"""Test and time export folders on the user's device, through the system's `ssh`. Nothing is installed or left there."""

import io
import re
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yolotiny.arrays import evenly_spaced
from yolotiny.errors import YolotinyError, gist

_MOST_IMAGES = 8
_CONNECT_SECONDS = 15
_LONGEST_SECONDS = 1800
# What `ssh` ends with when it fails itself, and a shell when it finds no such program.
_SSH_FAILED = 255
_NO_PROGRAM = 127
# The packages are looked for and not imported, since some would then report their use.
_LIST_MISSING = (
    "import sys, importlib.util as util; "
    "print('missing:', *[one for one in sys.argv[1:] if not any(map(util.find_spec, one.split('|')))])"
)
_PIP_NAMES = {
    "cv2": "opencv-python-headless",
    "ai_edge_litert|tflite_runtime": "ai-edge-litert",
    "paddle": "paddlepaddle",
}
_SCRIPT = """
folder=$(mktemp -d) || exit
trap 'cd / && rm -rf "$folder"' EXIT
trap 'exit 1' HUP INT PIPE TERM
cd "$folder" && tar -xf - || exit
for one in exports/*; do
  echo "export ${one#*/}:"
  "$1" -B "$one/run.py" --check 2>&1 && "$1" -B "$one/run.py" --time images/* 2>&1
done
exit 0
"""


@dataclass(frozen=True)
class OnDevice:
    """How an export did there. It has no speed if its self-test failed, and `verdict` then says why."""

    verdict: str
    images_per_second: float | None


def _outcome(output: str) -> OnDevice:
    # Some runtimes print lines of their own.
    verdicts = re.findall(r"^(?:pass: |(?=fail in )|error: )(.*)", output, re.MULTILINE)
    speed = re.search(r"^(\S+) images per second$", output, re.MULTILINE)
    return OnDevice(verdicts[-1] if verdicts else gist(output or "it printed nothing"), speed and float(speed[1]))


@dataclass(frozen=True)
class Remote:
    """A host as `ssh` names it, and the Python to use there."""

    host: str
    python: str = "python3"

    def _run(self, script: str, *arguments: str, given: bytes = b"") -> str:
        """Run a script in `sh`, whatever the login shell is."""
        program = shutil.which("ssh")
        if program is None:
            raise YolotinyError("--on needs the program ssh, which is not on the PATH. Install OpenSSH's client.")
        if not self.host.strip() or self.host.startswith("-"):
            raise YolotinyError(f"--on cannot be {self.host!r}. Give a host as ssh takes it, such as pi@camera.")
        remote = shlex.join(["sh", "-c", script.strip().replace("do\n", "do ").replace("\n", "; "), "sh", *arguments])
        command = [program, "-o", f"ConnectTimeout={_CONNECT_SECONDS}", self.host, remote]
        try:
            child = subprocess.run(command, input=given, capture_output=True, timeout=_LONGEST_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            raise YolotinyError(f"{self.host} did not finish in {_LONGEST_SECONDS} seconds. Leave out --on.") from None
        if child.returncode:
            cures = {
                _SSH_FAILED: f"Check that `ssh {shlex.quote(self.host)}` works.",
                _NO_PROGRAM: "Name its Python with --on-python.",
            }
            cause = gist(child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no message")
            cure = cures.get(child.returncode, "It needs sh, tar, and room in its temporary folder.")
            raise YolotinyError(f"Nothing could be run on {self.host}: {cause}. {cure}")
        return child.stdout.decode(errors="replace")

    def require(self, runtime_package: str) -> None:
        """Refuse a device that cannot be reached, or that lacks what `run.py` needs."""
        packages = ["numpy", "cv2", next((key for key in _PIP_NAMES if runtime_package in key), runtime_package)]
        output = self._run('"$@"', self.python, "-B", "-c", _LIST_MISSING, *packages)
        if missing := output.rpartition("missing:")[2].split():
            names = " ".join(_PIP_NAMES.get(name, name) for name in missing)
            raise YolotinyError(
                f"{self.python} on {self.host} lacks what run.py needs, and nothing is installed for you. "
                f"Run there: pip install {names}. Or name another Python with --on-python."
            )

    def measure(self, folders: Sequence[Path], images: Sequence[Path]) -> list[OnDevice]:
        """Run each export's self-test there, and time those that pass on a few of the images."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for number, folder in enumerate(folders):
                archive.add(folder, f"exports/{number}")
            for number, image in enumerate(evenly_spaced(images, _MOST_IMAGES)):
                archive.add(image, f"images/{number}")
        output = self._run(_SCRIPT, self.python, given=packed.getvalue())
        _, *parts = re.split(r"^export (\d+):$", output, flags=re.MULTILINE)
        outputs = dict(zip(parts[::2], parts[1::2], strict=True))
        return [_outcome(outputs.get(str(number), "")) for number in range(len(folders))]
