"""Fuzz the readers with atheris: python tests/fuzz_checkpoints.py -max_total_time=120

The property tests use the same seeds and the same harness.
"""

import io
import json
import logging
import shutil
import sys
import tarfile
import tempfile
from contextlib import nullcontext
from pathlib import Path

if __name__ == "__main__":
    import atheris

    sys.path.insert(0, str(Path(__file__).parent.parent))

with atheris.instrument_imports(include=["yolotiny"]) if __name__ == "__main__" else nullcontext():
    import numpy as np
    from safetensors.numpy import save

    from tests.helpers import CHECKPOINTS, EVERYTHING, FLUID, darknet_bytes, random_arrays
    from tests.importing.from_onnx.families import BLOCKS, build, ultralytics
    from tests.importing.from_onnx.spellings import Spelling
    from yolotiny import YolotinyError
    from yolotiny.formats.cfg.parsing import parse_cfg
    from yolotiny.importing.choices import Choices
    from yolotiny.importing.loading import load_model
    from yolotiny.importing.survey import read_checkpoint
    from yolotiny.tasks.inspect import list_checkpoint

GRAPHS = {
    "program": CHECKPOINTS / "paddle-2.6/frozen/model.pdmodel",
    "pir": CHECKPOINTS / "paddle-3.3/frozen/model.json",
}


def seeds():
    arrays = read_checkpoint(FLUID / "folder")
    np.savez(npz := io.BytesIO(), **arrays)
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as archive:
        archive.add(FLUID / "frozen-combined", "model")
    return {
        "single": (FLUID / "single-bare").read_bytes(),
        "pdparams": (CHECKPOINTS / "paddle-2.6/wrapped.pdparams").read_bytes(),
        "protocol2": (FLUID / "static-save/model.pdparams").read_bytes(),
        "safetensors": save(arrays),
        "npz": npz.getvalue(),
        "tar": tar.getvalue(),
        "darknet": darknet_bytes(random_arrays(parse_cfg(EVERYTHING, "all").network)),
        # It ends at raw heads, so no child process is needed to read it.
        "onnx": build(ultralytics, Spelling(1, 17, half=True), postprocessing="raw", blocks=BLOCKS).SerializeToString(),
        **{name: path.read_bytes() for name, path in GRAPHS.items()},
    }


def exercise(folder, name, content):
    """Anything but a YolotinyError escapes."""
    path = folder / f"{name}.bin"
    path.write_bytes(content)
    if name == "darknet":
        path.with_suffix(".cfg").write_text(EVERYTHING)
    if name in GRAPHS and not path.with_suffix(".pdiparams").exists():
        shutil.copy(GRAPHS[name].with_suffix(".pdiparams"), path.with_suffix(".pdiparams"))
    try:
        json.dumps(list_checkpoint(path).to_json(), allow_nan=False)
        model = load_model(path, Choices()).model
    except YolotinyError:
        return "refused"
    live = model.weights
    assert {name: array.shape for name, array in live.items()} == model.network.shapes()
    assert all(np.isfinite(array).all() for array in live.values())
    return "read"


if __name__ == "__main__":
    logging.disable()
    known = seeds()
    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus")).mkdir()
        for number, content in enumerate(known.values()):
            (corpus / str(number)).write_bytes(bytes([number]) + content)
            (corpus / f"{number}-start").write_bytes(bytes([number]) + content[:1500])
        # Under atheris the process grows by about 50 KB a run, which would reach the memory limit near 19,000 runs.
        arguments = [*sys.argv, "-runs=12000", "-timeout=10", "-rss_limit_mb=1000", str(corpus)]
        atheris.Setup(
            arguments, lambda data: data and exercise(Path(scratch), list(known)[data[0] % len(known)], data[1:])
        )
        atheris.Fuzz()
