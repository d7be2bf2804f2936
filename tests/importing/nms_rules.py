"""A real PaddleDetection export, with another rule in its NMS operator."""

import shutil

from tests.helpers import MOBILENET
from yolotiny.runtimes.paddle_inference import parse_program

# For each type of value: Paddle's code for it, and the field that holds it.
_FIELDS = {int: (0, "i"), float: (1, "f"), bool: (6, "b")}
_SHARED = {"score_threshold": 0.05, "nms_top_k": 1000, "keep_top_k": 100, "normalized": True, "background_label": -1}
_MATRIX = {"post_threshold": 0.05, "gaussian_sigma": 2.0}
RULES = {
    "background": {"nms_threshold": 0.45, "nms_eta": 1.0, "background_label": 1},
    "linear matrix": {**_MATRIX, "use_gaussian": False},
    "gaussian matrix": {**_MATRIX, "use_gaussian": True, "background_label": 0},
}
ADAPTIVE = {"nms_threshold": 0.9, "nms_eta": 0.5}


def export_with(rule, folder):
    folder = shutil.copytree(MOBILENET / "export", folder / "export")
    program = parse_program((folder / "model.pdmodel").read_bytes())
    (nms,) = [op for op in program.blocks[0].ops if "nms" in op.type]
    del nms.attrs[:]
    for name, value in (_SHARED | rule).items():
        code, field = _FIELDS[type(value)]
        nms.attrs.add(name=name, type=code, **{field: value})
    if "use_gaussian" in rule:
        nms.type = "matrix_nms"
        del nms.inputs[[slot.parameter for slot in nms.inputs].index("RoisNum")]
        next(slot for slot in nms.outputs if slot.parameter == "NmsRoisNum").parameter = "RoisNum"
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    return folder
