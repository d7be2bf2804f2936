"""Find out from its content what a path holds, and hand it to the right reader."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from yolotiny.arrays import Shape
from yolotiny.bundle.bundle import has_manifest, read_as_checkpoint
from yolotiny.bundle.names import RUN_RECORD
from yolotiny.errors import YolotinyError, gist, some
from yolotiny.files.disk import PathLike, read_bytes
from yolotiny.files.text import SMALL_TEXT_BYTES
from yolotiny.formats import archives
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MAX_CHECKPOINT_BYTES, Checkpoint, Format, SideFile
from yolotiny.formats.damage import blame_transfer
from yolotiny.formats.darknet import has_blank_version
from yolotiny.formats.frozen import read_graph, read_named_records, read_record_file, with_graph
from yolotiny.formats.kinds import (
    ARCHIVES,
    GRAPH_SUFFIXES,
    GRAPHS,
    NOT_CHECKPOINTS,
    PLACEHOLDERS,
    VALUE_SUFFIXES,
    Kind,
    kind_of,
    locate,
)
from yolotiny.formats.onnx.parameters import read_onnx
from yolotiny.formats.pickles import read_pickle
from yolotiny.formats.programs import Graph
from yolotiny.formats.pytorch import is_old_pytorch, pytorch_folder, read_old_pytorch, read_pytorch_zip
from yolotiny.formats.tensor_files import read_npz, read_safetensors
from yolotiny.importing.checkpoints.by_order import names_so_far
from yolotiny.importing.paddle.deploy_configs import DEPLOY_CONFIG_NAMES

_WHOLE_FILES = (Kind.PICKLE, Kind.SAFETENSORS, Kind.DARKNET, Kind.ONNX, *ARCHIVES)
_ARCHIVE_FORMATS = {Kind.ZIP: Format.ZIP, Kind.GZIP: Format.GZIP, Kind.TAR: Format.TAR}
_VARIABLE = re.compile(r".*(\.[wb]_\d+|[._](weights?|bias|scale|offset|mean|variance))")
_SPARE_COPY = re.compile(r".*\.[wb]_\d+(\.\w+|~| .*)|.*( \(\d+\)| - Copy| copy)\.[wb]_\d+")
_MAX_NESTING = 2
_MAX_DEPTH = 64


def _beside(path: Path, suffixes: Iterable[str], *names: str) -> list[Path]:
    """Return the files beside `path` that have its stem and one of these suffixes, or one of these names."""
    wanted = [path.parent / (path.stem + suffix) for suffix in suffixes] + [path.parent / name for name in names]
    return [file for file in wanted if file != path and file.is_file()]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _named_as_graph(path: Path) -> bool:
    return path.name == "__model__" or path.suffix == ".pdmodel"


def holds_graph(path: Path) -> bool:
    """Say whether `path` is a frozen model, its folder, or the parameters beside one, however damaged."""
    nearby = _visible(path) if path.is_dir() else [path, *_beside(path, GRAPH_SUFFIXES, "__model__")]
    return any(kind_of(file) in GRAPHS or _named_as_graph(file) for file in nearby)


def _name_by_place(shapes: list[Shape]) -> str:
    """Name the last of these tensors in a nameless file, for a message."""
    place = len(shapes) - 1
    known = names_so_far(shapes if shapes[-1] else shapes[:-1])[0]
    return f"tensor #{place}" + (f" (by its place, {known[place] or 'optimizer state'})" if place in known else "")


def _add_variable(checkpoint: Checkpoint, file: Path, expected: bool) -> bool:
    """Read a file that should hold one tensor. Returns False if it turns out to be something else."""
    kind = kind_of(file)
    if kind is not Kind.RECORDS:
        checkpoint.problems.append(f"{file} {NOT_CHECKPOINTS.get(kind, NOT_CHECKPOINTS[Kind.UNKNOWN])}")
        return True
    one = read_named_records(file, [file.name])
    if len(one.tensors) > 1 and not expected:
        return False
    checkpoint.tensors += one.tensors[:1]
    checkpoint.problems += one.problems
    if len(one.tensors) > 1:
        extra = file.stat().st_size - one.tensors[0].stored_bytes
        checkpoint.problems.append(f"{file} has {extra:,} trailing bytes after its tensor. {COPY_AGAIN}")
    return True


def _variables(folder: Path, files: list[Path], graph: Graph | None) -> Checkpoint:
    """Read a folder with one file for each variable, named after it."""
    if sum(file.stat().st_size for file in files) > 2 * MAX_CHECKPOINT_BYTES:
        raise YolotinyError(f"{folder} holds more than {2 * MAX_CHECKPOINT_BYTES:,} bytes. Check the path.")
    checkpoint = Checkpoint(str(folder), Format.PADDLE_FOLDER)
    strays = []
    for file in files:
        kind = kind_of(file)
        if kind in GRAPHS or file.name in DEPLOY_CONFIG_NAMES:
            continue
        expected = file.name in graph.parameters if graph else bool(_VARIABLE.fullmatch(file.name))
        likely = expected or (kind is Kind.RECORDS and graph is None)
        if _SPARE_COPY.fullmatch(file.name) or not likely or not _add_variable(checkpoint, file, expected):
            strays.append(file.name)
    if strays:
        checkpoint.notes.append(f"Files that are not variables were left alone: {some(strays)}.")
    return checkpoint


def _parameter_file(graph_file: Path, graph: Graph, files: list[Path]) -> Path | None:
    """Find the file that holds a graph's parameters. None if each has a file of its own."""
    if named := _beside(graph_file, VALUE_SUFFIXES, "__params__", "params"):
        return named[0]
    if any(file.name in graph.parameters for file in files):
        return None
    combined = [file for file in files if kind_of(file) is Kind.RECORDS]
    if len(combined) != 1:
        raise YolotinyError(
            f"{graph_file} is a graph, and its parameters are missing: no {graph_file.stem}.pdiparams, __params__ "
            "or variable files lie beside it. Copy them there."
        )
    return combined[0]


def _frozen(graph_file: Path, values: Path | None = None) -> Checkpoint:
    graph = read_graph(graph_file)
    files = [path for path in _visible(graph_file.parent) if path.is_file()]
    values = values or _parameter_file(graph_file, graph, files)
    if values is None:
        return with_graph(_variables(graph_file.parent, files, graph), graph)
    if kind_of(values) is Kind.RECORDS:
        return with_graph(read_named_records(values, sorted(graph.parameters)), graph)
    # `static.save` writes the training program beside a pickle, and the optimizer's variables elsewhere.
    checkpoint = _single_file(values, _MAX_NESTING)
    stored = checkpoint.named()
    if not any(name in stored for name in graph.parameters):
        return checkpoint
    graph.parameters = {name: entry for name, entry in graph.parameters.items() if name in stored}
    return with_graph(checkpoint, graph)


def _as_inside(checkpoint: Checkpoint, scratch: str, archive: str) -> Checkpoint:
    """Name the archive, and not the folder that it was unpacked to, in every path."""

    def moved(text: str) -> str:
        return text.replace(scratch, archive)

    checkpoint.path = moved(checkpoint.path)
    checkpoint.problems = [moved(problem) for problem in checkpoint.problems]
    if checkpoint.cfg:
        checkpoint.cfg = replace(checkpoint.cfg, path=moved(checkpoint.cfg.path))
    if checkpoint.deploy_config:
        checkpoint.deploy_config = replace(checkpoint.deploy_config, path=moved(checkpoint.deploy_config.path))
    if checkpoint.graph:
        checkpoint.graph.path = moved(checkpoint.graph.path)
    if checkpoint.onnx:
        checkpoint.onnx.path = moved(checkpoint.onnx.path)
    return checkpoint


def _archive(data: bytes, path: str, kind: Kind, nesting: int) -> Checkpoint:
    if nesting >= _MAX_NESTING:
        raise YolotinyError(f"{path} is an archive inside archives. Unpack it yourself.")
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        if kind is Kind.ZIP:
            with archives.open_zip(data, path) as archive:
                names = archive.namelist()
                if names and all(name.endswith(".npy") for name in names):
                    return read_npz(archive, path)
                if folder := pytorch_folder(archive):
                    return read_pytorch_zip(archive, folder, path)
                archives.unpack_zip(archive, path, Path(scratch))
        else:
            archives.unpack_tar(data, path, Path(scratch), compressed=kind is Kind.GZIP)
        return _as_inside(_scan(Path(scratch), nesting + 1), scratch, path)


def _single_file(file: Path, nesting: int) -> Checkpoint:
    path = str(file)
    kind = kind_of(file)
    if kind in NOT_CHECKPOINTS and os.access(file, os.R_OK):
        return Checkpoint(path, Format.UNKNOWN, problems=[f"{path} {NOT_CHECKPOINTS[kind]}"])
    if kind is Kind.RECORDS:
        return read_record_file(file, _name_by_place)
    data = read_bytes(file, MAX_CHECKPOINT_BYTES)
    if kind is Kind.DARKNET:
        misread = f"{path} has a header of 20 bytes that says version 0.0, so Darknet itself would misread it."
        return Checkpoint(path, Format.DARKNET, darknet=data, notes=[misread] if has_blank_version(data) else [])
    if kind in ARCHIVES:
        try:
            return _archive(data, path, kind, nesting)
        except YolotinyError as error:
            failed = Checkpoint(path, _ARCHIVE_FORMATS[kind], problems=[str(error)])
            # A tar file ends in zeros even when it is whole.
            return blame_transfer(failed, data.rstrip(b"\0") if kind is Kind.TAR else data)
    if kind is Kind.PICKLE:
        reader = read_old_pytorch if is_old_pytorch(data) else read_pickle
    else:
        reader = read_safetensors if kind is Kind.SAFETENSORS else read_onnx
    return blame_transfer(reader(data, path), data)


def _refuse_lost_graph(files: Iterable[Path]) -> None:
    """Refuse a file that should be a graph and is not. Going on without it would skip the comparison with it."""
    for path in files:
        kind = kind_of(path)
        beside_values = path.suffix == ".json" and path.with_suffix(".pdiparams").exists()
        if (_named_as_graph(path) and kind in NOT_CHECKPOINTS) or (beside_values and kind in PLACEHOLDERS):
            cause = f"is a damaged graph. {COPY_AGAIN}" if kind is Kind.UNKNOWN else NOT_CHECKPOINTS[kind]
            raise YolotinyError(f"{path} {cause}")


def _file(path: Path, nesting: int) -> Checkpoint:
    kind = kind_of(path)
    if kind in GRAPHS:
        return _frozen(path)
    if kind in (Kind.RECORDS, Kind.PICKLE):
        usual_names = ("__model__", "model") if path.name in ("__params__", "params") else ()
        for graph in _beside(path, GRAPH_SUFFIXES, *usual_names):
            _refuse_lost_graph([graph])
            if kind_of(graph) in GRAPHS:
                return _frozen(graph, path)
    return _single_file(path, nesting)


def _run(folder: Path, nesting: int) -> Checkpoint | None:
    """Read the weights that a training run's record names. None if the folder is not a run of ours."""
    record = folder / RUN_RECORD
    data = read_bytes(record, SMALL_TEXT_BYTES) if record.is_file() else b""
    if b'"yolotiny-run"' not in data:
        return None
    try:
        return _scan(folder / Path(json.loads(data)["weights"]).name, nesting)
    except MALFORMED as error:
        raise YolotinyError(f"{record} is damaged ({gist(error)}). {COPY_AGAIN}") from error


def _folder(folder: Path, nesting: int) -> Checkpoint:
    if has_manifest(folder):
        return read_as_checkpoint(folder)
    if run := _run(folder, nesting):
        return run
    entries = _visible(folder)
    kinds = {path: kind_of(path) for path in entries if path.is_file()}
    _refuse_lost_graph(kinds)
    graphs = {path.stem: path for path, kind in kinds.items() if kind in GRAPHS}
    if not graphs and sum(bool(_VARIABLE.fullmatch(path.name)) for path in kinds) >= 2:
        return _variables(folder, list(kinds), None)
    records = [path for path, kind in kinds.items() if kind is Kind.RECORDS]
    if not graphs and len(records) > 1 and (loose := _variables(folder, list(kinds), None)).tensors:
        return loose
    whole = [path for path, kind in kinds.items() if kind in _WHOLE_FILES and path.suffix not in (".pdopt", ".info")]
    folders = [path for path in entries if path.is_dir()]
    broken = [path for path, kind in kinds.items() if kind in PLACEHOLDERS]
    found = list(graphs.values()) or records + whole or folders or broken
    if len(found) > 1:
        raise YolotinyError(
            f"{folder} holds several checkpoints: {some(path.name for path in found)}. Give one of them."
        )
    if not found or len(folder.parts) > _MAX_DEPTH:
        raise YolotinyError(
            f"{folder} holds no checkpoint: it is empty, or no file in it has a known format. Check the path."
        )
    return _scan(found[0], nesting)


def _side_file(paths: list[Path]) -> SideFile | None:
    return SideFile(str(paths[0]), read_bytes(paths[0], SMALL_TEXT_BYTES)) if paths else None


def _scan(path: Path, nesting: int) -> Checkpoint:
    try:
        checkpoint = _folder(path, nesting) if path.is_dir() else _file(path, nesting)
    except YolotinyError as error:
        checkpoint = Checkpoint(str(path), Format.UNKNOWN, problems=[str(error)])
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        return Checkpoint(str(path), Format.UNKNOWN, problems=[problem])
    checkpoint.cfg = checkpoint.cfg or _side_file(_beside(path, (".cfg", ".CFG")))
    if checkpoint.recorded is None and not checkpoint.deploy_config:
        home = path if path.is_dir() else path.parent
        checkpoint.deploy_config = _side_file([home / name for name in DEPLOY_CONFIG_NAMES if (home / name).is_file()])
    return checkpoint


def scan(source: PathLike) -> Checkpoint:
    """Read whatever `source` holds, as far as it goes."""
    checkpoint = _scan(locate(source), 0)
    if not (checkpoint.tensors or checkpoint.problems or checkpoint.darknet):
        checkpoint.problems.append(f"{checkpoint.path} holds no tensors. Give the file that holds the weights.")
    return checkpoint
