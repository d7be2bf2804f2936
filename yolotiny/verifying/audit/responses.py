"""For an ONNX import whose batch norms were folded: see that its outputs are sane, and follow the image."""

from collections.abc import Iterator

import numpy as np

from yolotiny.bundle.reference import Case
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.cells import rows_of
from yolotiny.spec.heads.head import RowValues
from yolotiny.verifying.audit.findings import Finding, Subject
from yolotiny.verifying.sources.comparing import source_case

_LONGEST_SIDE = 128
# The raw outputs of the trained models that we have seen stay below 50.
_ODD_OUTPUT = 1e3
_ABSURD_OUTPUT = 1e5
# Two scores count as equal within this share of one, or within this step.
_SAME_SHARE = 1e-5
_SAME_STEP = 1e-8


def _absurd_outputs(subject: Subject, peak: float) -> Iterator[Finding]:
    if peak <= _ODD_OUTPUT:
        return
    sizes = {
        (block, part): float(np.abs(subject.array(block, part)).max())
        for block in subject.model.network.live_blocks
        for part in block.names
    }
    block, part = max(sizes, key=sizes.__getitem__)
    yield Finding(
        block,
        strong=peak > _ABSURD_OUTPUT,
        text=f"Its raw outputs reach the absurd value {peak:.3g}, where those of trained models stay near 50 or below. "
        f"Its largest weights are in {subject.name(block, part)}, up to {sizes[block, part]:.3g}. "
        "Check --normalize; if that is right, export the model again.",
    )


def _constant_scores(subject: Subject, case: Case) -> Iterator[Finding]:
    network = subject.model.network

    def scores(image: int) -> np.ndarray:
        pairs = zip(network.heads, case.heads, strict=True)
        rows = [(head.layer, RowValues(NUMPY, head.layer, rows_of(raw[image], head.layer))) for head, raw in pairs]
        return np.concatenate([layer.scores(NUMPY, row).ravel() for layer, row in rows])

    first = scores(0)
    second = scores(1)
    if np.allclose(first, second, _SAME_SHARE, _SAME_STEP):
        yield Finding(
            network.head_blocks[0],
            strong=True,
            text=f"Its scores do not depend on the image: two unlike images give the same in every cell, at most "
            f"{first.max():.2g}. It is untrained, or its export went wrong. Export the trained model again.",
        )


def odd_responses(subject: Subject) -> list[Finding]:
    """Look for absurd outputs, and for scores that are the same for any image."""
    model = subject.model
    step = model.network.size_step
    width, height = (min(side, max(_LONGEST_SIDE // step, 1) * step) for side in model.spec.size)
    case = source_case(model.at_size((width, height)), ())
    peak = max(float(np.abs(np.nan_to_num(head, nan=np.inf)).max()) for head in case.heads)
    return [*_absurd_outputs(subject, peak), *_constant_scores(subject, case)]
