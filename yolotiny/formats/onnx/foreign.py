"""Read an ONNX model from another tool: its data from wherever that lies, its tensors, and its graph."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import read_bytes
from yolotiny.formats.checkpoint import COPY_AGAIN, MAX_CHECKPOINT_BYTES, MAX_TENSORS, Checkpoint, Tensor
from yolotiny.formats.onnx.dequantizing import dequantize_graph, is_quantized
from yolotiny.formats.onnx.editing import set_nodes
from yolotiny.formats.onnx.graphs import OnnxGraph, nested_graphs, stored_tensors, summarise
from yolotiny.formats.onnx.vendors import cut_nms_plugin, unmerge

# The attributes through which an operator chooses the type of its result.
_TYPE_ATTRIBUTES = ("to", "dtype")


def _all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for graph in nested_graphs(model.graph):
        yield from graph.initializer
        yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _data_file(path: str, location: str) -> Path:
    """Return the file that a model names for its data, which must lie in the model's own folder."""
    folder = Path(path).parent
    file = folder / location
    if not file.resolve().is_relative_to(folder.resolve()):
        raise YolotinyError(
            f"{path} keeps its weights in {location}, which is outside its own folder. "
            "Save the model with its data beside it, or in one file."
        )
    if not file.is_file():
        raise YolotinyError(f"{path} keeps its weights in {location}, which is missing. Copy that beside it.")
    return file


def _load_external_data(model: onnx.ModelProto, path: str) -> None:
    """Move each tensor's data from its file into the model."""
    room = MAX_CHECKPOINT_BYTES - model.ByteSize()
    files: dict[Path, bytes] = {}
    for tensor in _all_tensors(model):
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        where = {entry.key: entry.value for entry in tensor.external_data}
        file = _data_file(path, where["location"])
        if file not in files:
            files[file] = read_bytes(file, room)
        start = int(where.get("offset", 0))
        stop = start + int(where["length"]) if "length" in where else len(files[file])
        if not 0 <= start <= stop <= len(files[file]):
            raise YolotinyError(f"{file} is truncated: {tensor.name} needs bytes {start:,} to {stop:,}. {COPY_AGAIN}")
        room -= stop - start
        if room < 0:
            raise YolotinyError(
                f"{path} and its data pass the limit of {MAX_CHECKPOINT_BYTES:,} bytes. Give a smaller model."
            )
        tensor.raw_data = files[file][start:stop]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _inlined(data: bytes) -> bytes:
    from onnx.inliner import inline_local_functions

    return inline_local_functions(onnx.load_from_string(data)).SerializeToString()


def _parsed(data: bytes) -> onnx.ModelProto:
    """Parse a model, with each call of its own functions replaced by their operators."""
    try:
        model = onnx.load_from_string(data)
        # The inliner is native code, which may crash on a damaged file.
        return onnx.load_from_string(in_child(_inlined, data)) if model.functions else model
    except (DecodeError, ChildFailedError) as error:
        raise ValueError(str(error)) from error


def _listed_tensors(model: onnx.ModelProto, path: str) -> list[Tensor]:
    """Return the initializers, and those Constants that may be weights."""
    initializers = {tensor.name for tensor in model.graph.initializer}
    if len(initializers) > MAX_TENSORS:
        raise YolotinyError(f"{path} has {len(initializers):,} tensors; the limit is {MAX_TENSORS:,}. Check the path.")
    found = []
    for name, tensor in stored_tensors(model.graph):
        array = numpy_helper.to_array(tensor)
        kinds = "fiu" if name in initializers else "f"
        if array.size and array.dtype.kind in kinds and array.dtype.isbuiltin == 1:
            found.append(Tensor(name, array, array.dtype.name, tensor.ByteSize()))
    return found


def _widen(model: onnx.ModelProto) -> bool:
    """Turn all float16 into float32, which changes no value. Says whether there was any."""
    halves = [tensor for tensor in _all_tensors(model) if tensor.data_type == TensorProto.FLOAT16]
    for tensor in halves:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in nested_graphs(model.graph):
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    return bool(halves)


def _restored(stored: OnnxGraph, notes: list[str]) -> OnnxGraph:
    """Undo what a quantizer or a runtime has done to a graph, and note that."""
    path = stored.path
    if not is_quantized(stored.model.graph) and all(map(onnx.defs.has, stored.summary.operators)):
        return stored
    model = copy.deepcopy(stored.model)
    set_nodes(model.graph, (operator.proto for operator in stored.operators))
    if unmerge(model.graph):
        notes.append(f"{path} was optimised by ONNX Runtime. The operators that it merged were taken apart again.")
    if plugin_settings := cut_nms_plugin(model.graph):
        notes.append(f"{path} ends in a TensorRT plugin for NMS. Its thresholds are kept, and yolotiny's NMS is used.")
    quantized = None
    if is_quantized(model.graph):
        quantized = model.SerializeToString()
        notes.append(
            f"{path} is quantized. Its {dequantize_graph(model.graph)} kernels were restored to float, and keep "
            "their rounding. If you have the float model, freeze that: `yolotiny optimize` quantizes it, with a check."
        )
    summary = replace(stored.summary, outputs=summarise(model).outputs)
    restored = OnnxGraph.of(path, summary, model, stored.was_half)
    return replace(restored, quantized=quantized, plugin_settings=plugin_settings)


def read_foreign_onnx(data: bytes, checkpoint: Checkpoint) -> None:
    """Give a checkpoint the model's tensors and its graph. Raises ValueError, or the like, if the file is damaged."""
    path = checkpoint.path
    model = _parsed(data)
    summary = summarise(model)
    if any(graph.sparse_initializer for graph in nested_graphs(model.graph)):
        raise YolotinyError(f"{path} stores sparse tensors, which are not supported. Export it with dense weights.")
    _load_external_data(model, path)
    checkpoint.tensors = _listed_tensors(model, path)
    was_half = _widen(model)
    checkpoint.onnx = _restored(OnnxGraph.of(path, summary, model, was_half), checkpoint.notes)
