"""Write what a deployment target needs, from the templates in export/."""

import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.names import END_TO_END_ONNX, INT8_MODEL, ONNX_MODEL, REFERENCE
from yolotiny.bundle.writing import finish_bundle
from yolotiny.errors import YolotinyError, choose
from yolotiny.support.files import PathLike, replacing, require_empty, write_file
from yolotiny.support.labels import labels_text
from yolotiny.support.own_wheel import write_own_wheel
from yolotiny.support.templates import render
from yolotiny.tasks.verify import require_verified

_TRITON_NAME = "yolotiny"


def _needs(bundle: Bundle, name: str, flag: str) -> None:
    """Refuse a bundle that lacks a file which the target runs."""
    if not bundle.has(name):
        raise YolotinyError(f"{bundle.path} has no {name}, which this target runs. Freeze it again with {flag}.")


def _copy_onnx_bundle(bundle: Bundle, folder: Path) -> str:
    """Copy the bundle without its Paddle files, and return the name to open it by."""
    _needs(bundle, ONNX_MODEL, "--onnx")
    folder.mkdir()
    for name in filter(bundle.has, (ONNX_MODEL, INT8_MODEL, REFERENCE)):
        shutil.copyfile(bundle.checked(name), folder / name)
    if not bundle.lone:
        finish_bundle(folder, replace(bundle.manifest, writers={"onnx": bundle.manifest.writers["onnx"]}))
    return folder.name


def _github_actions(bundle: Bundle, draft: Path, out: str) -> str:
    where = Path(os.path.relpath(bundle.path)).as_posix()
    if where.startswith("../"):
        where = bundle.path.resolve().name
    if "${{" in where:
        raise YolotinyError(f"{bundle.path} has a name that GitHub would run as an expression. Rename it.")
    wheel = write_own_wheel(draft / ".github/yolotiny")
    extra, backend = ("runtime", "onnxruntime") if bundle.has(ONNX_MODEL) else ("cpu", "paddle")
    values = {"bundle": f"./{where}", "wheel": wheel.name, "extra": extra, "backend": backend}
    render("github-actions.yml", draft / ".github/workflows/yolotiny-verify.yml", **values)
    return f"copy {out}/.github into your repository, and commit it with the bundle at {where}"


def _docker(bundle: Bundle, draft: Path, out: str) -> str:
    _copy_onnx_bundle(bundle, draft / "bundle")
    render("Dockerfile", draft / "Dockerfile", wheel=write_own_wheel(draft).name)
    return f"docker build -t detector {shlex.quote(out)} && docker run -p 127.0.0.1:8000:8000 detector"


def _triton(bundle: Bundle, draft: Path, out: str) -> str:
    _needs(bundle, END_TO_END_ONNX, "--end-to-end")
    settings = bundle.manifest.settings
    home = draft / _TRITON_NAME
    (home / "1").mkdir(parents=True)
    shutil.copyfile(bundle.checked(END_TO_END_ONNX), home / "1/model.onnx")
    write_file(home / "labels.txt", labels_text(settings.labels))
    render("config.pbtxt", home / "config.pbtxt", name=_TRITON_NAME, settings=settings)
    return f"NVIDIA_TF32_OVERRIDE=0 tritonserver --model-repository {shlex.quote(out)}"


def _ray_serve(bundle: Bundle, draft: Path, out: str) -> str:
    render("ray-serve.yaml", draft / "serve.yaml", bundle=_copy_onnx_bundle(bundle, draft / "bundle"))
    write_own_wheel(draft)
    return f"install the wheel with [ray] on every node, then: cd {shlex.quote(out)} && serve run serve.yaml"


_TARGETS = {"github-actions": _github_actions, "docker": _docker, "triton": _triton, "ray-serve": _ray_serve}


def deploy(bundle: PathLike, target: str, out: PathLike) -> tuple[list[str], str]:
    """Return the files written, and the step that comes next."""
    write = _TARGETS[choose("--target", target, _TARGETS)]
    require_empty(out)
    require_verified(bundle, "deployed")
    with replacing(out, folder=True) as draft:
        next_step = write(open_bundle(bundle), draft, str(out))
        written = [str(out / path.relative_to(draft)) for path in sorted(draft.rglob("*")) if path.is_file()]
    return written, next_step
