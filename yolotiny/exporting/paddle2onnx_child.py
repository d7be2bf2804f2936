"""Run as a program: GRAPH PARAMETERS OUT OPSET. paddle2onnx can abort or exit, so it gets a process of its own."""

import sys
from importlib import import_module
from types import ModuleType

if __name__ == "__main__":
    # paddle2onnx imports Paddle, at a cost of over a second and 300 MB, but uses it only for dynamic graphs.
    sys.modules["paddle"] = ModuleType("paddle")
    graph, parameters, out, opset = sys.argv[1:]
    # Optimising would fold the batch norms, and the parameters would lose their names and bits.
    import_module("paddle2onnx").export(graph, parameters, out, int(opset), verbose=False, enable_optimize=False)
