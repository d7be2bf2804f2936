"""The settings that PaddleDetection (`infer_cfg.yml`) and PaddleX (`model.yml`) save beside a model."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, fraction, gist
from yolotiny.files.labels import names_in, read_labels
from yolotiny.files.text import decode
from yolotiny.files.yaml_text import parse_yaml
from yolotiny.formats.checkpoint import MALFORMED, SideFile
from yolotiny.spec.partial_settings import PartialSettings, parse_anchors, parse_masks
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Interpolation, Normalization, Resize

DEPLOY_CONFIG_NAMES = ("infer_cfg.yml", "inference.yml", "model.yml", "infer_cfg.yaml", "model.yaml")
_INTERPOLATIONS = {
    **{str(method.opencv_code): method for method in Interpolation},
    **{method.value: method for method in Interpolation},
    "lanczos4": Interpolation.LANCZOS,
    # PaddleX predicts with cubic where it trained with a random choice.
    "random": Interpolation.CUBIC,
}
_OWN_KEYS = frozenset({"Preprocess", "Transforms", "label_list", "_Attributes", "draw_threshold"})
# With the value that each pads with, unless it states one.
_PADDING_STEPS = {"pad": 114, "padding": 0, "padstride": 0}
_IDLE_STEPS = ("decode", "decodeimage", "arrangeyolov3", "arrangedetector", "readimage", "tochwimage")


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def _numbers(value: Any) -> list[float]:
    """Flatten nested lists of numbers. PaddleX writes NumPy's arrays and scalars as the arguments of their pickles."""
    if isinstance(value, dict):
        *_, dtype, is_fortran, data = value["state"]
        array = _array(dtype, data).reshape(
            list(map(int, value["state"][1])), order="F" if _is_true(is_fortran) else "C"
        )
        return array.ravel().tolist()
    if not isinstance(value, list):
        return [float(value)]
    if len(value) == 2 and isinstance(value[0], dict) and isinstance(value[1], str):
        return _array(*value).tolist()
    return [number for item in value for number in _numbers(item)]


def _array(dtype: Any, data: str) -> np.ndarray:
    code = dtype["args"][0]
    if code not in ("f2", "f4", "f8", "i2", "i4", "i8"):
        raise ValueError(f"an array has the type {code}")
    order = ">" if dtype["state"][1] == ">" else "<"
    return np.frombuffer(base64.b64decode(data), order + code).astype(float)


def _steps(content: Any) -> Iterator[tuple[str, Any]]:
    """Yield each step's name and arguments. PaddleDetection puts the name under `type`, and PaddleX above them."""
    for step in content.get("Preprocess") or content.get("Transforms") or ():
        name, arguments = (step["type"], step) if "type" in step else next(iter(step.items()))
        yield name.lower(), arguments or {}


def _lists_width_first(content: Any, step: Any) -> bool:
    """Say whether a size is PaddleX 1.x's. PaddleDetection and PaddleX 2, which has `keep_ratio`, put height first."""
    if "Transforms" not in content:
        return False
    version = str(content.get("version", ""))
    return version.startswith(("0.", "1.")) if version else "keep_ratio" not in step


def _resized(stated: PartialSettings, step: Any, width_first: bool) -> PartialSettings:
    sides = [int(side) for side in _numbers(step["target_size"])]
    keeps_ratio = _is_true(step.get("keep_ratio")) or float(step.get("max_size") or 0) > 0
    return replace(
        stated,
        size=(sides[0], sides[-1]) if width_first else (sides[-1], sides[0]),
        resize=Resize.TOP_LEFT if keeps_ratio else Resize.STRETCH,
        interpolation=_INTERPOLATIONS[step.get("interp", "linear").lower()],
    )


def _normalization(step: Any) -> Normalization:
    unit = 255 if _is_true(step.get("is_scale", True)) else 1
    if step.get("norm_type") == "none":
        return Normalization.of([0], [1], unit)
    if set(_numbers(step.get("min_val", 0))) != {0} or set(_numbers(step.get("max_val", 255))) != {255}:
        raise ValueError("a min_val or max_val other than 0 and 255 is not supported")
    return Normalization.of(_numbers(step["mean"]), _numbers(step["std"]), unit)


def _padded(stated: PartialSettings, name: str, step: Any) -> PartialSettings:
    """Follow a step that pads below and to the right. After normalisation, its value is a normalised one."""
    if stated.resize != Resize.TOP_LEFT:
        return stated
    assert stated.normalize is not None
    fill = np.resize(_numbers(step.get("fill_value", step.get("im_padding_value", _PADDING_STEPS[name]))), 3)
    level = np.mean(fill * stated.normalize.std + stated.normalize.mean)
    return replace(stated, padding=round(float(level.clip(0, 255))))


def _preprocessing(content: Any, path: str, warnings: list[str]) -> PartialSettings:
    steps = list(_steps(content))
    if not steps:
        return PartialSettings()
    starts_bgr = content.get("TransformsMode", "RGB").upper() == "BGR"
    stated = PartialSettings(normalize=NORMALIZATIONS["none"], channels=Channels.BGR if starts_bgr else Channels.RGB)
    for name, step in steps:
        if name in ("resize", "resizeimage"):
            stated = _resized(stated, step, _lists_width_first(content, step))
        elif name in ("normalize", "normalizeimage"):
            found = _normalization(step)
            # The numbers are listed in the order that the channels have at this step.
            in_rgb = Normalization(found.mean[::-1], found.std[::-1]) if stated.channels == Channels.BGR else found
            stated = replace(stated, normalize=in_rgb)
        elif name == "permute":
            stated = replace(stated, channels=Channels.BGR) if _is_true(step.get("to_bgr")) else stated
        elif name in _PADDING_STEPS:
            stated = _padded(stated, name, step)
        elif name not in _IDLE_STEPS:
            warnings.append(f"{path} has a step, {name}, that yolotiny does not follow. Check the result with `eval`.")
    return stated


def _require_whole(content: Any) -> None:
    """Refuse a file that was cut short. That is still valid YAML, and the lost steps would pass for absent ones."""
    if "Transforms" in content or "_Attributes" in content:
        is_whole = "_Attributes" in content
    else:
        names = [name for name, _ in _steps(content)]
        # The labels follow the steps, and the last step turns the image channels-first.
        is_whole = "permute" in names or (bool(content.get("label_list")) and "Preprocess" not in list(content)[-1:])
    if not is_whole:
        raise ValueError("it is cut short, before the end of its preprocessing steps and its labels")


def _stated(content: Any, path: str, warnings: list[str]) -> PartialSettings:
    _require_whole(content)
    stated = _preprocessing(content, path, warnings)
    if suppression := content.get("NMS"):
        # PaddleDetection's deploy code applies these where the graph has no NMS. The graph's own win over them.
        score, nms, most = (suppression.get(key) for key in ("score_threshold", "nms_threshold", "keep_top_k"))
        stated = replace(
            stated, score=score and float(score), nms=nms and float(nms), max_boxes=(most and max(int(most), 0)) or None
        )
    if shown := fraction("draw_threshold", float(content.get("draw_threshold") or 0)):
        stated = replace(stated, score=max(shown, stated.score or 0), draw_threshold=shown)
    if labels := names_in(content):
        has_background = _is_true(content.get("with_background")) and labels[0].lower() == "background"
        stated = replace(stated, labels=read_labels(labels[has_background:]))
    model = content.get("_init_params") or {}
    unset = (None, "null", "~", "")
    if model.get("anchors") not in unset:
        stated = replace(stated, anchors=parse_anchors(_numbers(model["anchors"])))
    if model.get("anchor_masks") not in unset:
        stated = replace(stated, masks=parse_masks([list(map(int, _numbers(mask))) for mask in model["anchor_masks"]]))
    return stated


def read_deploy_config(file: SideFile) -> tuple[PartialSettings, list[str]]:
    """Read the labels, preprocessing, anchors and thresholds, and list warnings. Another tool's file gives none."""
    content = parse_yaml(decode(file.data, file.path), file.path)
    is_ours = isinstance(content, dict) and _OWN_KEYS & content.keys()
    if content and not is_ours and not Path(file.path).name.lower().startswith("infer_cfg"):
        return PartialSettings(), []
    warnings: list[str] = []
    try:
        if not is_ours:
            raise ValueError("it is cut short, before its first setting" if content else "it is empty")
        return _stated(content, file.path, warnings), warnings
    except (*MALFORMED, StopIteration, YolotinyError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else gist(error).rstrip(".")
        raise YolotinyError(
            f"{file.path} cannot be used: {cause}. Copy it again or correct it, "
            "or move it away and give the settings as flags."
        ) from error
