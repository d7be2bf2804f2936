"""Run the model in LiteRT."""

import os
import sys

import numpy as np

from shared import one_at_a_time, require_cpu


def load_model(folder, export, threads=0, streams=1, device="CPU"):
    """Return a function from the input tensor to the outputs, by name. `streams` calls at once share the `threads`."""
    require_cpu(device)
    try:
        from ai_edge_litert import interpreter as litert
    except ImportError:
        # Its earlier name, which is what a Coral's packages bring.
        from tflite_runtime import interpreter as litert

    file = folder / "model.tflite"
    delegates = []
    # edgetpu_compiler writes this file, which runs only on a Coral.
    if (folder / "model_edgetpu.tflite").exists():
        file = folder / "model_edgetpu.tflite"
        library = {"win32": "edgetpu.dll", "darwin": "libedgetpu.1.dylib"}.get(sys.platform, "libedgetpu.so.1")
        delegates = [litert.load_delegate(library)]
    interpreter = litert.Interpreter(
        model_content=file.read_bytes(), experimental_delegates=delegates, num_threads=threads or os.cpu_count()
    )
    interpreter.allocate_tensors()

    def real_values(port):
        scale, zero_point = port["quantization"]
        return (interpreter.get_tensor(port["index"]).astype(np.float32) - zero_point) * (scale or 1)

    def run(tensor):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], tensor)
        interpreter.invoke()
        return {port["name"]: real_values(port) for port in interpreter.get_output_details()}

    return one_at_a_time(run)
