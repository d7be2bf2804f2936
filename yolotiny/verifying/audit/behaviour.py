"""With images: compare what each batch norm sees with what it remembers.

Images unlike the training set upset every layer. So a mismatch alone is at most a warning, and a refusal needs a
repair that makes the mismatch go away.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolotiny.formats.cfg.writing import activation_entries
from yolotiny.importing.normalization import Inference, load_canvases
from yolotiny.network.activations import LINEAR, Activation, HardSwish, Leaky, Mish, Relu, Swish
from yolotiny.network.blocks import Block, Part
from yolotiny.network.layers import NORM_EPSILON, Conv
from yolotiny.network.model import Model
from yolotiny.network.numpy_ops import forward
from yolotiny.spec.layer import WHOLE
from yolotiny.verifying.audit.findings import Finding, Subject, with_scale_and_offset_exchanged

MOST_IMAGES = 12
# A layer whose score is below this sees what it remembers.
_FITS = 0.5
_CLEAR_GAIN = 3
_SOME_GAIN = 1.5
# A layer is worth a warning if it scores this many times worse than any before it.
_JUMP = 10
_LAYERS_FOR_ACTIVATIONS = 8
_USUAL_ACTIVATIONS = (Relu(), Leaky(), Swish(), Mish(), HardSwish())


def layer_scores(model: Model, images: np.ndarray, blocks: Sequence[Block]) -> list[float]:
    """Score each block's batch norm by how far the mean and the variance that it sees are from its own. 0 is equal."""
    sums: dict[str, list[np.ndarray]] = defaultdict(list)

    def observe(block: Block, output: np.ndarray) -> None:
        sums[block.name].append(np.stack([output.mean((0, 2, 3), float), (output * output).mean((0, 2, 3), float)]))

    for image in images:
        forward(model.network, model.weights, image[None], [block.index for block in blocks], observe)
    scores = []
    for block in blocks:
        parts = block.parts(model.weights)
        mean, square = np.mean(sums[block.name], 0)
        remembered = parts[Part.SCALE] ** 2 * parts[Part.VARIANCE] / (parts[Part.VARIANCE] + NORM_EPSILON)
        # Dead and pruned channels say nothing.
        live = (remembered > 1e-4 * remembered.max()) & (square - mean**2 > 1e-6 * remembered)
        shift = (mean - parts[Part.OFFSET])[live] ** 2 / remembered[live]
        ratio = (square - mean**2)[live] / remembered[live]
        scores.append(float(np.mean(shift + np.log(ratio) ** 2 / 2)) if live.any() else 0.0)
    return scores


def _spelled(activation: Activation) -> str:
    return " ".join(map(str, activation_entries(activation).values()))


def _with_activation(model: Model, old: Activation, new: Activation) -> Model:
    layers = [
        replace(layer, activation=new) if isinstance(layer, Conv) and layer.activation == old else layer
        for layer in model.network.layers
    ]
    return model.with_network(replace(model.network, layers=tuple(layers)))


class Behaviour:
    """The model's behaviour on a few images."""

    def __init__(self, subject: Subject, paths: Sequence[Path]) -> None:
        self.subject = subject
        self.model = subject.model
        network = self.model.network
        steps = self.model.spec.preprocessing
        self.images = steps.to_input(load_canvases(steps, paths, MOST_IMAGES))
        self.blocks = [block for block in network.live_blocks if block.norm and network.strides[block.index] != WHOLE]
        self.scores = layer_scores(self.model, self.images, self.blocks)

    @property
    def images_are_alike(self) -> bool:
        """Whether the first layer finds the images like its training set."""
        return self.scores[0] < _FITS

    def _input(self, inferred: Inference) -> Iterator[Finding]:
        spec = self.model.spec
        better = inferred.applied_to(spec).spelled()
        flags = [f"--{name} {value}" for name, value in better.items() if value != spec.spelled().get(name)]
        if flags:
            yield Finding(
                self.blocks[0],
                strong=True,
                text=f"{self.subject.name(self.blocks[0])} was trained on other input than it gets: its batch norm "
                f"fits these images {_CLEAR_GAIN} times better or more with {' '.join(flags)}. The normalisation or "
                "the channel order is probably wrong. Freeze with that.",
            )

    def _activation(self) -> Iterator[Finding]:
        early = self.blocks[1:_LAYERS_FOR_ACTIVATIONS]
        counts = Counter(block.conv.activation for block in self.blocks[:_LAYERS_FOR_ACTIVATIONS])
        del counts[LINEAR]
        before = float(np.mean(self.scores[1:_LAYERS_FOR_ACTIVATIONS]))
        # No repair can do much better than the first layer, which no activation has touched.
        if not counts or not self.images_are_alike or before < _SOME_GAIN * self.scores[0]:
            return
        ((used, _),) = counts.most_common(1)
        scores = {
            other: float(np.mean(layer_scores(_with_activation(self.model, used, other), self.images, early)))
            for other in _USUAL_ACTIVATIONS
            if other != used
        }
        best = min(scores, key=scores.__getitem__)
        if before > _SOME_GAIN * scores[best] > 0:
            first = next(block for block in self.blocks if block.conv.activation == used)
            yield Finding(
                first,
                strong=before > _CLEAR_GAIN * scores[best] and scores[best] < _FITS,
                text=f"From {self.subject.name(first)} on, the batch norms fit these images "
                f"{before / scores[best]:.1f} "
                f"times better with the activation {_spelled(best)} than with the network's {_spelled(used)}. "
                "The activation is probably wrong. Give the cfg that it was trained with as --arch.",
            )

    def _jump(self) -> Iterator[Finding]:
        """Find the first layer that is far worse than all before it, and try the repairs that could explain it."""
        worst_before = np.maximum.accumulate(self.scores).clip(1e-9)
        places = np.flatnonzero(self.scores[1:] > np.maximum(_JUMP * worst_before[:-1], _FITS)) + 1
        if not len(places):
            return
        block = self.blocks[places[0]]
        score = self.scores[places[0]]
        ancestors = self.model.network.ancestors(block.conv.sources)
        for earlier in [one for one in self.blocks if one.index in ancestors][-2:]:
            (repaired,) = layer_scores(with_scale_and_offset_exchanged(self.model, earlier), self.images, [block])
            # A repair that kills every channel scores 0 for want of evidence.
            if score > _JUMP * repaired > 0:
                names = f"{self.subject.name(earlier, Part.SCALE)} and {self.subject.name(earlier, Part.OFFSET)}"
                yield Finding(
                    earlier,
                    strong=True,
                    text=f"{names} were probably exchanged: exchanged back, the next batch norm fits these images "
                    f"{score / repaired:.0f} times better. Go back to the checkpoint that training saved.",
                )
                return
        yield Finding(
            block,
            strong=False,
            text=f"The batch norm of {self.subject.name(block)} is {score / worst_before[places[0] - 1]:.0f} times "
            "further "
            "from its stored statistics than any before it. Pruning or frozen batch norms do that, and so does a wrong "
            "tensor there or just before. Check the model with `eval`.",
        )

    def findings(self, inferred: Inference) -> list[Finding]:
        return [*self._input(inferred), *self._activation(), *self._jump()]
