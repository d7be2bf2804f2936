"""Let a command take whatever `freeze` takes, by freezing it into a temporary bundle with the same checks."""

import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

from yolotiny.bundle.bundle import Bundle, NotFrozenError, open_bundle
from yolotiny.errors import log
from yolotiny.files.disk import PathLike
from yolotiny.predicting.opening import Runnable, export_at
from yolotiny.spec.spec import NEED_CONFIRMING


def _frozen(source: PathLike) -> Bundle:
    # Freezing needs modules that predicting from a bundle does without.
    from yolotiny.tasks.freeze import freeze

    log.info("%s is not a bundle, so it is frozen first. `yolotiny-freeze` keeps one, and takes its settings.", source)
    scratch = tempfile.mkdtemp(prefix="yolotiny-")
    try:
        freeze(source, Path(scratch, "bundle"), onnx_only=True)
        bundle = replace(open_bundle(Path(scratch, "bundle")), frozen_from=Path(source))
    except BaseException:
        shutil.rmtree(scratch)
        raise
    weakref.finalize(bundle, shutil.rmtree, scratch, ignore_errors=True)
    spelled = {"labels": "numbers", **bundle.spec.spelled()}
    if assumed := [
        f"{name} {spelled[name]}"
        for name in ("labels", *NEED_CONFIRMING)
        if name in bundle.spec.assumed and name in spelled
    ]:
        log.warning("These settings were assumed, since %s does not store them: %s.", source, "; ".join(assumed))
    return bundle


def open_or_freeze(source: PathLike) -> Bundle:
    """Open a bundle, or freeze a checkpoint. Its files last as long as the result does."""
    try:
        return open_bundle(source).require_sealed()
    except NotFrozenError:
        return _frozen(source)


def runnable_or_frozen(source: PathLike) -> Runnable:
    """Do the same, but open an export folder as it is."""
    return export_at(source) or open_or_freeze(source)
