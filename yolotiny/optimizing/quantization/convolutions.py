"""The convolutions of a float ONNX graph, which is all that the quantizer knows of a model."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from yolotiny.formats.onnx.editing import after_convolutions, arrays_of, attributes_of, drop_unused
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.spec.spec import INPUT_NAME, Spec


@dataclass(frozen=True)
class Convolution:
    """One convolution with a stored kernel."""

    name: str
    source: str
    output: str
    kernel: np.ndarray = field(repr=False)
    attributes: Mapping[str, Any]

    @property
    def is_plain(self) -> bool:
        """Whether it slides over height and width, with each filter seeing every channel, and states its padding."""
        has_stated_padding = self.attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        return self.kernel.ndim == 4 and self.attributes.get("group", 1) == 1 and has_stated_padding

    def windows(self, x: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
        """Return what the kernel sees of [1, C, H, W] at up to `most` cells, one row for each."""
        top, left, bottom, right = self.attributes.get("pads", (0, 0, 0, 0))
        gaps = np.array(self.attributes.get("dilations", (1, 1)))
        down, across = self.attributes.get("strides", (1, 1))
        padded = np.pad(x[0], ((0, 0), (top, bottom), (left, right)))
        reach = (np.array(self.kernel.shape[2:]) - 1) * gaps + 1
        view = sliding_window_view(padded, reach.tolist(), (1, 2))[:, ::down, ::across, :: gaps[0], :: gaps[1]]
        cells = random.permutation(view.shape[1] * view.shape[2])[:most]
        rows, columns = np.unravel_index(cells, view.shape[1:3])
        return view[:, rows, columns].swapaxes(0, 1).reshape(len(cells), -1)


def convolutions_of(model: onnx.ModelProto) -> list[Convolution]:
    """List them in order, without the one in a decoding that sums bins."""
    graph = model.graph
    kernels = arrays_of(graph)
    decoding = {node.name for node in after_convolutions(graph)}
    return [
        Convolution(node.name, node.input[0], node.output[0], kernels[node.input[1]], attributes_of(node))
        for node in graph.node
        if node.op_type == "Conv" and node.input[1] in kernels and node.name not in decoding
    ]


def values_of(model: onnx.ModelProto, names: Sequence[str], inputs: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Run a graph on each input, and yield the values of these names."""
    opened = copy.deepcopy(model)
    nodes = OnnxNodes("shown_")
    del opened.graph.output[:]
    opened.graph.output.extend([declare(nodes.node("Identity", name), None) for name in names])
    opened.graph.node.extend(nodes.nodes)
    drop_unused(opened.graph)
    session = open_onnx(opened.SerializeToString(), usable_cores())
    return (session.run(None, {INPUT_NAME: image}) for image in inputs)


def flops_of(model: onnx.ModelProto, spec: Spec) -> dict[str, int]:
    """Count each convolution's multiplications and additions, at the spec's size."""
    convolutions = convolutions_of(model)
    blank = np.zeros((1, spec.preprocessing.planes, *spec.size[::-1]), np.float32)
    (results,) = values_of(model, [one.output for one in convolutions], [blank])
    return {one.name: 2 * one.kernel[0].size * result.size for one, result in zip(convolutions, results, strict=True)}
