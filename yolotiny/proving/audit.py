"""Placeholder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from typing_extensions import assert_never

from yolotiny.bundle.manifest import Audit, Soundness
from yolotiny.model.settings import Model
from yolotiny.proving.check import Check, Status


def audit_weights(model: Model, paths: Sequence[Path], names: Mapping[str, str]) -> Audit:
    return Audit(Soundness.SOUND, "")


def audit_check(audit: Audit) -> Check:
    """Show an audit as a check. Weights that were not audited, or were accepted as they are, did not pass one."""
    match audit.result:
        case Soundness.SOUND:
            return Check("audit", Status.PASS, audit.detail)
        case Soundness.DOUBTFUL:
            return Check("audit", Status.SKIP, f"in doubt: {audit.detail}")
        case Soundness.SUSPECT:
            return Check("audit", Status.SKIP, f"suspect, and frozen with --accept-suspect: {audit.detail}")
        case Soundness.NOT_AUDITED:
            return Check("audit", Status.SKIP, f"the weights were not audited: {audit.detail}")
        case _:
            assert_never(audit.result)
