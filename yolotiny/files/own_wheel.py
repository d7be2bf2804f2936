"""Pack the installed yolotiny as a wheel, so that a deployment runs the very code that verified its bundle."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from yolotiny.errors import YolotinyError
from yolotiny.files.disk import packaged
from yolotiny.version import __version__

_WHEEL = "Wheel-Version: 1.0\nGenerator: yolotiny\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _contents() -> dict[str, bytes]:
    found = {}
    # In an editable install the two data packages lie outside the code's folder.
    for package in ("yolotiny", "yolotiny.models", "yolotiny.export"):
        root = packaged("", package)
        for path in root.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                found[f"{package.replace('.', '/')}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    # A checkout's egg-info may come first on the path, and has no METADATA.
    installed = next((one for one in metadata.distributions(name="yolotiny") if one.read_text("METADATA")), None)
    if installed is None:
        raise YolotinyError("yolotiny is not installed, so it cannot pack itself. Run `pip install .` in its checkout.")
    info = f"yolotiny-{__version__}.dist-info"
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            found[f"{info}/{name}"] = text.encode()
    return {**dict(sorted(found.items())), f"{info}/WHEEL": _WHEEL.encode()}


def write_own_wheel(folder: Path) -> Path:
    contents = _contents()
    record = f"yolotiny-{__version__}.dist-info/RECORD"
    digests = {
        name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=") for name, data in contents.items()
    }
    lines = [f"{name},sha256={digests[name].decode()},{len(data)}\n" for name, data in contents.items()]
    contents[record] = "".join([*lines, f"{record},,\n"]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"yolotiny-{__version__}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path
