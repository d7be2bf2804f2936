"""How OpenVINO spells a quantized tensor."""

from dataclasses import dataclass
from typing import Any

from yolotiny.extras import require
from yolotiny.runtimes.openvino.graphs import upstream

# The kinds of node, from the last to the first.
DEQUANTIZE = ("Multiply", "Subtract", "Convert")
QUANTIZE = ("Convert", "FakeQuantize")
# What these make of quantized tensors is still quantized.
_KEEP_LEVELS = (
    "MaxPool",
    "Interpolate",
    "Slice",
    "StridedSlice",
    "Split",
    "VariadicSplit",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Pad",
)


def reads_bytes(node: Any, port: int = 0) -> bool:
    """Say whether a node's input is quantized, and has at most been pooled, joined or laid out anew since."""
    source = node.input_value(port).get_node()
    if source.get_type_name() == "Concat":
        return all(reads_bytes(source, joined) for joined in range(source.get_input_size()))
    if source.get_type_name() in _KEEP_LEVELS:
        return reads_bytes(source)
    return bool(upstream(node, port, *DEQUANTIZE))


@dataclass(frozen=True)
class Levels:
    """The nodes that turn a tensor's values into bytes and back."""

    quantize: Any
    as_bytes: Any
    subtract: Any
    multiply: Any

    @classmethod
    def before(cls, node: Any) -> "Levels | None":
        steps = upstream(node, 0, *DEQUANTIZE, *QUANTIZE)
        return cls(steps[4], steps[3], steps[1], steps[0]) if steps else None

    def to_bytes(self, x: Any) -> Any:
        op = require("openvino.opset13")
        limits = self.quantize.input_values()[1:]
        return op.convert(op.fake_quantize(x, *limits, self.quantize.get_attributes()["levels"]), "u8")

    def to_values(self, x: Any) -> Any:
        op = require("openvino.opset13")
        shifted = op.subtract(op.convert(x, "f32"), self.subtract.input_value(1))
        return op.multiply(shifted, self.multiply.input_value(1))
