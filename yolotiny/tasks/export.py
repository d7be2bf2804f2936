"""Export a bundle for a device: search for the fastest accurate file, check it, and only then move it into place."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, is_export
from yolotiny.bundle.names import EXPORT_RECORD
from yolotiny.errors import YolotinyError, log
from yolotiny.exporting.targets.description import CHECK_FOLDER
from yolotiny.exporting.targets.export_folder import open_export
from yolotiny.exporting.targets.trade_off import Candidate
from yolotiny.files.disk import PathLike, files_in
from yolotiny.files.outputs import FolderKind, Written
from yolotiny.measuring.image_sets import FEWEST_IMAGES, ImageSet
from yolotiny.measuring.remote import Remote
from yolotiny.optimizing.export_plan import Wishes, plan_export
from yolotiny.results import Result, Table
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.runtimes.table import PACKAGES
from yolotiny.spec.partial_settings import SizeLike
from yolotiny.tasks.export_choice import Choice, searched, without_images
from yolotiny.tasks.on_the_way import open_or_freeze
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.checks import Check, checks_as_table, count_checks, require_passed
from yolotiny.verifying.export_writing import write_export


@dataclass(frozen=True, repr=False)
class Exported(Result):
    """The target's name, the files in the folder, the checks that they passed, and the candidates that were tried."""

    target: str
    files: list[str]
    checks: list[Check]
    candidates: list[Candidate] = field(default_factory=list)
    # How the candidates were measured.
    method: str = ""

    def _headline(self) -> str:
        return f"{len(self.files)} files for {self.target}. Checks: {count_checks(self.checks)}"

    def _table(self) -> Table:
        return checks_as_table(self.checks)


def _written(folder: Path) -> Written | None:
    """Return the files of the export in a folder, with what running it has left there."""
    if not is_export(folder):
        return None
    left_by_python = (name for name in files_in(folder) if name.startswith("__pycache__/"))
    export = open_export(folder)
    hashes = {name: entry.sha256 for name, entry in export.files.items()}
    # No file has that hash, so an edited record counts as the user's.
    return {**dict.fromkeys(left_by_python), **hashes, EXPORT_RECORD: "edited" if export.is_edited else None}


# What the commands in an export's README leave in it.
_BUILT_THERE = ("build/", "web/node_modules", "web/package-lock.json")
_EXPORT_FOLDER = FolderKind("an export", _written, carried=_BUILT_THERE)


def _require_accurate(choice: Choice, original: Bundle, subject: str) -> None:
    request = choice.request
    cures = ["another --size"] if request.model.spec.size != original.spec.size else []
    cures += ["a wider --number-format"] if request.number_format is not NumberFormat.FP32 else []
    advice = f"Use {' or '.join([*cures, 'a larger --max-drop or --max-ap-drop'])}."
    if request.is_ultralytics:
        advice = f"It was measured as code for Ultralytics' layout runs it: in a letterbox, with its own NMS. {advice}"
    require_passed([choice.accuracy] if choice.accuracy else [], subject, advice)


@checks_arguments
def export_model(
    bundle: PathLike,
    to: str | None = None,
    out: PathLike | None = None,
    *,
    for_device: str | None = None,
    size: SizeLike | None = None,
    batch: int = 1,
    opset: int | None = None,
    outputs: str | None = None,
    precision: str | None = None,
    images: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    max_drop: float | None = None,
    max_ap_drop: float | None = None,
    minutes: float | None = None,
    seed: int = 0,
    on: str | None = None,
    on_python: str = "python3",
    runner: str | Sequence[str] = (),
    include_images: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a verified export folder at `out`: the fastest accurate one `for_device`, or one for the runtime `to`.

    If a check fails, it raises YolotinyError and leaves `out` as it was.
    The arguments are the flags of `yolotiny export`.
    """
    if out is None:
        raise YolotinyError("export_model() has no folder to write. Give `out`.")
    has_images = images is not None or data is not None
    need_images = {"--include-images": include_images, "--minutes": minutes is not None, "--on": on is not None}
    for flag, is_given in need_images.items():
        if is_given and not has_images:
            raise YolotinyError(f"{flag} has no images to work on. Add --images or --data, or leave it out.")
    opened = open_or_freeze(bundle)
    limits = Limits.after(opened.manifest.slimmed, max_drop, max_ap_drop)
    limits.require_room(opened.name)
    wishes = Wishes(to, for_device, size, batch, opset, outputs, precision, runner, Path(out).resolve().name)
    plan = plan_export(opened, wishes)
    _EXPORT_FOLDER.require_place(out, opened.name, images, data, Path.cwd(), overwrite=overwrite)
    remote = None if on is None else Remote(on, on_python)
    if remote:
        remote.require(PACKAGES[plan.target.runtimes[0]])
    compared_on: list[Path] = []
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        if has_images:
            fewest = FEWEST_IMAGES if NumberFormat.INT8 in plan.number_formats or minutes is not None else 1
            given = ImageSet.read(opened.spec.labels, data, images, split, "An export", fewest, seed)
            choice = searched(opened, plan, wishes, given, limits, minutes, remote, Path(scratch))
            compared_on = given.absolute().paths
        else:
            choice = without_images(opened, plan, Path(scratch))
        request = replace(choice.request, included_images=compared_on if include_images else ())
        subject = f"The export failed its checks, so {out} was left as it was."
        _require_accurate(choice, opened, subject)
        with _EXPORT_FOLDER.writing(out, overwrite=overwrite) as draft:
            shown = choice.trade_off if choice.trade_off and len(choice.trade_off.candidates) > 1 else None
            checks = write_export(draft, choice.bundle, plan.target, request, compared_on, choice.accuracy, shown)
            checks = [replace(check, detail=check.detail.replace(str(draft), str(out))) for check in checks]
            require_passed(checks, subject, "Try another target or number format, and please report this.")
            files = list(files_in(draft))
    if include_images:
        log.info("%s holds a few images from %s, without their metadata.", Path(out, CHECK_FOLDER), data or images)
    if (slimmed := choice.bundle.manifest.slimmed) and (fitted_on := slimmed.fitted_on):
        log.info(
            "It is fitted on %d images of %s. Another scene needs another run.", fitted_on.images, fitted_on.source
        )
    checks += [choice.on_device] if choice.on_device else []
    if choice.trade_off is None:
        return Exported(plan.target.name, files, checks)
    return Exported(plan.target.name, files, checks, list(choice.trade_off.candidates), choice.trade_off.method)
