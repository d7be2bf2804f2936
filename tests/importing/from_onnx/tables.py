"""The demo as another tool might export it: decoded in its graph, with an operator that is none of our layers."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.helpers import LABELS, write_for
from yolotiny.exporting.targets.target import Outputs
from yolotiny.formats.onnx.editing import drop_unused
from yolotiny.formats.onnx.nodes import OnnxNodes, declare
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model

SIDE = 256
# What the demo was trained with, and no file states.
INPUT = {"normalize": "symmetric", "resize": "stretch", "labels": LABELS}
# Each number of a box, from x1, y1, x2, y2.
NUMBERS = {
    "x1": [1, 0, 0, 0],
    "y1": [0, 1, 0, 0],
    "x2": [0, 0, 1, 0],
    "y2": [0, 0, 0, 1],
    "cx": [0.5, 0, 0.5, 0],
    "cy": [0, 0.5, 0, 0.5],
    "w": [-1, 0, 1, 0],
    "h": [0, -1, 0, 1],
}


@cache
def _decoded(outputs):
    model = load_model("demo", Choices(size=SIDE)).model.folded()
    with tempfile.TemporaryDirectory() as folder:
        return write_for("onnx", model, Path(folder), Outputs(outputs)).read_bytes()


def with_unknown_layer(model):
    """Negating the first convolution's result twice changes no value."""
    place, first = next((place, node) for place, node in enumerate(model.graph.node) if node.op_type == "Conv")
    result, first.output[0] = first.output[0], "before"
    model.graph.node.insert(place + 1, helper.make_node("Neg", ["before"], ["negated"]))
    model.graph.node.insert(place + 2, helper.make_node("Neg", ["negated"], [result]))
    return model


def demo_graph(outputs="decoded", *, liftable=False):
    model = onnx.load_from_string(_decoded(outputs))
    del model.graph.value_info[:]
    return model if liftable else with_unknown_layer(model)


def with_postprocessing(model, nodes, outputs):
    """Append some nodes to a model, and declare these outputs in place of its own."""
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    model.graph.node.extend(nodes.nodes)
    model.graph.initializer.extend(nodes.constants)
    return model


@dataclass(frozen=True)
class Table:
    """One way to put out the demo's rows."""

    box: str = "cx cy w h"
    shares: bool = False
    scores: str = "plain"
    # Whether the boxes come after the scores; and whether they are an output of their own.
    box_last: bool = False
    apart: bool = False
    transposed: bool = False

    def _scores(self, nodes):
        best = nodes.node("ReduceMax", "scores", axes=[2])
        rest = nodes.node("Sub", nodes.constant(1), nodes.node("ReduceSum", "scores", nodes.integers(2)))
        which = nodes.node("Cast", nodes.node("ArgMax", "scores", axis=2), to=TensorProto.FLOAT)
        chances = nodes.node("Clip", "scores", nodes.constant(1e-12), nodes.constant(1 - 1e-6))
        odds = nodes.node("Div", chances, nodes.node("Sub", nodes.constant(1), chances))
        given = nodes.node("Div", chances, nodes.node("ReduceMax", chances, axes=[2]))
        return {
            "plain": ["scores"],
            "background first": [nodes.node("Sub", nodes.constant(1), best), "scores"],
            "background last": ["scores", nodes.node("Relu", rest)],
            "objectness": [best, given],
            "objectness last": [given, best],
            "logits": [nodes.node("Log", odds)],
            "best and class": [best, which],
            "class and best": [which, best],
        }[self.scores]

    def of(self, model):
        nodes = OnnxNodes("table_")
        matrix = np.transpose([NUMBERS[name] for name in self.box.split()]) / (SIDE if self.shares else 1)
        parts = [
            nodes.node("MatMul", "boxes", nodes.constant(matrix)),
            nodes.node("Concat", *self._scores(nodes), axis=2),
        ]
        parts = parts[::-1] if self.box_last else parts
        parts = parts if self.apart else [nodes.node("Concat", *parts, axis=2)]
        parts = [nodes.node("Transpose", part, perm=[0, 2, 1]) if self.transposed else part for part in parts]
        drop_unused(with_postprocessing(model, nodes, [declare(part, None) for part in parts]).graph)
        return model
