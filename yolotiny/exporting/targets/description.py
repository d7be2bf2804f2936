"""What lies beside an exported model, so that its folder works without yolotiny."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.arrays import npz_bytes, tidy
from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.manifest import FileEntry, seal
from yolotiny.bundle.names import EXPECTED, EXPORT_FORMAT, EXPORT_RECORD, RUN_SCRIPT, SAMPLE
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.devices import FRIGATE
from yolotiny.exporting.targets.runner_files import copy_runner, run_script
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Target
from yolotiny.exporting.targets.trade_off import TradeOff
from yolotiny.files.disk import as_bytes, files_in
from yolotiny.files.labels import labels_text
from yolotiny.files.templates import render
from yolotiny.runtimes.artifact import Port
from yolotiny.runtimes.choices import Runtime
from yolotiny.spec.box_rules import PLAIN_RULE
from yolotiny.spec.heads.head import PlacedHead
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels, Preprocessing
from yolotiny.spec.spec import INPUT_NAME, Spec
from yolotiny.spec.tables import TableLayout

LABELS = "labels.txt"
CHECK_FOLDER = "check"
PLOT = "candidates.svg"
EXPORT_FORMAT_VERSION = 3
_SETTING_KEYS = ("input", "outputs", "labels", "thresholds", "clip_before_nms", "multilabel", "box_rule")
_FORMAT_1_HEAD = ("name", "stride", "anchors", "scale_x_y", "squared_sizes")


def input_steps(target: Target, request: ExportRequest) -> Preprocessing:
    """Return the preprocessing that a target's file expects. PaddleDetection's takes RGB whatever the model does."""
    steps = request.model.spec.preprocessing
    if request.takes_pixels:
        return replace(steps, normalize=NORMALIZATIONS["none"])
    if request.is_ultralytics:
        return ultralytics_layout.as_fed(steps)
    is_rgb = target.runtimes[0] is Runtime.PADDLE and request.outputs is Outputs.BOXES
    return replace(steps, channels=Channels.RGB) if is_rgb else steps


def file_spec(target: Target, request: ExportRequest) -> Spec:
    """Return how the exported file is fed and read."""
    spec = request.model.spec
    layout = target.layout_of(spec, request.outputs, target.axes_of(request))
    return replace(spec, preprocessing=input_steps(target, request), layout=layout)


def _head_facts(name: str, head: PlacedHead, outputs: Outputs) -> dict[str, Any]:
    layer = head.layer
    facts = {"name": name, "stride": head.stride, **layer.runner_facts()}
    return facts | {"channels": layer.boxes_first} if outputs is Outputs.SPLIT else facts


def _content(target: Target, request: ExportRequest, port: Port) -> dict[str, Any]:
    spec = request.model.spec
    steps = input_steps(target, request)
    mean, divisor = steps.mean_and_divisor
    placed = zip(spec.heads.names, spec.heads.heads, strict=True) if spec.heads else ()
    heads = [_head_facts(name, head, request.outputs) for name, head in placed]
    table = spec.layout if isinstance(spec.layout, TableLayout) else None
    return {
        "format": EXPORT_FORMAT,
        "format_version": EXPORT_FORMAT_VERSION,
        "target": target.name,
        "model": target.file,
        "precision": request.number_format,
        "layers_in_float": request.in_float,
        "input": {
            "name": request.input_name,
            "layout": target.axes_of(request),
            "type": port.dtype,
            "batch": request.batch,
            "width": steps.width,
            "height": steps.height,
            "channels": steps.channels if steps.planes == 3 else "grey",
            "resize": steps.resize,
            "interpolation": steps.interpolation,
            "padding": steps.padding,
            "mean": [tidy(value) for value in mean],
            "scale": [1 / tidy(value) for value in divisor],
            "quantization": {"scale": port.scale, "zero_point": port.zero_point} if port.scale else None,
            **({"canvases": steps.canvases} if steps.canvases else {}),
            **({"reduced": True} if request.reduced else {}),
        },
        "output_kind": request.outputs,
        **({"box_unit": target.box_unit(spec)} if request.is_ultralytics else {}),
        "outputs": heads,
        "rows": {"selected": table.selected, "built_in_score": table.built_in_score} if table else {},
        "labels": spec.labels,
        "thresholds": {
            "score": spec.score,
            "nms": spec.nms,
            "max_boxes": spec.max_boxes,
            **({"class_scores": spec.class_scores} if spec.class_scores else {}),
        },
        "clip_before_nms": spec.clip_before_nms,
        "multilabel": spec.multilabel,
        "box_rule": asdict(spec.rule),
        "family": spec.family,
        "license": spec.license,
    }


def _write_for_other_software(folder: Path, target: Target, request: ExportRequest) -> None:
    spec = request.model.spec
    if request.is_ultralytics and target.folder_suffix:
        metadata = ultralytics_layout.metadata(spec, request.batch)
        ultralytics_layout.write_loadable_folder(folder, target.copy_for_loaders(request), metadata)
    if request.device == FRIGATE:
        # Without the numbers, Frigate would take a first label that starts with one for a number.
        lines = (f"{number} {label}\n" for number, label in enumerate(spec.labels))
        (folder / "labelmap.txt").write_bytes(as_bytes("".join(lines)))
        render("frigate.yml", folder / "frigate.yml", spec=spec)


def _terms_of_other_software(target: Target, request: ExportRequest) -> dict[str, Any]:
    spec = file_spec(target, request)
    mean, std = ([tidy(value) for value in values] for values in spec.preprocessing.mean_and_divisor)
    loaded = target.copy_for_loaders(request) if target.folder_suffix else target.file
    path = f"the-export/{loaded}" if loaded else f"the-export{target.folder_suffix}"
    return {"layout": spec.layout, "mean": mean, "std": std, "ultralytics_path": path}


def describe_export(
    folder: Path,
    target: Target,
    request: ExportRequest,
    port: Port,
    bundle: Bundle,
    sample: np.ndarray,
    expected: Mapping[str, np.ndarray],
    trade_off: TradeOff | None,
) -> None:
    """Write everything but the model and its self-test. No user's text goes into a runner or the README."""
    content = _content(target, request, port)
    content |= {"bundle_sha256": bundle.sha256, "weights_sha256": bundle.weights_sha256, "made_from": bundle.made_from}
    if (slimmed := bundle.manifest.slimmed) and slimmed.steps is not None:
        content["pruning"] = {"seed": slimmed.seed, "steps": slimmed.steps}
        content["pruning"] |= {"fitted_on": asdict(slimmed.fitted_on)} if slimmed.fitted_on else {}
    (folder / LABELS).write_bytes(as_bytes(labels_text(request.model.spec.labels)))
    np.save(folder / SAMPLE, sample)
    (folder / EXPECTED).write_bytes(npz_bytes(expected))
    heads = request.model.spec.heads
    head = heads.first_head if heads else None
    (folder / RUN_SCRIPT).write_bytes(run_script(target, head).encode())
    for runner in request.runners:
        copy_runner(runner, folder)
    _write_for_other_software(folder, target, request)
    if trade_off:
        render(PLOT, folder / PLOT, plot=trade_off.plot())
    values = {"target": target, "request": request, "export": content, "head": head, "trade_off": trade_off}
    render("README.md", folder / "README.md", **values, **_terms_of_other_software(target, request))
    content["files"] = {name: asdict(FileEntry.of(path)) for name, path in files_in(folder).items()}
    content["sha256"] = seal(content)
    (folder / EXPORT_RECORD).write_bytes(json.dumps(content, indent=1).encode() + b"\n")


def differing_entries(folder: Path, target: Target, request: ExportRequest) -> list[str]:
    """Name the settings in a folder's record that a new export of this request would state otherwise."""
    stored = json.loads((folder / EXPORT_RECORD).read_bytes())
    fresh = json.loads(json.dumps(_content(target, request, Port(INPUT_NAME, (), stored["input"]["type"]))))
    fresh["input"]["quantization"] = stored["input"]["quantization"]
    if stored["format_version"] == 1:
        # It had only anchor heads, and clipped boxes after NMS.
        stored["clip_before_nms"] = False
        fresh["outputs"] = [{key: head.get(key) for key in _FORMAT_1_HEAD} for head in fresh["outputs"]]
    # Folders from before these settings reported every class of a box, after plain NMS.
    stored = {"multilabel": True, "box_rule": asdict(PLAIN_RULE), **stored}
    for old, new in zip(stored["outputs"], fresh["outputs"], strict=False):
        if "objectness_only" in new:
            old.setdefault("objectness_only", False)
    return [key for key in _SETTING_KEYS if stored[key] != fresh[key]]
