"""The layout that code written for Ultralytics' exports reads: how that code feeds it, and what its loaders want."""

import json
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.exporting.targets.layer_arrays import LAYERS, LayerArray, SlotRows, Sources
from yolotiny.network.activations import Scaled
from yolotiny.network.operations import Operations, T
from yolotiny.spec.box_rules import PLAIN_RULE
from yolotiny.spec.heads.in_graphs import cell_places
from yolotiny.spec.layer import grid_of
from yolotiny.spec.preprocessing import GREY_WEIGHTS, NORMALIZATIONS, Channels, Interpolation, Preprocessing, Resize
from yolotiny.spec.spec import Spec

INPUT = "images"
METADATA = "metadata.yaml"
_PADDING = 114
_NMS = 0.7
_MAX_BOXES = 300


def as_used(spec: Spec) -> Spec:
    """Return a model's spec with the resize and the NMS that such code applies, whatever the model's own are."""
    fitted = spec.with_preprocessing(resize=Resize.LETTERBOX, padding=_PADDING, interpolation=Interpolation.LINEAR)
    return replace(
        fitted,
        nms=_NMS,
        max_boxes=_MAX_BOXES,
        multilabel=False,
        clip_before_nms=False,
        class_scores=(),
        rule=PLAIN_RULE,
    )


def as_fed(steps: Preprocessing) -> Preprocessing:
    """Return the preprocessing that the file takes: RGB from 0 to 1."""
    return replace(steps, normalize=NORMALIZATIONS["unit"], channels=Channels.RGB, planes=3)


def own_input(ops: Operations[T], rgb: T, steps: Preprocessing) -> T:
    """Turn what the file is fed into what its network takes."""
    mean, divisor = steps.mean_and_divisor
    scalings = [Scaled(255 / float(std), -float(shift / std)) for shift, std in zip(mean, divisor, strict=True)]
    if steps.planes == 1:
        shares = [ops.activate(ops.channels(rgb, at, at + 1), Scaled(one, 0)) for at, one in enumerate(GREY_WEIGHTS)]
        return ops.activate(ops.add(ops.add(shares[0], shares[1]), shares[2]), scalings[0])
    if steps.channels is Channels.RGB and len(set(scalings)) == 1:
        return rgb if scalings[0] == Scaled(1, 0) else ops.activate(rgb, scalings[0])
    order = (0, 1, 2) if steps.channels is Channels.RGB else (2, 1, 0)
    planes = [ops.channels(rgb, at, at + 1) for at in order]
    return ops.concat(list(map(ops.activate, planes, scalings)))


def joined_output(corners: LayerArray[T], scores: LayerArray[T], unit: tuple[float, float] = (1, 1)) -> T:
    """Return [N, 4 + classes, rows] for corners and scores that are [N, C, 1, rows]. Boxes are in `unit`s of pixels."""
    low = corners.channels(0, 2)
    high = corners.channels(2, 4)
    boxes = LAYERS.join([(low + high) * 0.5, high - low]) * (1 / np.reshape(unit * 2, (4, 1, 1)))
    table = LAYERS.join([boxes, scores])
    return table.ops.reshape(table.value, (table.width, -1))


def decoded_output(spec: Spec, heads: Sequence[Sources], unit: tuple[float, float] = (1, 1)) -> Any:
    """Decode every row of the heads, the finest first, into the one output."""
    assert spec.heads is not None
    corners = []
    scores = []
    for placed, sources in reversed(list(zip(spec.heads.heads, heads, strict=True))):
        head = placed.layer
        flat = [source.flat() for source in sources]
        cells = cell_places(*grid_of(placed.stride, spec.size)).T[:, None]
        for slot, prior in enumerate(head.priors):
            row = SlotRows(head, flat, slot)
            corners.append(head.boxes(LAYERS, row, cells, placed.stride, np.reshape(prior, (2, 1, 1))))
            scores.append(head.scores(LAYERS, row))

    def all_rows(parts: Sequence[LayerArray]) -> LayerArray:
        first, *others = parts
        return first.holding(first.ops.side_by_side([part.value for part in parts])) if others else first

    return joined_output(all_rows(corners), all_rows(scores), unit)


def metadata(spec: Spec, batch: int) -> dict[str, Any]:
    """Return what its loaders read."""
    width, height = spec.size
    return {
        "task": "detect",
        # They round the input's sides up to a multiple of this.
        "stride": int(np.gcd.reduce([width, height, 32])),
        "batch": batch,
        "imgsz": [height, width],
        "channels": 3,
        "names": dict(enumerate(spec.labels)),
        **({"license": spec.license} if spec.license else {}),
    }


def append_metadata(model: Path, content: dict[str, Any]) -> None:
    """Put a zip archive after a LiteRT file, which its runtime ignores."""
    with zipfile.ZipFile(model, "a") as archive:
        # A ZipInfo has a fixed date, so the same model gives the same bytes.
        archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps(content))


def write_loadable_folder(folder: Path, name: str, content: dict[str, Any]) -> None:
    """Write the metadata beside the model. Its loader goes by a folder's `name`, so one of that name gets a copy."""
    import yaml

    (folder / METADATA).write_bytes(yaml.safe_dump(content, sort_keys=False).encode())
    if name:
        files = [*folder.glob("model.*"), folder / METADATA]
        (folder / name).mkdir()
        for file in files:
            shutil.copyfile(file, folder / name / file.name)
