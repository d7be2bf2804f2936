"""Run the audit's tests, and come to a result."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from typing_extensions import assert_never

from yolotiny.bundle.manifest import Audit, Soundness
from yolotiny.importing.normalization import Inference
from yolotiny.network.model import Model
from yolotiny.verifying.audit.behaviour import Behaviour
from yolotiny.verifying.audit.blind_classes import zeroed_classes
from yolotiny.verifying.audit.findings import Finding, Subject
from yolotiny.verifying.audit.responses import odd_responses
from yolotiny.verifying.audit.stored_values import damaged_kernel, damaged_values
from yolotiny.verifying.audit.wiring import Wiring
from yolotiny.verifying.checks import Check, Status

# Running statistics and heads take a few hundred steps to settle, and Darknet shows 64 images in a step.
_BARELY_TRAINED = 10_000


def _result(findings: Sequence[Finding]) -> Audit | None:
    """Word the first layer that is off: the first with strong evidence, or else the first with any."""
    if not findings:
        return None
    first = min(findings, key=lambda finding: (not finding.strong, finding.block.index))
    return Audit(Soundness.SUSPECT if first.strong else Soundness.DOUBTFUL, first.text)


def _unsettled(subject: Subject, findings: Sequence[Finding], images_seen: int) -> Audit:
    """Word findings in a model that was barely trained, where they are no evidence of an accident."""
    first = min(findings, key=lambda finding: finding.block.index)
    return Audit(
        Soundness.DOUBTFUL,
        f"Its file says that training saw only {images_seen:,} images, too few for its statistics to have settled. "
        f"From {subject.name(first.block)} on they do not fit the weights, which the audit cannot tell from damage. "
        "Check the model with `eval`, or train it for longer.",
    )


def audit_weights(
    model: Model,
    names: Mapping[str, str],
    paths: Sequence[Path] = (),
    inferred: Inference | None = None,
    images_seen: int | None = None,
    *,
    is_onnx: bool = False,
) -> Audit:
    """Audit a model's weights. `names` are the user's own for its tensors.

    With images, and what they say about the normalisation, its behaviour on them is checked too.
    """
    subject = Subject(model, names)
    # Such damage would upset every test that follows.
    if damaged := _result(damaged_values(subject)) or _result(zeroed_classes(subject)):
        return damaged
    wiring = Wiring(subject)
    # A checkpoint that did not come from ONNX may be an untrained start, or a network set by hand.
    if wiring.no_evidence and (is_onnx or model.spec.family):
        checked = "No zeroed blocks or extreme values were found, and its scores depend on the image."
        return _result(odd_responses(subject)) or Audit(Soundness.NOT_AUDITED, f"{wiring.no_evidence}. {checked}")
    if reason := wiring.no_evidence:
        return Audit(Soundness.NOT_AUDITED, f"{reason}. No zeroed blocks or extreme values were found.")
    findings = wiring.findings()
    agreeing = f"{len(wiring.agreements)} convolutions agree with their batch-norm statistics"
    detail = f"no zeroed blocks or extreme values; {agreeing}"
    if inferred and not any(finding.strong for finding in findings):
        behaviour = Behaviour(subject, paths)
        findings += behaviour.findings(inferred)
        detail += f"; the layers behave as expected on {len(behaviour.images)} images"
        if not behaviour.images_are_alike:
            detail += ", though these are unlike its training set, so that is weak evidence"
    if findings and images_seen and images_seen < _BARELY_TRAINED:
        return _unsettled(subject, findings, images_seen)
    return _result(findings) or Audit(Soundness.SOUND, detail)


def audit_graph(kernels: Mapping[str, np.ndarray]) -> Audit:
    """Audit a model without a network, of which only the kernels are known."""
    if damage := damaged_kernel(kernels):
        return Audit(Soundness.SUSPECT, damage)
    return Audit(
        Soundness.NOT_AUDITED, "its layers are not known. No zeroed blocks or extreme values were found in its kernels."
    )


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
