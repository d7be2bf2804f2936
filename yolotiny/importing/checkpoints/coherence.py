"""Choose between mappings by their values: wrong wiring spoils the prediction of each batch norm's mean."""

from collections.abc import Sequence

import numpy as np

from yolotiny.errors import some
from yolotiny.formats.checkpoint import MismatchError
from yolotiny.importing.checkpoints.sizing import Fit
from yolotiny.network.blocks import Part
from yolotiny.network.moments import correlation, input_moments, summed_kernel

# One wrongly wired layer costs most of a unit of correlation.
_CLEAR_MARGIN = 0.5
_MOST_COMPARED = 64


def coherence(fit: Fit) -> float:
    """Sum, over the batch norms, how well the running mean correlates with what the layer before predicts."""
    weights = {name: tensor.array.real for name, tensor in fit.mapping.items()}
    inputs = input_moments(fit.network, weights)
    scores = []
    for block in fit.network.live_blocks:
        if block.norm and block.name in inputs:
            with np.errstate(all="ignore"):
                predicted = summed_kernel(weights[block.kernel], block.conv.groups, inputs[block.name].mean)
                scores.append(correlation(predicted, weights[block.names[Part.MEAN]]))
    return float(np.nan_to_num(scores, posinf=0, neginf=0).sum())


def settle(fits: Sequence[Fit], in_order: Sequence[Fit], path: str, advice: str) -> Fit:
    """Take the mapping that the values single out, or else the only one that the file's order supports."""
    if len(fits) == 1:
        return fits[0]
    if len(fits) <= _MOST_COMPARED:
        scores = [coherence(fit) for fit in fits]
        fits = [fit for fit, score in zip(fits, scores, strict=True) if score > max(scores) - _CLEAR_MARGIN]
    supported = [fit for fit in fits if any(fit is other for other in in_order)]
    if len(fits) == 1 or len(supported) == 1:
        return (supported or fits)[0]
    unsettled = [
        name for name, tensor in fits[0].mapping.items() if any(f.mapping.get(name) is not tensor for f in fits)
    ]
    raise MismatchError(
        f"{path} is ambiguous: it has {len(fits)} mappings, which differ in {some(unsettled)}, "
        f"and neither shapes, order nor values tell them apart. {advice}"
    )
