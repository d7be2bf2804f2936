import sys


def load_model(folder, export):
    """Return a function from the input tensor to the outputs, by name."""
    sys.modules["openvino_telemetry"] = None  # No usage reporting.
    import openvino

    # Left to itself, OpenVINO computes in bf16 wherever the CPU has it.
    model = openvino.compile_model(folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda tensor: {name: value for port, value in model(tensor).items() for name in port.names}
