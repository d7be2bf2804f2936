"""Run the model in Paddle."""

import os

import numpy as np

from shared import one_at_a_time, require_cpu


def load_model(folder, export, threads=0, streams=1, device="CPU"):
    """Return a function from the input tensor to the outputs, by name. `streams` calls at once share the `threads`."""
    require_cpu(device)
    os.environ.setdefault("GLOG_minloglevel", "2")
    from paddle import inference

    # From memory, since on Windows Paddle cannot open a path that is not ASCII.
    graph = (folder / "model.pdmodel").read_bytes()
    parameters = (folder / "model.pdiparams").read_bytes()
    config = inference.Config()
    config.set_model_buffer(graph, len(graph), parameters, len(parameters))
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)

    def run(tensor):
        # With a scale factor of 1, the boxes come back in the input's pixels.
        inputs = {"image": tensor, "im_shape": np.float32([tensor.shape[2:]]), "scale_factor": np.float32([[1, 1]])}
        for name, values in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(values)
        predictor.run()
        rows, counts = (predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names())
        rows = rows.reshape(-1)[: 6 * counts[0]].reshape(-1, 6)
        rows = rows[np.argsort(-rows[:, 1], kind="mergesort")][None]
        return {"boxes": rows[..., 2:], "scores": rows[..., 1], "class_ids": rows[..., 0]}

    return one_at_a_time(run)
