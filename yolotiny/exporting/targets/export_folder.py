"""Open a folder that `export` made, by its `export.json` alone."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolotiny.bundle.bundle import MAX_MANIFEST_BYTES
from yolotiny.bundle.manifest import FileEntry, seal
from yolotiny.bundle.names import EXPORT_RECORD
from yolotiny.bundle.records import from_plain
from yolotiny.errors import YolotinyError, choose, gist, some
from yolotiny.exporting.targets.description import EXPORT_FORMAT_VERSION, LABELS
from yolotiny.exporting.targets.table import TARGETS
from yolotiny.exporting.targets.target import Outputs, Target
from yolotiny.files.disk import PathLike, as_bytes, read_bytes, sha256
from yolotiny.files.labels import labels_text
from yolotiny.formats.checkpoint import MALFORMED
from yolotiny.runtimes.artifact import Axes
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.box_rules import BoxRule
from yolotiny.spec.heads import HEAD_KINDS
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.heads.head import PlacedHead
from yolotiny.spec.preprocessing import GREY, Channels, Interpolation, Normalization, Preprocessing, Resize
from yolotiny.spec.raw_heads import HeadLayout
from yolotiny.spec.spec import Spec
from yolotiny.spec.tables import TableLayout


@dataclass(frozen=True)
class ExportFolder:
    """How an export was made, and all that is needed to run it."""

    path: Path
    target: Target
    outputs: Outputs
    number_format: NumberFormat
    batch: int
    spec: Spec
    files: Mapping[str, FileEntry]
    bundle_sha256: str
    weights_sha256: str | None
    # The hash of its weights, after those of the models that they were pruned from.
    made_from: tuple[str, ...]
    takes_pixels: bool
    reduced: bool
    # Of `export.json`, which holds the hash of every other file.
    sha256: str
    # Whether that file states the hash of its own content, and whether it is known to have changed since the export.
    is_sealed: bool
    is_edited: bool

    @property
    def name(self) -> Path:
        return self.path

    @property
    def paths(self) -> list[Path]:
        return [self.path / name for name in (EXPORT_RECORD, *self.files)]

    @property
    def model_files(self) -> list[str]:
        return [name for name in self.files if name.startswith("model.")]

    def require_unchanged(self, names: Sequence[str]) -> None:
        """Refuse the folder if one of these files is not as it was exported."""
        paths = {name: self.path / name for name in names}
        changed = [name for name, path in paths.items() if not path.is_file() or FileEntry.of(path) != self.files[name]]
        if changed:
            raise YolotinyError(
                f"In {self.path}, {some(changed)} changed since the export, or is missing. Export again."
            )


def _head(facts: Mapping[str, Any], classes: int) -> PlacedHead:
    # Format 1 had only anchor heads, and did not say so.
    kind = {kind.kind(): kind for kind in HEAD_KINDS}[facts.get("kind", AnchorHead.kind())]
    return PlacedHead(
        int(facts["stride"]), from_plain({**kind.fields_from(facts), "classes": classes, "sources": []}, kind)
    )


def _preprocessing(given: Mapping[str, Any]) -> Preprocessing:
    is_grey = given["channels"] == "grey"
    channels = Channels.RGB if is_grey else Channels(given["channels"])
    step = 1 if channels is Channels.RGB else -1
    return Preprocessing(
        int(given["width"]),
        int(given["height"]),
        Resize(given["resize"]),
        Normalization.of(given["mean"][::step], [1 / scale for scale in given["scale"][::step]]),
        channels,
        planes=1 if is_grey else 3,
        interpolation=Interpolation(given["interpolation"]),
        padding=given.get("padding", GREY),
        canvases=from_plain(given.get("canvases", ()), tuple[tuple[int, int], ...]),
    )


def _spec(record: Mapping[str, Any], target: Target) -> Spec:
    labels = from_plain(record["labels"], tuple[str, ...])
    steps = _preprocessing(record["input"])
    thresholds = record["thresholds"]
    heads = HeadLayout(tuple(_head(facts, len(labels)) for facts in record["outputs"]), EXPORT_RECORD)
    rows = replace(TableLayout.decoded(len(labels)), **record.get("rows", {}))
    spec = Spec(
        heads if heads.heads else rows,
        labels,
        steps,
        thresholds["score"],
        thresholds["nms"],
        thresholds["max_boxes"],
        record.get("clip_before_nms", False),
        multilabel=record.get("multilabel", True),
        family=record.get("family"),
        license=record.get("license"),
        class_scores=tuple(thresholds.get("class_scores", ())),
        rule=from_plain(record.get("box_rule", {}), BoxRule),
    )
    return replace(spec, layout=target.layout_of(spec, Outputs(record["output_kind"]), Axes(record["input"]["layout"])))


def _is_edited(record: Mapping[str, Any]) -> bool:
    if "sha256" in record:
        return record["sha256"] != seal(record)
    # Without a hash of its own, it still has that of the file which holds the same labels.
    labels = as_bytes(labels_text(record["labels"]))
    return record["files"][LABELS]["sha256"] != sha256(labels)


def _inside(name: str) -> str:
    """Return a file's name, which may not lead out of the export's folder."""
    if not re.fullmatch(r"(\w+/)?\w[\w.-]*", name):
        raise ValueError(f"it lists {name!r}, which is no file of an export")
    return name


def open_export(path: PathLike) -> ExportFolder:
    """Read an export folder's record."""
    folder = Path(path)
    file = folder / EXPORT_RECORD
    text = read_bytes(file, MAX_MANIFEST_BYTES) if file.exists() else b""
    if not text.strip():
        raise YolotinyError(f"{file} is {'empty' if file.exists() else 'missing'}. Copy it again, or export again.")
    try:
        record = json.loads(text)
        if record["format_version"] <= EXPORT_FORMAT_VERSION:
            target = TARGETS[choose("Its target", record["target"], TARGETS)]
            return ExportFolder(
                path=folder,
                target=target,
                outputs=Outputs(record["output_kind"]),
                number_format=NumberFormat(record["precision"]),
                batch=int(record["input"]["batch"]),
                spec=_spec(record, target),
                files={_inside(name): FileEntry(**entry) for name, entry in record["files"].items()},
                bundle_sha256=str(record["bundle_sha256"]),
                weights_sha256=record.get("weights_sha256"),
                made_from=tuple(record.get("made_from", [record.get("weights_sha256")])),
                takes_pixels=record["input"]["type"] == "uint8",
                reduced=bool(record["input"].get("reduced")),
                sha256=sha256(text),
                is_sealed="sha256" in record,
                is_edited=_is_edited(record),
            )
    except (*MALFORMED, ZeroDivisionError, YolotinyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else gist(error)
        raise YolotinyError(f"{file} is damaged ({cause}). Export again.") from error
    raise YolotinyError(f"{file} has format version {record['format_version']}, which is newer. Upgrade yolotiny.")
