"""Gather what `make test-gpu` needs on a machine with no network: python -m tests.gpu.kit [PYTHON_VERSION]

That machine must be x86-64 Linux, with pip and the large packages: see NEEDED_THERE.
"""

import shutil
import subprocess
import sys

from tests.staging import ROOT

KIT = ROOT / "build/gpu-kit"
MOST_BYTES = 64 << 20
NEEDED_THERE = ("numpy", "onnx", "onnxruntime", "cv2", "PIL", "yaml", "jinja2", "rich", "typer", "pytest", "hypothesis")
WHEELS = (
    *("onnxruntime-ep-webgpu", "nvidia-nvimgcodec-cu13", "nvidia-nvjpeg"),
    *("chardet", "defusedxml", "filelock", "ijson", "msgspec", "psutil", "safetensors", "simplejpeg"),
)
# Vulkan's loader, and what NVIDIA's Vulkan driver opens. A machine without a display often lacks them.
DEBIAN_PACKAGES = ("libvulkan1", "libegl1", "libglvnd0")


def main(python_version="3.12"):
    shutil.rmtree(KIT, ignore_errors=True)
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_17", "_2_27", "_2_28", "_2_34")]
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python_version}"]
    subprocess.run([sys.executable, "-m", "pip", *download, *platforms, "--dest", KIT, *WHEELS], check=True)
    subprocess.run(["apt-get", "download", "-qq", *DEBIAN_PACKAGES], cwd=KIT, check=True)
    sources = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    size = sum(path.stat().st_size for path in (*KIT.iterdir(), *(ROOT / name for name in sources)))
    print(f"The sources and {KIT.relative_to(ROOT)} are {size / 2**20:.1f} MiB. Copy both, and run: make test-gpu")
    return 0 if size <= MOST_BYTES else f"That is over the limit of {MOST_BYTES >> 20} MiB."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
