import os


def load_model(folder, export):
    """Return a function from the input tensor to the outputs, by name."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession((folder / "model.onnx").read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda tensor: dict(zip(names, session.run(names, {"image": tensor})))
