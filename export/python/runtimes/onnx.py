"""Run the model in ONNX Runtime."""

import os


def load_model(folder, export, threads=0, streams=1, device="CPU"):
    """Return a function from the input tensor to the outputs, by name. `streams` calls at once share the `threads`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    providers = {name.replace("ExecutionProvider", "").upper(): name for name in onnxruntime.get_available_providers()}
    if device.upper() not in providers:
        raise ValueError(f"this ONNX Runtime has no device {device}, only {', '.join(providers)}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads // streams
    session = onnxruntime.InferenceSession((folder / "model.onnx").read_bytes(), options, [providers[device.upper()]])
    names = [output.name for output in session.get_outputs()]
    return lambda tensor: dict(zip(names, session.run(names, {export["input"]["name"]: tensor})))
