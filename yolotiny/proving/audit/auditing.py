"""Run the audit's tests, and come to a result."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from typing_extensions import assert_never

from yolotiny.bundle.manifest import Audit, Soundness
from yolotiny.importing.normalization import Inference
from yolotiny.model.settings import Model
from yolotiny.proving.audit.behaviour import Behaviour
from yolotiny.proving.audit.findings import Finding, Subject
from yolotiny.proving.audit.stored_values import damaged_values
from yolotiny.proving.audit.wiring import Wiring
from yolotiny.proving.check import Check, Status


def _result(findings: Sequence[Finding]) -> Audit | None:
    """Word the first layer that is off: the first with strong evidence, or else the first with any."""
    if not findings:
        return None
    first = min(findings, key=lambda finding: (not finding.strong, finding.block.index))
    return Audit(Soundness.SUSPECT if first.strong else Soundness.DOUBTFUL, first.text)


def audit_weights(
    model: Model, names: Mapping[str, str], paths: Sequence[Path] = (), inferred: Inference | None = None
) -> Audit:
    """Judge a model's weights. `names` are the user's own for its tensors.

    With pictures, and what they say about the normalisation, its behaviour on them is judged too.
    """
    subject = Subject(model, names)
    # Such damage would upset every test that follows.
    if damaged := _result(damaged_values(subject)):
        return damaged
    wiring = Wiring(subject)
    if reason := wiring.no_evidence:
        return Audit(Soundness.NOT_AUDITED, f"{reason}. No hole or huge value was found.")
    findings = wiring.findings()
    detail = f"no hole or huge value; {len(wiring.agreements)} kernels fit their batch norms"
    if inferred and not any(finding.strong for finding in findings):
        behaviour = Behaviour(subject, paths)
        findings += behaviour.findings(inferred)
        detail += f"; nothing is off on {len(behaviour.images)} pictures"
        if not behaviour.pictures_are_alike:
            detail += ", though they are unlike its training set and so show little"
    return _result(findings) or Audit(Soundness.SOUND, detail)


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
