"""Find out from its content what a path holds, and hand it to the right reader."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from yolotiny.errors import YolotinyError, gist, some
from yolotiny.formats import archives, damage
from yolotiny.formats.checkpoint import COPY_AGAIN, MALFORMED, MAX_CHECKPOINT_BYTES, Checkpoint
from yolotiny.formats.frozen import check_against_graph, name_by_graph, read_graph
from yolotiny.formats.pickles import read_pickle
from yolotiny.formats.programs import Graph
from yolotiny.formats.records import read_records
from yolotiny.formats.tensor_files import read_npz, read_onnx, read_safetensors
from yolotiny.importing.by_order import names_so_far
from yolotiny.support.files import PathLike, file_sha256, packaged, read_bytes
from yolotiny.support.text import SMALL_TEXT_BYTES

DEMO = "demo"
MANIFEST = "manifest.json"
RUN_RECORD = "run.json"

_GRAPHS = ("program", "pir")
_ARCHIVES = ("zip", "gzip", "tar")
_WHOLE_FILES = ("pickle", "safetensors", "darknet", "onnx", *_ARCHIVES)
_PLACEHOLDERS = ("lfs", "html", "empty", "zeros")
_GRAPH_SUFFIXES = (".pdmodel", ".json")
_VALUE_SUFFIXES = (".pdiparams", ".pdparams")
_VARIABLE = re.compile(r".*(\.[wb]_\d+|[._](weights?|bias|scale|offset|mean|variance))")
_SPARE_COPY = re.compile(r".*\.[wb]_\d+(\.\w+|~| .*)|.*( \(\d+\)| - Copy| copy)\.[wb]_\d+")
_MAX_GRAPH_BYTES = 64 << 20
_MAX_NESTING = 2


def kind_of(path: Path) -> str:
    try:
        if not path.is_file():
            return "absent"
        with path.open("rb") as file:
            return damage.sniff(file.read(damage.SNIFF_BYTES))
    except OSError:
        return "unknown"


def _with(path: Path, suffixes: tuple[str, ...], *others: str) -> list[Path]:
    candidates = [path.parent / (path.stem + suffix) for suffix in suffixes] + [path.parent / name for name in others]
    return [candidate for candidate in candidates if candidate != path and candidate.is_file()]


def holds_graph(path: Path) -> bool:
    """Whether `path` is a frozen model, its folder, or the parameters beside one, however damaged."""
    nearby = _visible(path) if path.is_dir() else [path, *_with(path, _GRAPH_SUFFIXES, "__model__")]
    return any(kind_of(file) in _GRAPHS or file.name == "__model__" or file.suffix == ".pdmodel" for file in nearby)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _blame_transfer(checkpoint: Checkpoint, data: bytes) -> Checkpoint:
    """Put the cause in the place of its symptom."""
    if checkpoint.problems:
        zeros = damage.zero_tail(data)
        if converted := damage.text_mode_problem(data, checkpoint.path):
            checkpoint.problems = [converted]
        elif zeros >= 32 and "is truncated" not in checkpoint.problems[0].removeprefix(checkpoint.path):
            checkpoint.problems.insert(0, damage.zero_tail_problem(checkpoint.path, zeros))
    return checkpoint


def _records(data: bytes, path: str, names: list[str] | None) -> Checkpoint:
    checkpoint = Checkpoint(path, "paddle-single-file")
    checkpoint.tensors, cut = read_records(data)
    if cut:
        count = len(checkpoint.tensors)
        complete = names is not None and len(checkpoint.tensors) >= len(names)
        if names is None:
            shapes = [tensor.shape for tensor in checkpoint.tensors] + ([] if cut.shape is None else [cut.shape])
            known = names_so_far(shapes)[0]
            tensor = f"tensor #{count}" + (f" (by its place, {known[count]})" if count in known else "")
        else:
            tensor = "" if complete else names[count]
        checkpoint.problems.append(cut.explain(path, tensor, complete=complete))
    return _blame_transfer(checkpoint, data)


def _variables(folder: Path, files: list[Path], graph: Graph | None) -> Checkpoint:
    """One file for each variable, named after it."""
    checkpoint = Checkpoint(str(folder), "paddle-folder")
    strays = []
    if sum(file.stat().st_size for file in files) > 2 * MAX_CHECKPOINT_BYTES:
        raise YolotinyError(f"{folder} holds more than {2 * MAX_CHECKPOINT_BYTES:,} bytes. Check the path.")
    for file in files:
        kind = kind_of(file)
        expected = file.name in graph.parameters if graph else _VARIABLE.fullmatch(file.name)
        if _SPARE_COPY.fullmatch(file.name) or not (expected or (kind == "records" and graph is None)):
            strays += [file.name] * (kind not in _GRAPHS)
        elif kind == "records" or (kind == "zeros" and file.stat().st_size < 20):
            one = _records(read_bytes(file, MAX_CHECKPOINT_BYTES), str(file), [file.name])
            if len(one.tensors) > 1 and not expected:
                strays.append(file.name)
                continue
            checkpoint.tensors += [replace(tensor, name=file.name) for tensor in one.tensors[:1]]
            checkpoint.problems += one.problems
            if len(one.tensors) > 1:
                extra = file.stat().st_size - one.tensors[0].stored_bytes
                checkpoint.problems.append(f"{file} has {extra:,} trailing bytes after its tensor. {COPY_AGAIN}")
        else:
            checkpoint.problems.append(f"{file} {damage.NOT_CHECKPOINTS.get(kind, damage.NOT_CHECKPOINTS['unknown'])}")
    if strays:
        checkpoint.notes.append(f"Files that are not variables were left alone: {some(strays)}.")
    return checkpoint


def _frozen(graph_file: Path, values: Path | None = None) -> Checkpoint:
    kind = kind_of(graph_file)
    graph = read_graph(read_bytes(graph_file, _MAX_GRAPH_BYTES), str(graph_file), kind)
    files = [path for path in _visible(graph_file.parent) if path.is_file()]
    values = values or next(iter(_with(graph_file, _VALUE_SUFFIXES, "__params__", "params")), None)
    if values is None and not any(file.name in graph.parameters for file in files):
        combined = [file for file in files if kind_of(file) == "records"]
        if len(combined) != 1:
            raise YolotinyError(
                f"{graph_file} is a graph, and its parameters are missing: no {graph_file.stem}.pdiparams, __params__ "
                "or variable files lie beside it. Copy them there."
            )
        values = combined[0]
    if values is None:
        checkpoint = _variables(graph_file.parent, files, graph)
    elif kind_of(values) == "records":
        checkpoint = _records(read_bytes(values, MAX_CHECKPOINT_BYTES), str(values), sorted(graph.parameters))
        name_by_graph(checkpoint, graph)
    else:
        # `static.save` writes the training program beside a pickle, and the optimizer's variables elsewhere.
        checkpoint = _single_file(values, _MAX_NESTING)
        stored = checkpoint.named()
        if not any(name in stored for name in graph.parameters):
            return checkpoint
        graph.parameters = {name: entry for name, entry in graph.parameters.items() if name in stored}
    if checkpoint.format != "pdparams":
        checkpoint.format = "paddle-frozen-pir" if kind == "pir" else "paddle-frozen"
    checkpoint.graph = graph
    checkpoint.problems = checkpoint.problems or check_against_graph(checkpoint, graph)
    return checkpoint


def _archive(data: bytes, path: str, kind: str, nesting: int) -> Checkpoint:
    if nesting >= _MAX_NESTING:
        raise YolotinyError(f"{path} is an archive inside archives. Unpack it yourself.")
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        if kind == "zip":
            with archives.open_zip(data, path) as archive:
                if (names := archive.namelist()) and all(name.endswith(".npy") for name in names):
                    return read_npz(archive, path)
                archives.unpack_zip(archive, path, Path(scratch))
        else:
            archives.unpack_tar(data, path, Path(scratch), compressed=kind == "gzip")
        inner = _scan(Path(scratch), nesting + 1)
    inner.path = inner.path.replace(scratch, path)
    inner.problems = [problem.replace(scratch, path) for problem in inner.problems]
    inner.cfg = inner.cfg and (inner.cfg[0].replace(scratch, path), inner.cfg[1])
    inner.graph = inner.graph and replace(inner.graph, path=inner.graph.path.replace(scratch, path))
    return inner


def _single_file(file: Path, nesting: int) -> Checkpoint:
    path = str(file)
    kind = kind_of(file)
    if kind in damage.NOT_CHECKPOINTS and os.access(file, os.R_OK):
        return Checkpoint(path, "unknown", problems=[f"{path} {damage.NOT_CHECKPOINTS[kind]}"])
    data = read_bytes(file, MAX_CHECKPOINT_BYTES)
    if kind == "darknet":
        return Checkpoint(path, "darknet", darknet=data)
    if kind == "records":
        return _records(data, path, None)
    if kind in _ARCHIVES:
        try:
            return _archive(data, path, kind, nesting)
        except YolotinyError as error:
            return _blame_transfer(
                Checkpoint(path, kind, problems=[str(error)]), data.rstrip(b"\0") if kind == "tar" else data
            )
    reader = {"pickle": read_pickle, "safetensors": read_safetensors}.get(kind, read_onnx)
    return _blame_transfer(reader(data, path), data)


def _refuse_lost_graph(candidates: Iterable[Path]) -> None:
    """Going on without it would skip the comparison with the network."""
    for path in candidates:
        named_as_graph = path.name == "__model__" or path.suffix == ".pdmodel"
        beside_values = path.suffix == ".json" and path.with_suffix(".pdiparams").exists()
        kind = kind_of(path)
        if (named_as_graph and kind in damage.NOT_CHECKPOINTS) or (beside_values and kind in _PLACEHOLDERS):
            cause = f"is a damaged graph. {COPY_AGAIN}" if kind == "unknown" else damage.NOT_CHECKPOINTS[kind]
            raise YolotinyError(f"{path} {cause}")


def _file(path: Path, nesting: int) -> Checkpoint:
    kind = kind_of(path)
    if kind in _GRAPHS:
        return _frozen(path)
    usual = ("__model__", "model") if path.name in ("__params__", "params") else ()
    for graph in _with(path, _GRAPH_SUFFIXES, *usual) if kind in ("records", "pickle") else ():
        _refuse_lost_graph([graph])
        if kind_of(graph) in _GRAPHS:
            return _frozen(graph, path)
    return _single_file(path, nesting)


def _our_folder(folder: Path, nesting: int) -> Checkpoint | None:
    """A bundle or a training run: its record says which file holds the weights."""
    for record in (folder / MANIFEST, folder / RUN_RECORD):
        data = read_bytes(record, 16 * SMALL_TEXT_BYTES) if record.is_file() else b""
        if b'"yolotiny-' not in data:
            continue
        try:
            content = json.loads(data)
            if record.name == RUN_RECORD:
                return _scan(folder / Path(content["weights"]).name, nesting)
            files = content["files"]
            model = next(name for name in ("model.pdmodel", "model.json", "model.onnx") if name in files)
            checkpoint = _scan(folder / model, nesting)
            for file in (folder / model, folder / "model.pdiparams"):
                if not checkpoint.problems and file.name in files and file_sha256(file) != files[file.name]["sha256"]:
                    checkpoint.problems.append(f"{file} does not have the SHA-256 in its manifest. {COPY_AGAIN}")
        except (*MALFORMED, StopIteration) as error:
            raise YolotinyError(f"{record} is damaged ({gist(error)}). {COPY_AGAIN}") from error
        return replace(checkpoint, format="bundle", recorded=content)
    return None


def _folder(folder: Path, nesting: int) -> Checkpoint:
    if ours := _our_folder(folder, nesting):
        return ours
    entries = _visible(folder)
    kinds = {path: kind_of(path) for path in entries if path.is_file()}
    _refuse_lost_graph(kinds)
    graphs = {path.stem: path for path, kind in kinds.items() if kind in _GRAPHS}
    if not graphs and sum(bool(_VARIABLE.fullmatch(path.name)) for path in kinds) >= 2:
        return _variables(folder, list(kinds), None)
    records = [path for path, kind in kinds.items() if kind == "records"]
    whole = [path for path, kind in kinds.items() if kind in _WHOLE_FILES and path.suffix not in (".pdopt", ".info")]
    if not graphs and len(records) > 1 and (loose := _variables(folder, list(kinds), None)).tensors:
        return loose
    broken = [path for path, kind in kinds.items() if kind in _PLACEHOLDERS]
    found = list(graphs.values()) or records + whole or [path for path in entries if path.is_dir()] or broken
    if len(found) > 1:
        raise YolotinyError(
            f"{folder} holds several candidates: {some(path.name for path in found)}. Give one of them."
        )
    if not found or len(folder.parts) > 64:
        raise YolotinyError(f"{folder} is empty of checkpoints: no file in it has a known format. Check the path.")
    return _scan(found[0], nesting)


def _scan(path: Path, nesting: int) -> Checkpoint:
    try:
        checkpoint = _folder(path, nesting) if path.is_dir() else _file(path, nesting)
        for cfg in () if checkpoint.cfg else _with(path, (".cfg", ".CFG")):
            checkpoint.cfg = str(cfg), read_bytes(cfg, SMALL_TEXT_BYTES)
    except YolotinyError as error:
        return Checkpoint(str(path), "unknown", problems=[str(error)])
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        return Checkpoint(str(path), "unknown", problems=[problem])
    return checkpoint


def locate(source: PathLike) -> Path:
    """Return the file or folder that `source` means: itself, the demo, or the model with that prefix."""
    if source == DEMO:
        return packaged("demo/single-sgd-schedule")
    for suffix in ("", *_GRAPH_SUFFIXES, *_VALUE_SUFFIXES):
        if os.path.exists(candidate := os.fspath(source) + suffix):
            return Path(candidate)
    raise YolotinyError(f"{source} does not exist. Check the path.")


def scan(source: PathLike) -> Checkpoint:
    """Read whatever `source` holds, as far as it goes."""
    checkpoint = _scan(locate(source), 0)
    if not (checkpoint.tensors or checkpoint.problems or checkpoint.darknet):
        checkpoint.problems.append(f"{checkpoint.path} holds no tensors. Give the file that holds the weights.")
    return checkpoint
