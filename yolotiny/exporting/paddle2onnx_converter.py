"""Convert the frozen Paddle model with paddle2onnx."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from yolotiny.bundle.names import ONNX_MODEL, PADDLE_GRAPH, PADDLE_PARAMETERS
from yolotiny.errors import CheckFailedError, gist
from yolotiny.exporting.onnx_writer import name_interface
from yolotiny.formats.onnx.nodes import OPSET
from yolotiny.network.layers import Tile
from yolotiny.network.network import Network

_VERSION = "1.3.1"
_TIME_LIMIT_SECONDS = 600


def _beyond_paddle2onnx(network: Network) -> bool:
    """Say whether a network has a layer that runtimes get wrong, or cannot load, as paddle2onnx spells it."""
    return any(isinstance(layer, Tile) or getattr(layer, "zero_padded", False) for layer in network.layers)


def obstacle(folder: Path, network: Network) -> str | None:
    """Say why paddle2onnx cannot convert the Paddle model in `folder`, if it cannot."""
    if not (folder / PADDLE_GRAPH).exists():
        return f"paddle2onnx {_VERSION} does not read PIR"
    try:
        version = metadata.version("paddle2onnx")
    except metadata.PackageNotFoundError:
        return "paddle2onnx is not installed (it has no wheel for Python 3.13 and later)"
    # Version 2 runs pip during an export.
    if version != _VERSION:
        return f"paddle2onnx is at {version}, and only {_VERSION} is trusted"
    return "paddle2onnx is not safe for tiling or zero-padded pools" if _beyond_paddle2onnx(network) else None


def convert_frozen(folder: Path, network: Network) -> onnx.ModelProto:
    """Convert the Paddle model in `folder`, in a child process."""
    out = folder / ONNX_MODEL
    script = Path(__file__).with_name("paddle2onnx_child.py")
    # It runs in the folder, since on Windows paddle2onnx cannot open a path that is not ASCII.
    command = [sys.executable, str(script), PADDLE_GRAPH, PADDLE_PARAMETERS, ONNX_MODEL, str(OPSET)]
    try:
        child = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIME_LIMIT_SECONDS, check=False)
        if child.returncode or not out.is_file() or not out.stat().st_size:
            output = (child.stdout + child.stderr).decode(errors="replace").strip().splitlines()
            if output and output[-1].startswith("OSError"):
                raise OSError(output[-1].partition("] ")[2])
            raise ValueError(f"exit status {child.returncode}: {output[-1] if output else 'it wrote nothing'}")
        model = onnx.load_from_string(out.read_bytes())
    except (ValueError, DecodeError, subprocess.TimeoutExpired) as error:
        raise CheckFailedError(
            f"paddle2onnx could not write {ONNX_MODEL} ({gist(error)}). Nothing was replaced. "
            "Use --onnx-only, which does without it."
        ) from error
    # paddle2onnx writes weights as Constant nodes; quantisers and viewers look for initializers.
    graph = model.graph
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[place]
    graph.name = "yolotiny"
    return name_interface(model, network)
