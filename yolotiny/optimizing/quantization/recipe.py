"""The one recipe for int8: histogram ranges, rounding with feedback, and the most sensitive tensors left in float."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from yolotiny.errors import log
from yolotiny.exporting.onnx_writer import float_graph
from yolotiny.exporting.targets.target import Int8Rules, Quantized
from yolotiny.formats.onnx.levels import integer_convolutions
from yolotiny.images.loading import load_image
from yolotiny.network.model import AnyModel
from yolotiny.optimizing.quantization.calibration import quantize, with_headroom
from yolotiny.optimizing.quantization.convolutions import flops_of
from yolotiny.optimizing.quantization.results import result_ranges, with_quantized_results
from yolotiny.optimizing.quantization.rounding import round_with_feedback
from yolotiny.optimizing.quantization.sensitivity import in_float, most_sensitive
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.spec import Spec

_ROUNDING_IMAGES = 24
# Each of these runs once for every quantized tensor.
_SENSITIVITY_IMAGES = 3
_LEFT_IN_FLOAT = (2, 6, 18)
_SEVEN_BITS = 63
_EIGHT_BITS = 127


class _Inputs(Sequence[np.ndarray]):
    """Image files as the network's inputs. Each is read when it is asked for, since all would not fit in memory."""

    def __init__(self, paths: Sequence[Path], steps: Preprocessing) -> None:
        self._paths = paths
        self._steps = steps

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return _Inputs(self._paths[place], self._steps)
        return self._steps.to_input(self._steps.fit(load_image(self._paths[place]))[0][None])


def _described(
    graph: onnx.ModelProto, rules: Int8Rules, flops: Mapping[str, int], kernels: Mapping[str, np.ndarray]
) -> Quantized:
    integers = integer_convolutions(graph.graph)
    floats = tuple(name for name in flops if name not in integers)
    share = sum(flops[name] for name in floats) / sum(flops.values())
    rounded = {name: kernel for name, kernel in kernels.items() if name in integers}
    return Quantized(graph.SerializeToString(), rules, floats, share, rounded)


def stored_int8(path: Path, model: AnyModel) -> Quantized:
    """Return the int8 model that `optimize` has stored in a bundle."""
    graph = onnx.load_from_string(path.read_bytes())
    return _described(graph, Int8Rules(results=True), flops_of(float_graph(model), model.spec), {})


def int8_attempts(
    model: onnx.ModelProto, spec: Spec, calibration: Sequence[Path], rules: Int8Rules
) -> Iterator[Quantized]:
    """Yield a float graph wholly in int8, then with wider ranges, then with ever more sensitive tensors in float."""
    inputs = _Inputs(calibration, spec.preprocessing)
    log.info("Calibrating int8 on %d images.", len(inputs))
    quantized = quantize(model, inputs, rules)
    kernels = round_with_feedback(
        quantized, model, inputs[:_ROUNDING_IMAGES], _EIGHT_BITS if rules.full_range else _SEVEN_BITS
    )
    flops = flops_of(model, spec)
    ranges = result_ranges(model, inputs[:_ROUNDING_IMAGES]) if rules.results else {}

    def attempt(graph: onnx.ModelProto) -> Quantized:
        return _described(with_quantized_results(graph, ranges) if rules.results else graph, rules, flops, kernels)

    yield attempt(quantized)
    # LiteRT measures the ranges again with its own tool. ncnn, which also has full kernels, goes without too.
    if not rules.full_range:
        log.info("Trying wider ranges.")
        yield replace(attempt(with_headroom(quantized)), has_headroom=True)
    log.info("Looking for the layers that are most sensitive to quantization.")
    ranked = most_sensitive(quantized, model, spec.layout, inputs[:_SENSITIVITY_IMAGES])
    # With more than half of it in float, it would not be an int8 model.
    for count in (count for count in _LEFT_IN_FLOAT if count <= len(ranked) / 2):
        log.info("Leaving %d of %d tensors in float.", count, len(ranked))
        yield attempt(in_float(quantized, model, ranked[:count]))
