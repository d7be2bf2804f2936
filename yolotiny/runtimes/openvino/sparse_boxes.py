"""Run a head's box branch only at the cells whose score passes.

The main model then ends in each head's scores, and in the features that its branch reads. The branch becomes a small
model of its own, which takes a list of cells. Each convolution in it picks its windows from that list by number, and is
one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from yolotiny.extras import require
from yolotiny.network.blocks import Block
from yolotiny.network.box_branches import BoxBranch
from yolotiny.runtimes.openvino.core import core
from yolotiny.runtimes.openvino.graphs import ancestors, upstream
from yolotiny.runtimes.openvino.levels import Levels
from yolotiny.runtimes.openvino.requests import Compiled
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.heads.head import Head

# Its caller's thread runs a branch, between two images.
_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}


@lru_cache(maxsize=128)
def _windows(rows: int, columns: int, size: int) -> np.ndarray:
    """Return the cells in each cell's window, as [cells, size * size]. One past the last cell stands for padding."""
    cells = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    padded = np.pad(cells, size // 2, constant_values=cells.size)
    return sliding_window_view(padded, (size, size)).reshape(cells.size, -1)


def _flat(values: Any) -> Any:
    """Turn a constant for each channel, [1, C, 1, 1], into one that suits [cells, C]."""
    return require("openvino.opset13").reshape(values, np.array([-1]), False)


def _features_of(conv: Any) -> Any:
    """Return what a convolution reads: as bytes, if it is quantized."""
    levels = Levels.before(conv)
    return levels.as_bytes.output(0) if levels else conv.input_value(0)


def _feed_from_list(conv: Any, width: int) -> Any:
    """Make a convolution read a new input, which lists its features at some cells. Return that input."""
    op = require("openvino.opset13")
    listed = values = op.parameter([-1, width], _features_of(conv).get_element_type())
    if levels := Levels.before(conv):
        shifted = op.subtract(op.convert(listed, "f32"), _flat(levels.subtract.input_value(1)))
        values = op.multiply(shifted, _flat(levels.multiply.input_value(1)))
    conv.input(0).replace_source_output(values.output(0))
    return listed


def _on_listed_cells(conv: Any, block: Block) -> list[Any]:
    """Make a convolution read and write [cells, C], in float. Return the new input that numbers its windows, if any."""
    op = require("openvino.opset13")
    levels = Levels.before(conv)
    # Until the model is validated again, the nodes before this one still declare their four axes.
    x = op.reshape((levels.quantize if levels else conv).input_value(0), np.array([-1, block.inputs]), False)
    windows = [op.parameter([-1, block.conv.size**2], np.int32)] if block.conv.size > 1 else []
    for numbers in windows:
        with_padding = op.concat([x, op.constant(np.zeros((1, block.inputs), np.float32))], 0)
        x = op.reshape(op.gather(with_padding, numbers, 0), np.array([-1, block.window_values]), False)
    for reader in (port.get_node() for port in conv.output(0).get_target_inputs()):
        if bias := upstream(reader, 1, "Constant") or upstream(reader, 1, "Reshape", "Constant"):
            reader.input(1).replace_source_output(_flat(bias[-1]).output(0))
    kernel = op.transpose(conv.input_value(1), np.array([0, 2, 3, 1]))
    product = op.matmul(x, op.reshape(kernel, np.array([-1, block.window_values]), False), False, True)
    conv.output(0).replace(product.output(0))
    return windows


@dataclass(frozen=True)
class _Cut:
    """Where a branch lies in an OpenVINO model."""

    concat: Any
    # In the order in which they run.
    convs: list[Any]

    @classmethod
    def find(cls, result: Any, head: Head, branch: BoxBranch) -> "_Cut | None":
        concat = result.input_value(0).get_node()
        if concat.get_type_name() != "Concat" or concat.get_input_size() != branch.sources:
            return None
        chain = ancestors(concat.input_value(branch.source).get_node(), "Convolution", len(branch.blocks))[::-1]
        kernels = [block.shapes[block.kernel] for block in branch.blocks]
        return cls(concat, chain) if [tuple(conv.get_input_shape(1)) for conv in chain] == kernels else None


class SparseHead:
    """A head whose box branch has been taken out of the main model."""

    def __init__(self, whole: Any, number: int, head: Head, branch: BoxBranch) -> None:
        self._whole = whole
        self._number = number
        self._head = head
        self._branch = branch
        self._compiled = Compiled(lambda: core().compile_model(self._model(), "CPU", _CONFIG).create_infer_request)
        self._start, stop = head.channels[branch.part]
        # Where each other part lies, now that this one is gone from between them.
        gap = stop - self._start
        self._others = {
            part: slice(first, last) if first < self._start else slice(first - gap, last - gap)
            for part, (first, last) in head.channels.items()
            if part != branch.part
        }

    def _model(self) -> Any:
        """Return the branch alone. It takes the listed cells' features, then each wide convolution's windows."""
        openvino = require("openvino")
        whole = self._whole.clone()
        cut = _Cut.find(whole.get_results()[self._number], self._head, self._branch)
        assert cut is not None
        blocks = self._branch.blocks
        inputs = [_feed_from_list(cut.convs[0], blocks[0].inputs)]
        for conv, block in zip(cut.convs, blocks, strict=True):
            inputs += _on_listed_cells(conv, block)
        return openvino.Model([cut.concat.input_value(self._branch.source)], inputs)

    def _boxes(self, features: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Run the branch at these cells of [rows, columns, C]. Going backwards, each layer needs a few more."""
        rows, columns, width = features.shape
        windows: list[np.ndarray] = []
        for block in reversed(self._branch.blocks):
            if block.conv.size > 1:
                read = _windows(rows, columns, block.conv.size)[cells]
                is_read = np.zeros(rows * columns + 1, bool)
                is_read[read] = True
                is_read[-1] = True
                windows.insert(0, (is_read.cumsum(dtype=np.int32) - 1)[read])
                cells = np.flatnonzero(is_read[:-1])
        listed = features.reshape(-1, width)[cells]
        with self._compiled.borrowed() as request:
            return request.infer([listed, *windows], share_inputs=True)[0]

    def cells(self, scores: np.ndarray, features: np.ndarray, score: float) -> Cells:
        """Return the rows that may reach `score`, from the main model's two outputs, each [C, rows, columns]."""
        head = self._head
        others = scores.transpose(1, 2, 0)
        parts = {part: others[..., channels] for part, channels in self._others.items()}
        cells = np.flatnonzero(head.may_pass(parts, score))
        row, column = np.divmod(cells, others.shape[1])
        values = np.empty((0, head.row_width), np.float32)
        if len(cells):
            before, after = np.split(others[row, column], [self._start], 1)
            values = np.concatenate([before, self._boxes(features.transpose(1, 2, 0), cells), after], 1)
        return Cells(np.zeros_like(cells), row, column, values)


def put_off(whole: Any, heads: Sequence[Head], branches: Sequence[BoxBranch]) -> tuple[Any, list[SparseHead]]:
    """Return the model without its box branches, and what runs those. A graph that is spelt otherwise stays whole."""
    if not branches:
        return whole, []
    main = whole.clone()
    outputs = []
    for result, head, branch in zip(main.get_results(), heads, branches, strict=True):
        cut = _Cut.find(result, head, branch)
        if cut is None:
            return whole, []
        others = [value for place, value in enumerate(cut.concat.input_values()) if place != branch.source]
        scores = require("openvino.opset13").concat(others, 1).output(0) if len(others) > 1 else others[0]
        outputs += [scores, _features_of(cut.convs[0])]
    sparse = [SparseHead(whole, number, *pair) for number, pair in enumerate(zip(heads, branches, strict=True))]
    return require("openvino").Model(outputs, main.get_parameters()), sparse
