"""Collect the tensors and operators of a `.tflite` file, with LiteRT's own schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.extras import require

SIGNATURE = "serving_default"
_SCHEMA_VERSION = 3


@dataclass(frozen=True)
class Value:
    """A tensor in the file."""

    index: int
    shape: Shape
    # Grids are [N, H, W, C]. Within a composite layer, a reshaped tensor has its axes as that layer names them.
    channels_last: bool = True


def _packed(model: Any) -> bytes:
    builder = require("flatbuffers").Builder(1 << 20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def with_weights_inside(data: bytes) -> bytes:
    """Move the weights that lie after a file's flatbuffer into it.

    The quantizer puts them there from 256 KB on. tflite-micro then computes garbage, and older runtimes fail.
    """
    model = require("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(data, 0)
    for buffer in model.buffers:
        # An offset of 1 is the schema's placeholder.
        if buffer.offset > 1:
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    return _packed(model)


class FlatModel:
    """One graph, built operator by operator."""

    def __init__(self) -> None:
        self.schema = schema = require("ai_edge_litert.schema_py_generated", "Writing LiteRT")
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        # Starts the name of each tensor from now on.
        self.scope = ""
        self._buffers = [schema.BufferT()]
        self._codes: dict[int, int] = {}

    def tensor(self, name: str, shape: Shape, dtype: str = "float32", data: np.ndarray | None = None) -> Value:
        if data is not None:
            self._buffers.append(self.schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        kind = getattr(self.schema.TensorType, dtype.upper())
        buffer = 0 if data is None else len(self._buffers) - 1
        index = len(self.graph.tensors)
        self.graph.tensors.append(
            self.schema.TensorT(shape=list(shape), type=kind, buffer=buffer, name=f"{self.scope}{name}_{index}")
        )
        return Value(index, shape)

    def constant(self, values: object, dtype: str = "float32") -> Value:
        array = np.array(values, dtype, ndmin=1)
        return self.tensor("constant", array.shape, dtype, array)

    def operator(
        self,
        kind: str,
        inputs: Sequence[Value],
        shape: Shape,
        options: str | None = None,
        name: str = "",
        **settings: object,
    ) -> Value:
        """Add a built-in operator with one output. `options` names the schema's table for its `settings`."""
        output = self.tensor(name or kind.lower(), shape)
        code = self._codes.setdefault(getattr(self.schema.BuiltinOperator, kind), len(self._codes))
        op = self.schema.OperatorT(opcodeIndex=code, inputs=[value.index for value in inputs], outputs=[output.index])
        if options:
            op.builtinOptionsType = getattr(self.schema.BuiltinOptions, options)
            op.builtinOptions = getattr(self.schema, f"{options}T")(**settings)
        self.graph.operators.append(op)
        return replace(output, channels_last=inputs[0].channels_last)

    def finish(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> bytes:
        """Return the file, with a signature that names its inputs and outputs."""
        schema = self.schema
        for name, value in {**inputs, **outputs}.items():
            self.graph.tensors[value.index].name = name
        self.graph.inputs = [value.index for value in inputs.values()]
        self.graph.outputs = [value.index for value in outputs.values()]
        named_inputs, named_outputs = (
            [schema.TensorMapT(name=name, tensorIndex=value.index) for name, value in ends.items()]
            for ends in (inputs, outputs)
        )
        # Older runtimes read only the first field, which holds one byte.
        codes = [schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code) for code in self._codes]
        model = schema.ModelT(
            version=_SCHEMA_VERSION,
            operatorCodes=codes,
            subgraphs=[self.graph],
            description="yolotiny",
            buffers=self._buffers,
            signatureDefs=[schema.SignatureDefT(inputs=named_inputs, outputs=named_outputs, signatureKey=SIGNATURE)],
        )
        return _packed(model)
