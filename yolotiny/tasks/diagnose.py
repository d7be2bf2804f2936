"""Test the settings of a bundle, by the search that `freeze` uses, and say how to mend them."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.arrays import evenly_spaced
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.manifest import Soundness
from yolotiny.errors import YolotinyError
from yolotiny.exporting.model_formats import ONNX, ONNX_END_TO_END, PIR, formats_of
from yolotiny.files.disk import PathLike
from yolotiny.files.labels import spell_labels
from yolotiny.files.outputs import OutputFile
from yolotiny.grids import image_grid
from yolotiny.images.loading import encode_image, image_suffix, load_image
from yolotiny.importing.normalization import Inference
from yolotiny.measuring.accuracy import agreement_score
from yolotiny.measuring.settings.rivals import (
    common_anchors,
    other_colours,
    other_formulas,
    other_masks,
    other_resizing,
)
from yolotiny.measuring.settings.settling import SEARCHED, Findings
from yolotiny.measuring.settings.trials import Trials
from yolotiny.network.model import AnyModel
from yolotiny.results import Result, Table
from yolotiny.spec.spec import Spec
from yolotiny.tasks.settling import UserImages

# The order in which the settings that were not settled are listed.
_LISTED = ("normalize", "channels", "anchors", "masks", "formula", "resize", "padding", "labels", "size")
_SHEET_IMAGES = 4
_SHEET_SIDE = 320


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """What `diagnose` found.

    `suggested` holds only the settings to change, keyed and spelled as `freeze`'s flags, and `command` applies them.
    `untested` names the settings that it did not try, or could not tell from another value. It is `conclusive` if
    the model works on labelled images, and no other value that was tried may be much better.
    """

    suggested: dict[str, str]
    command: str | None
    notes: list[str]
    untested: list[str]
    conclusive: bool

    @property
    def advice(self) -> str:
        if self.command:
            return f"Run: {self.command}"
        return "Nothing to change." if self.conclusive else "These images do not show whether the settings are right."

    def _headline(self) -> str:
        return self.advice.removesuffix(".")

    def _table(self) -> Table:
        rows = [(name, "change", value) for name, value in self.suggested.items()]
        return Table(("setting", "finding", "value"), [*rows, *((name, "untested", None) for name in self.untested)])


def _changes(spec: Spec, start: Spec) -> dict[str, str]:
    """Return the flags that turn `start` into `spec`."""
    before, after = ({**one.spelled(), "labels": spell_labels(one.labels)} for one in (start, spec))
    return {name: value for name, value in after.items() if value != before.get(name)}


def _settings_of(spec: Spec) -> list[str]:
    """Name the settings that a model may have wrong. A formula that a file stated is not among them."""
    lacking = {
        "anchors": not (spec.heads and spec.heads.anchors),
        "masks": not (spec.heads and spec.heads.anchors),
        "formula": "formula" not in spec.assumed,
        "padding": "padding" not in spec.assumed or not spec.preprocessing.keeps_aspect,
        # `eval` recommends a threshold for each purpose.
        "score": True,
    }
    return [name for name in SEARCHED if not lacking.get(name)]


def _notes(found: Findings, suggested: dict[str, str]) -> Iterator[str]:
    figure = "AP" if found.scores else "the steadiness of the detections"
    for name, gain in found.gains.items():
        yield f"{name}={suggested.get(name, 'another')} raises {figure} by {gain:.3f}."
    yield from found.notes
    if found.failure:
        yield f"No settings that were tried make the model work: {found.failure}"
    elif found.scores:
        yield f"On {found.images} labelled images, AP is then {found.scores.ap:.3f}, and AP50 {found.scores.ap50:.3f}."
    if found.confirmed:
        yield f"These settings were tested, and the other values are worse: {', '.join(found.confirmed)}."
    if not found.scores:
        yield "Decoding, size, resizing and label order need --data; --sheet shows some for you to compare."


def _command(bundle: Bundle, suggested: dict[str, str]) -> str:
    """Spell the `freeze` that applies the suggestions, and writes the same files beside the bundle."""
    path = bundle.path if bundle.path.name == bundle.path.resolve().name else bundle.path.resolve()
    out = path.with_name(f"{path.stem if bundle.lone else path.name}-fixed")
    words = ["yolotiny-freeze", "--weights", str(bundle.path), "--out", str(out)]
    for name, value in suggested.items():
        words += [f"--{name}", value]
    formats = formats_of(bundle)
    if ONNX in formats:
        words.append("--onnx" if bundle.paddle_graph else "--onnx-only")
    if ONNX_END_TO_END in formats:
        words.append("--end-to-end")
    if PIR in formats:
        words += ["--paddle-format", "pir"]
    if bundle.manifest.audit and bundle.manifest.audit.result is Soundness.SUSPECT:
        words.append("--accept-suspect")
    return shlex.join(words)


def _sheet(model: AnyModel, spec: Spec, inferred: Inference, paths: Sequence[Path]) -> np.ndarray:
    """Draw the same few images under a spec and under each likely other one, a row for each."""
    own = spec.heads.masks if spec.heads else ()
    by_masks = {other.heads.masks: other for other in other_masks(spec) if other.heads}
    masks = [other for key, other in by_masks.items() if key[0] == own[0]][:1]
    masks += [other for key, other in by_masks.items() if key == own[::-1]]
    names = _settings_of(spec)
    colours = other_colours(spec, ["channels"] if inferred.normalize else names)
    formulas = other_formulas(spec) if "formula" in names else ()
    rivals = [spec, *formulas, *common_anchors(spec), *masks, *colours, *other_resizing(spec, names)]
    trials = Trials(model, evenly_spaced(paths, _SHEET_IMAGES))
    images = []
    for pixels in map(load_image, trials.paths):
        width = max(1, round(_SHEET_SIDE * pixels.shape[1] / pixels.shape[0]))
        images.append(cv2.resize(pixels, (min(width, 3 * _SHEET_SIDE), _SHEET_SIDE), interpolation=cv2.INTER_AREA))
    rows = []
    captions = []
    for rival in dict.fromkeys(rivals):
        sure = trials.detections(rival.with_thresholds(agreement_score(spec), None, None), len(images))
        drawn = [one.plot(image) for image, one in zip(images, sure, strict=True)]
        rows.append(image_grid(drawn, columns=len(drawn)))
        flags = [f'--{name} "{value}"' for name, value in _changes(rival, model.spec).items()]
        captions.append(" ".join(flags) or "as frozen")
    return image_grid(rows, captions, columns=1)


@checks_arguments
def diagnose(
    bundle: PathLike,
    *,
    images: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    sheet: PathLike | None = None,
    overwrite: bool = False,
) -> Diagnosis:
    """Test a bundle's settings. Unlabelled `images` test the input; labelled `data` tests the others too.

    With `sheet`, also draw a few of the images there under each likely setting, to choose from by eye.
    """
    opened = open_bundle(bundle).require_sealed()
    if data is None and images is None:
        raise YolotinyError("diagnose needs images. Give a few with --images, or labelled ones with --data.")
    given = UserImages.read(data, images, split)
    if sheet is not None:
        suffix = image_suffix(sheet)
        sheet_file = OutputFile(sheet, overwrite, "--sheet").checked(data, images, *given.paths)
    model = opened.read_any_model()
    names = _settings_of(model.spec)
    found, inferred = given.search(model, names)
    suggested = _changes(found.spec, model.spec)
    notes = [*(note.text for note in inferred.notes), *_notes(found, suggested)]
    if sheet is not None:
        sheet_file.write(encode_image(_sheet(model, found.spec, inferred, given.paths), suffix))
        notes.append(f"Wrote {sheet}: freeze again with the flags of the row whose boxes fit best.")
    tested = {*suggested, *found.confirmed, *(("anchors", "masks") if suggested.keys() & {"anchors", "masks"} else ())}
    untested = [*(name for name in _LISTED if name in names and name not in tested), "interpolation"]
    return Diagnosis(
        suggested, _command(opened, suggested) if suggested else None, notes, untested, found.is_conclusive
    )
