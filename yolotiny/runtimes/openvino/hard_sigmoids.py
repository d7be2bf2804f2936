"""Respell hard sigmoids. OpenVINO runs that operator unvectorised, and reorders the whole tensor on both sides."""

from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.runtimes.openvino.graphs import nodes, upstream

_OF_HARD_SWISH = (1 / 6, 0.5)


def rewrite(model: Any) -> None:
    """Change `model` in place, to operators that merge into the convolution before them."""
    op = require("openvino.opset13")
    for node in nodes(model, "HardSigmoid"):
        x, slope, offset = node.input_values()
        numbers = [found[0].data.item() for port in (1, 2) if (found := upstream(node, port, "Constant"))]
        is_swish_gate = len(numbers) == 2 and np.allclose(numbers, _OF_HARD_SWISH, rtol=1e-6, atol=0)
        for reader in [port.get_node() for port in node.output(0).get_target_inputs()]:
            if is_swish_gate and reader.get_type_name() == "Multiply" and x in reader.input_values():
                reader.output(0).replace(op.hswish(x).output(0))
        node.output(0).replace(op.clamp(op.add(op.multiply(x, slope), offset), 0, 1).output(0))
