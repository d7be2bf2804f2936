"""Write what a deployment target needs, from the templates in export/."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.names import END_TO_END_ONNX, INT8_MODEL, ONNX_MODEL, REFERENCE
from yolotiny.bundle.writing import finish_bundle
from yolotiny.errors import NoNetworkError, YolotinyError, choose
from yolotiny.extras import NO_REPORTING
from yolotiny.files.disk import PathLike, files_in, write_file
from yolotiny.files.labels import labels_text
from yolotiny.files.outputs import FolderKind, add_files, require_writable
from yolotiny.files.own_wheel import write_own_wheel
from yolotiny.files.templates import render
from yolotiny.tasks.verify import require_verified

_TRITON_NAME = "yolotiny"


@dataclass(frozen=True)
class Project:
    """What a config file asks for, as far as that shapes a workflow."""

    config: Path
    freezes: bool
    writes_onnx: bool
    names_backends: bool
    has_candidate: bool
    junit: str | None
    markdown: str | None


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


def _in_repository(path: PathLike) -> str:
    """Spell a path from the current folder, which is taken to be the repository's root."""
    where = Path(os.path.relpath(path)).as_posix()
    if where.startswith("../"):
        where = Path(path).resolve().name
    if "${{" in where:
        raise YolotinyError(f"{path} has a name that GitHub would run as an expression. Rename it.")
    return where


def _github_actions(bundle: PathLike, project: Project | None, draft: Path, out: str) -> str:
    freezes = bool(project and project.freezes)
    has_onnx = project.writes_onnx if project and freezes else open_bundle(bundle).has(ONNX_MODEL)
    extras = ["runtime" if has_onnx and not freezes else "cpu"]
    if project and project.has_candidate:
        # It may be for any runtime.
        extras = ["cpu", "edge"]
    where = _in_repository(bundle)
    config = project and _in_repository(project.config)
    render(
        "github-actions.yml",
        draft / ".github/workflows/yolotiny-verify.yml",
        bundle=f"./{where}",
        config=config and f"./{config}",
        freezes=freezes,
        wheel=write_own_wheel(draft / ".github/yolotiny").name,
        extras=",".join(extras),
        backend=None if project and project.names_backends else "onnxruntime" if has_onnx else "paddle",
        junit=_in_repository((project and project.junit) or "yolotiny-junit.xml"),
        markdown=_in_repository((project and project.markdown) or "yolotiny-summary.md"),
    )
    needed = [f"{config} and the files that it names"] if config else []
    needed += [] if freezes else [f"the bundle at {where}"]
    is_there = Path(out, ".git").exists()
    start = f"commit {Path(out, '.github')}" if is_there else f"copy {out}/.github into your repository, and commit it"
    return f"{start} with {', and '.join(needed)}"


def _docker(bundle: Bundle, draft: Path, out: str) -> str:
    _copy_onnx_bundle(bundle, draft / "bundle")
    render("Dockerfile", draft / "Dockerfile", wheel=write_own_wheel(draft).name)
    return f"docker build -t detector {shlex.quote(out)} && docker run -p 127.0.0.1:8000:8000 detector"


def _triton(bundle: Bundle, draft: Path, out: str) -> str:
    if obstacle := bundle.manifest.without_network:
        raise NoNetworkError(bundle.name, obstacle, "--target triton")
    _needs(bundle, END_TO_END_ONNX, "--end-to-end")
    spec = bundle.manifest.spec
    home = draft / _TRITON_NAME
    (home / "1").mkdir(parents=True)
    shutil.copyfile(bundle.checked(END_TO_END_ONNX), home / "1/model.onnx")
    write_file(home / "labels.txt", labels_text(spec.labels))
    render("config.pbtxt", home / "config.pbtxt", name=_TRITON_NAME, spec=spec)
    return f"NVIDIA_TF32_OVERRIDE=0 tritonserver --model-repository {shlex.quote(out)}"


def _ray_serve(bundle: Bundle, draft: Path, out: str) -> str:
    render(
        "ray-serve.yaml",
        draft / "serve.yaml",
        bundle=_copy_onnx_bundle(bundle, draft / "bundle"),
        no_reporting=NO_REPORTING,
    )
    write_own_wheel(draft)
    start = "RAY_USAGE_STATS_ENABLED=0 serve run serve.yaml"
    return f"install the wheel with [ray] on every node, then: cd {shlex.quote(out)} && {start}"


@contextmanager
def _adding_to(repository: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Yield a draft whose files are then added to a repository, beside all that it holds."""
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as draft:
        yield Path(draft)
        add_files(Path(draft), repository, overwrite=overwrite)


_WORKFLOW = "github-actions"
_DEPLOYMENT = FolderKind("a folder that `deploy` made")
_SERVERS = {"docker": _docker, "triton": _triton, "ray-serve": _ray_serve}


def deploy(
    bundle: PathLike, target: str, out: PathLike, project: Project | None = None, *, overwrite: bool = False
) -> tuple[list[str], str]:
    """Return the files written, and the step that comes next."""
    target = choose("--target", target, [_WORKFLOW, *_SERVERS])
    if project and target != _WORKFLOW:
        raise YolotinyError(f"--config is for --target {_WORKFLOW}, and means nothing to {target}. Leave it out.")
    into_repository = target == _WORKFLOW
    if into_repository:
        require_writable(out, inside=True)
    else:
        _DEPLOYMENT.require_place(out, bundle, overwrite=overwrite)
    # A workflow that freezes makes its own bundle.
    if not (project and project.freezes) or os.path.exists(bundle):
        require_verified(bundle, "deployed")
    with (_adding_to if into_repository else _DEPLOYMENT.writing)(out, overwrite=overwrite) as draft:
        if into_repository:
            next_step = _github_actions(bundle, project, draft, str(out))
        else:
            next_step = _SERVERS[target](open_bundle(bundle), draft, str(out))
        written = [str(Path(out, name)) for name in files_in(draft)]
    return written, next_step
