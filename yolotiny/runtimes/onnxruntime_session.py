"""ONNX Runtime on the CPU."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.extras import require
from yolotiny.runtimes.session import Backend, BackendOptions, Heads
from yolotiny.spec.spec import INPUT_NAME


def open_session(model: Path | bytes, threads: int, providers: list[Any] | None = None) -> Any:
    """Load a model. If a provider fails later, the session raises and never falls back to another."""
    runtime = require("onnxruntime", "The onnxruntime backend")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Idle threads would otherwise spin on cores that the next image's decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # ONNX Runtime takes wide paths on Windows, so any name is safe.
    source = model if isinstance(model, bytes) else str(model)
    return runtime.InferenceSession(source, options, providers or ["CPUExecutionProvider"], enable_fallback=False)


class OnnxRuntimeBackend(Backend):
    """One session that uses every core for an image, and one that uses a single core, each made on first use."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._lock = threading.Lock()
        # Each session holds its own weights, and most programs need only one of the two.
        self._sessions: dict[int, Any] = {}
        require("onnxruntime", "The onnxruntime backend")
        # A damaged file is refused now, not at the first image.
        options.model()

    def raw(self, image: np.ndarray, *, streaming: bool = False) -> Heads:
        is_lone = self.options.single_core and len(image) == 1
        threads = 1 if streaming or is_lone else self.options.threads
        with self._lock:
            if threads not in self._sessions:
                with self.options.loading():
                    self._sessions[threads] = open_session(self.options.model(), threads)
        return self._sessions[threads].run(None, {INPUT_NAME: image})
