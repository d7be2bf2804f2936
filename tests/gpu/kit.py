"""Gather what `make test-gpu` needs on a machine with no network: python -m tests.gpu.kit [PYTHON_VERSION]

That machine must be x86-64 Linux, with pip and the large packages: see NEEDED_THERE.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.staging import ROOT

KIT = ROOT / "build/gpu-kit"
# Names the data's folder, for tests that run in a copy of the sources.
DATA_VARIABLE = "YOLOTINY_GPU_DATA"
MOST_BYTES = 64 << 20
NEEDED_THERE = ("numpy", "onnx", "onnxruntime", "cv2", "PIL", "yaml", "jinja2", "rich", "typer", "pytest", "hypothesis")
WHEELS = (
    "onnxruntime-ep-webgpu",
    *("chardet", "defusedxml", "filelock", "ijson", "msgspec", "psutil", "safetensors", "simplejpeg"),
)
# Vulkan's loader, and what NVIDIA's Vulkan driver opens. A machine without a display often lacks them.
DEBIAN_PACKAGES = ("libvulkan1", "libegl1", "libglvnd0")


def real_bccd():
    return Path(os.environ.get("YOLOTINY_TEST_DATA", ROOT.parent / "shared/data"), "bccd").absolute()


def bccd_folder():
    """Return the folder with real weights and their labelled images: the kit's, if there is one."""
    return Path(os.environ.get(DATA_VARIABLE) or (KIT / "bccd" if (KIT / "bccd").is_dir() else real_bccd()))


def split_images(bccd):
    return [bccd / f"JPEGImages/{name}.jpg" for name in (bccd / "ImageSets/Main/test.txt").read_text().split()]


def copy_real_model(source, folder):
    """Copy the weights and the test split, which is enough for an AP."""
    images = split_images(source)
    boxes = [source / f"Annotations/{image.stem}.xml" for image in images]
    others = [source / name for name in ("yolo-v3-tiny", "labels.txt", "ImageSets/Main/test.txt")]
    for file in (*images, *boxes, *others, *source.glob("LICENSE*")):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def main(python_version="3.12"):
    if not real_bccd().is_dir():
        return f"{real_bccd()} is missing. Set YOLOTINY_TEST_DATA to the folder that holds bccd/."
    shutil.rmtree(KIT, ignore_errors=True)
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_17", "_2_27", "_2_28", "_2_34")]
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python_version}"]
    subprocess.run([sys.executable, "-m", "pip", *download, *platforms, "--dest", KIT, *WHEELS], check=True)
    subprocess.run(["apt-get", "download", "-qq", *DEBIAN_PACKAGES], cwd=KIT, check=True)
    copy_real_model(real_bccd(), KIT / "bccd")
    sources = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    size = sum(path.stat().st_size for path in (*KIT.rglob("*"), *(ROOT / name for name in sources)))
    print(f"The sources and {KIT.relative_to(ROOT)} are {size / 2**20:.1f} MiB. Copy both, and run: make test-gpu")
    return 0 if size <= MOST_BYTES else f"That is over the limit of {MOST_BYTES >> 20} MiB."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
