"""Run the model in Paddle Lite."""

import numpy as np

from shared import one_at_a_time, require_cpu


def load_model(folder, export, threads=0, streams=1, device="CPU"):
    """Return a function from the input tensor to the outputs, by name. `streams` calls at once share the `threads`."""
    require_cpu(device)
    import platform

    from paddlelite import lite

    is_arm = platform.machine().lower().startswith(("arm", "aarch"))
    config = lite.MobileConfig()
    config.set_model_from_file(str(folder / ("model.arm.nb" if is_arm else "model.x86.nb")))
    predictor = lite.create_paddle_predictor(config)

    def run(tensor):
        # Lists, because under NumPy 2 Paddle Lite copies arrays wrongly.
        predictor.get_input(0).resize(tensor.shape)
        predictor.get_input(0).set_float_data(tensor.ravel().tolist())
        predictor.run()
        outputs = {head["name"]: predictor.get_output(place) for place, head in enumerate(export["outputs"])}
        return {name: np.array(one.float_data(), np.float32).reshape(one.shape()) for name, one in outputs.items()}

    return one_at_a_time(run)
