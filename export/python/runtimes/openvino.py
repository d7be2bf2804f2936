"""Run the model in OpenVINO."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from yolotiny.runtimes.openvino.float_kernels import dequantizes_while_loading


def load_model(folder, export, threads=0, streams=1, device="CPU"):
    """Return a function from the input tensor to the outputs, by name. `streams` calls at once share the `threads`."""
    sys.modules["openvino_telemetry"] = None  # No usage reporting.
    import openvino

    # OpenVINO sets up its link to NumPy at first use. Two threads that get there together wait for ever.
    openvino.Tensor(openvino.Type.f32, [1]).data[:] = openvino.Tensor(np.zeros(1, np.float32)).data
    core = openvino.Core()
    model = core.read_model(folder / "model.xml")
    device = device.upper()
    # A machine with several GPUs numbers them, as GPU.0 and GPU.1.
    if device not in ("CPU", "AUTO") and not any(device in (one, one.split(".")[0]) for one in core.available_devices):
        found = ", ".join(core.available_devices)
        raise ValueError(f"OpenVINO finds no device {device}, only {found}. Intel's GPU and NPU need their drivers")
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    config = {
        # Left to itself, OpenVINO computes in bf16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 and export["precision"] == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": streams,
        "ENABLE_CPU_PINNING": False,
    }

    def compile_for(shape):
        """A fixed shape runs faster than a free one, and an NPU takes no other."""
        fixed = model.clone()
        fixed.reshape(list(shape))
        if device != "CPU":
            # A GPU would compute in fp16, which only an fp16 file was checked in. An NPU has nothing wider.
            is_exact = device != "NPU" and export["precision"] == "fp32"
            return core.compile_model(fixed, device, {"EXECUTION_MODE_HINT": "ACCURACY"} if is_exact else {})
        found = core.compile_model(fixed, device, config)
        if streams > 1 and dequantizes_while_loading(found):
            return core.compile_model(fixed, device, {**config, "NUM_STREAMS": 1})
        return found

    # The usual shapes are compiled now, so that no image has to wait for that.
    planes = len(export["input"]["mean"])
    usual = [(1, height, width, planes) for width, height in export["input"].get("canvases", ())]
    usual = usual or [tuple(model.input().shape)]
    with ThreadPoolExecutor(streams) as pool:
        compiled = dict(zip(usual, pool.map(compile_for, usual)))
    compiling = threading.Lock()
    of_thread = threading.local()

    def run(tensor):
        requests = vars(of_thread)
        shape = str(tensor.shape)
        if shape not in requests:
            with compiling:
                if tensor.shape not in compiled:
                    compiled[tensor.shape] = compile_for(tensor.shape)
                requests[shape] = compiled[tensor.shape].create_infer_request()
        # In a stream the outputs are not copied, so this thread's next call overwrites them.
        outputs = requests[shape].infer(tensor, share_inputs=True, share_outputs=streams > 1)
        return {name: value for port, value in outputs.items() for name in port.names}

    return run
