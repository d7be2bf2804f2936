"""Prune a bundle's channels, and write the smaller model as a new bundle."""

from dataclasses import dataclass, replace
from pathlib import Path

from yolotiny.arguments import checks_arguments
from yolotiny.bundle.bundle import Bundle, open_bundle
from yolotiny.bundle.manifest import FittedOn, Manifest, Slimmed
from yolotiny.bundle.writing import BUNDLE_FOLDER
from yolotiny.errors import YolotinyError
from yolotiny.exporting.model_formats import formats_of
from yolotiny.files.disk import PathLike
from yolotiny.files.outputs import locked
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.optimizing.pruning.pruner import Pruned, prune
from yolotiny.results import Result, Table
from yolotiny.tasks.freeze import write_bundle
from yolotiny.verifying.accuracy_gate import Limits
from yolotiny.verifying.checks import Check


@dataclass(frozen=True, repr=False)
class SlimResult(Result):
    """What pruning saved and cost. `uncertainty` is half the width of the 95% interval of the drop in AP50."""

    flops_before: int
    flops_after: int
    ap50_before: float
    ap50_after: float
    uncertainty: float
    # What the AP50 was measured against.
    measured_by: str
    size: tuple[int, int]
    # The original network's measured time over the new one's.
    speedup: float
    checks: list[Check]
    # Of distillation, which `minutes` was turned into.
    steps: int

    def _headline(self) -> str:
        return (
            f"{self.flops_before / self.flops_after:.1f} times fewer FLOPs, {self.speedup:.1f} times as fast. "
            f"AP50 changed by {self.ap50_after - self.ap50_before:+.3f} ± {self.uncertainty:.3f}, by {self.measured_by}"
        )

    def _table(self) -> Table:
        rows = [
            ("GFLOPs", self.flops_before / 1e9, self.flops_after / 1e9),
            ("AP50", self.ap50_before, self.ap50_after),
        ]
        return Table(("figure", "before", "after"), rows)


def write_slimmed(bundle: Bundle, pruned: Pruned, out: PathLike, *, overwrite: bool = False) -> SlimResult:
    """Write what was pruned from a bundle as a new one, which remembers what that has cost."""
    network = bundle.manifest.network
    assert network is not None
    fitting = pruned.sets.fitting
    origin = Slimmed(
        bundle.sha256,
        flops_before=network.flops(*bundle.spec.size),
        flops_after=pruned.model.network.flops(*pruned.model.spec.size),
        ap50_before=pruned.loss.before.ap50,
        ap50_after=pruned.loss.after.ap50,
        judged_by=pruned.sets.report.measured_by("the original"),
        max_drop=pruned.loss.limits.ap50,
        spent=pruned.spent,
        made_from=bundle.made_from,
        seed=fitting.seed,
        steps=pruned.steps,
        fitted_on=FittedOn(Path(fitting.source).resolve().name, len(fitting.samples), fitting.labelled),
    )
    # Refitting would make damaged weights look consistent, so the original's audit stays with them.
    manifest = replace(Manifest.of(pruned.model, bundle.manifest.source), audit=bundle.manifest.audit, slimmed=origin)
    frozen = write_bundle(pruned.model, manifest, formats_of(bundle), out, overwrite=overwrite)
    return SlimResult(
        flops_before=origin.flops_before,
        flops_after=origin.flops_after,
        ap50_before=origin.ap50_before,
        ap50_after=origin.ap50_after,
        uncertainty=pruned.loss.by_labels.reach,
        measured_by=origin.judged_by,
        size=pruned.model.spec.size,
        speedup=pruned.speedup,
        checks=frozen.checks,
        steps=pruned.steps,
    )


@checks_arguments
def slim(
    bundle: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    val_split: str | None = None,
    max_drop: float | None = None,
    minutes: float = 12.0,
    max_ap_drop: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> SlimResult:
    """Prune channels, distil, and write the faster model as a new bundle at `out`.

    If no pruned model is accurate enough, it raises YolotinyError and writes nothing.
    The arguments are the flags of `yolotiny slim`.
    """
    if data is None and (split or val_split):
        raise YolotinyError("--split and --val-split choose within --data. Give --data, or leave them out.")
    opened = open_bundle(bundle)
    limits = Limits.after(opened.manifest.slimmed, max_drop, max_ap_drop)
    limits.require_room(opened.name)
    BUNDLE_FOLDER.require_place(out, opened.path, data, images, Path.cwd(), overwrite=overwrite)
    model = opened.read_model("`slim`")
    labels = model.spec.labels
    given = ImageSet.read(labels, data, images, split, "Pruning", seed=seed)
    report = None if val_split is None else ImageSet.read(labels, data, images, val_split, "Pruning")
    with locked(out):
        return write_slimmed(
            opened, prune(model, given, report, limits, minutes, opened.name), out, overwrite=overwrite
        )
