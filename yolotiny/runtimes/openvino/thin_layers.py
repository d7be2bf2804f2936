"""Keep thin int8 convolutions off AMX, the matrix unit of newer Xeons. OpenVINO takes it for all of them.

AMX pays only where each output sums many products. Other layers run up to twice as fast on VNNI, with the same sums.
"""

import math
from functools import cache
from typing import Any

from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.openvino.graphs import nodes

# The products in one output's sum from which AMX is faster. An activation such as SiLU slows it much more than VNNI.
_FEWEST_PRODUCTS = 200
_FEWEST_WITH_SILU = 1200
_PRIORITY = "primitives_priority_0"
# Python cannot make the attribute that names a layer's kernels, but it can copy one from a model that it has read.
_MODEL_WITH_PRIORITY = b"""
<net name="priority" version="11">
  <layers>
    <layer id="0" name="input" type="Parameter" version="opset1">
      <data shape="" element_type="f32"/>
      <rt_info>
        <attribute name="primitives_priority" version="0" value="cpu:brgconv_avx512_1x1,cpu:brgconv_avx512"/>
      </rt_info>
      <output><port id="0" precision="FP32"/></output>
    </layer>
    <layer id="1" name="output" type="Result" version="opset1"><input><port id="0"/></input></layer>
  </layers>
  <edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges>
</net>
"""


@cache
def _holder_of_priority() -> Any:
    (parameter,) = core().read_model(_MODEL_WITH_PRIORITY).get_parameters()
    return parameter


def prefer_vnni(model: Any) -> None:
    """Mark the thin convolutions of an int8 `model`, in place. Without AMX, the marks change nothing."""
    has_silu = nodes(model, "Sigmoid") or nodes(model, "Swish")
    fewest_products = _FEWEST_WITH_SILU if has_silu else _FEWEST_PRODUCTS
    for conv in nodes(model, "Convolution"):
        _, *window = conv.get_input_shape(1)
        if math.prod(window) < fewest_products:
            conv.set_rt_info(_holder_of_priority().get_rt_info()[_PRIORITY], _PRIORITY)
