"""Run every GPU test and benchmark that this machine can, and list the rest: python -m tests.gpu.run [--rehearse]

It works in a temporary copy, takes what is missing from the kit (kit.py), and uses no network.
`--rehearse` accepts a software Vulkan driver, and then measures no speed.
"""

import ctypes.util
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.kit import DATA_VARIABLE, KIT, NEEDED_THERE, bccd_folder
from tests.staging import ROOT, stage_package

TESTS = ("tests/gpu", "tests/runtimes/test_webgpu.py")
# Where NVIDIA's container tools mount the driver.
MOUNTED_DRIVER = Path("/usr/local/nvidia/share")
FIND_A_GPU = """
from yolotiny.runtimes.gpus import describe_gpu, has_gpu_driver
from yolotiny.runtimes.vulkan import vulkan_adapters
print("CUDA:", describe_gpu(0) if has_gpu_driver() else "none")
print("Vulkan:", "; ".join(map(str, vulkan_adapters())) or "none")
raise SystemExit(not (has_gpu_driver() or any(not one.is_software for one in vulkan_adapters())))
"""


def install_missing_wheels(site):
    there = {one.name.lower().replace("-", "_") for one in importlib.metadata.distributions()}
    if wheels := [path for path in KIT.glob("*.whl") if path.name.partition("-")[0].lower() not in there]:
        install = ["install", "--quiet", "--no-index", "--no-deps", "--disable-pip-version-check"]
        subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, *wheels], check=True)


def environment_for(site):
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", DATA_VARIABLE: str(bccd_folder())}
    environment.setdefault("YOLOTINY_TEST_DATA", str(ROOT.parent / "shared/data"))

    def append(name, *folders):
        environment[name] = os.pathsep.join(map(str, filter(None, [environment.get(name), *folders])))

    append("PYTHONPATH", site)
    append("LD_LIBRARY_PATH", *site.glob("nvidia/*/lib"))
    if not ctypes.util.find_library("vulkan"):
        for package in KIT.glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, site], check=True)
        append("LD_LIBRARY_PATH", site / "usr/lib/x86_64-linux-gnu")
    if MOUNTED_DRIVER.is_dir():
        append("XDG_DATA_DIRS", "/usr/share", MOUNTED_DRIVER)
        append("__EGL_VENDOR_LIBRARY_DIRS", "/usr/share/glvnd/egl_vendor.d", MOUNTED_DRIVER / "glvnd/egl_vendor.d")
    # In a container, ONNX Runtime lists no GPU without this. It still takes the best adapter.
    environment["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    return environment


def main(site, is_rehearsal):
    if missing := [name for name in NEEDED_THERE if not importlib.util.find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}. Install them, or name another Python as GPU_PYTHON."
    stage_package(site)
    for name in ("tests", "benchmarks"):
        shutil.copytree(ROOT / name, site / name)
    shutil.copy(ROOT / "setup.cfg", site)
    install_missing_wheels(site)
    if is_rehearsal and (ROOT / ".venv-platforms/vulkan").is_dir():
        # This names the software driver that `make test` has installed.
        importlib.import_module("tests.software_vulkan")
    environment = environment_for(site)

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=site, env=environment).returncode

    if python("-c", FIND_A_GPU) and not is_rehearsal:
        return "make test-gpu needs a GPU, and finds none. `make test` runs WebGPU on a software driver."
    failed = python("-m", "pytest", "--verbose", "-rfEsP", *TESTS)
    print("Each test marked SKIPPED was not run, for the reason beside it.", flush=True)
    return python("benchmarks/gpu_speed.py", *(["--rehearse"] if is_rehearsal else [])) or failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="yolotiny-gpu-") as folder:
        sys.exit(main(Path(folder), "--rehearse" in sys.argv))
