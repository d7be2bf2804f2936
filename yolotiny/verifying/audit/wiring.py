"""Find kernels and batch norms that were not trained together, from the weights alone. See `model.moments`."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from yolotiny.network.blocks import Block, Part
from yolotiny.network.layers import IMAGE, NORM_EPSILON
from yolotiny.network.moments import Moments, correlation, input_moments, summed_kernel
from yolotiny.verifying.audit.findings import Finding, Subject, with_scale_and_offset_exchanged

# A healthy layer's correlation is above this; one that is clearly below it is worth a warning.
_HEALTHY = 0.8
_DOUBTFUL = 0.6
_FEWEST_CHANNELS = 4
_FEWEST_LAYERS = 3
_PRUNED_SHARE = 0.2
# Running means smaller than this share of the running deviations say nothing.
_LEAST_SIGNAL = 0.05
_LEAST_FIRST_LAYER = 0.35
# Exchanging a scale and an offset back must make the next layers' means this many times more accurate.
_EXCHANGE_GAIN = 8
_ORIGINAL = "Go back to the checkpoint that training saved."


def _chance_level(channels: int) -> float:
    """Return the correlation that a kernel which has nothing to do with its batch norm stays below."""
    return min(max(0.1 + 3 / math.sqrt(channels), 0.3), 0.7)


class Wiring:
    """Compares each batch norm's running mean with what the layer before predicts."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.network = subject.model.network
        self.inputs = input_moments(self.network, subject.model.weights)

    def _running_mean(self, block: Block) -> np.ndarray:
        """Return the recorded mean of the kernel's own output, without any bias."""
        return self.subject.array(block, Part.MEAN) - block.parts(self.subject.model.weights).get(Part.BIAS, 0)

    def _agreement(self, block: Block, kernel: np.ndarray) -> float:
        """Correlate what `kernel` predicts with this block's running mean. NaN where that is no evidence."""
        live = kernel.reshape(len(kernel), -1).any(1)
        recorded = self._running_mean(block)[live]
        deviation = math.sqrt(abs(self.subject.array(block, Part.VARIANCE).mean()))
        if len(recorded) < _FEWEST_CHANNELS or recorded.std() < _LEAST_SIGNAL * deviation:
            return math.nan
        return correlation(summed_kernel(kernel, block.conv.groups, self.inputs[block.name].mean)[live], recorded)

    @cached_property
    def agreements(self) -> dict[Block, float]:
        """The correlation of each block that has evidence."""
        blocks = [block for block in self.network.live_blocks if block.norm]
        found = {block: self._agreement(block, self.subject.array(block, Part.KERNEL)) for block in blocks}
        return {block: value for block, value in found.items() if math.isfinite(value)}

    @property
    def no_evidence(self) -> str | None:
        """The reason that these weights cannot be audited by their statistics, if there is one."""
        if not any(block.norm for block in self.network.live_blocks):
            return "there are no batch norms, or they were folded into the convolutions"
        if len(self.agreements) < _FEWEST_LAYERS:
            return "the batch norms hold too few statistics, as in untrained or folded weights"
        if np.median(list(self.agreements.values())) < _DOUBTFUL:
            return "the batch norms' statistics do not follow from the weights, as in untrained or random ones"
        return None

    def _is_pruned(self, block: Block) -> bool:
        """Say whether so much of a kernel was set to zero that its old statistics may no longer fit."""
        return bool(np.mean(self.subject.array(block, Part.KERNEL) == 0) > _PRUNED_SHARE)

    def _accident(self, block: Block) -> str:
        """Look for another kernel that belongs here."""
        shape = block.shapes[block.kernel]
        for other in self.network.live_blocks:
            alike = other is not block and other.shapes[other.kernel] == shape
            if alike and self._agreement(block, self.subject.array(other, Part.KERNEL)) > 0.95:
                return f"{self.subject.name(other)} fits there, so the two were probably exchanged"
        return "Its filters were probably shuffled, or it comes from another checkpoint"

    def _mismatches(self) -> Iterator[Finding]:
        # Fine-tuning with frozen batch norms lowers every layer's agreement. One layer alone is an accident.
        others_agree = np.median(list(self.agreements.values())) > _HEALTHY
        for block, agreement in self.agreements.items():
            level = _chance_level(int(self.subject.live_filters(block).sum()))
            if agreement < max(level, _DOUBTFUL):
                yield Finding(
                    block,
                    strong=bool(others_agree and agreement < level and not self._is_pruned(block)),
                    text=f"{self.subject.name(block)} does not fit its batch norm: the means that it predicts "
                    f"correlate {agreement:.2f} with {self.subject.name(block, Part.MEAN)}, where healthy layers "
                    f"reach {_HEALTHY}. {self._accident(block)}. {_ORIGINAL}",
                )

    def _first_layer(self) -> Iterator[Finding]:
        """In any images, a filter varies most if it responds to brightness, less to colour, and least to detail."""
        block = self.network.live_blocks[0]
        live = self.subject.live_filters(block)
        if not block.norm or block.conv.sources != (IMAGE,) or block.conv.groups > 1 or live.sum() < 8:
            return
        kernel = self.subject.array(block, Part.KERNEL)[live].astype(float)
        by_colour = kernel.sum((2, 3))
        features = np.stack([by_colour.sum(1) ** 2, (by_colour**2).sum(1), (kernel**2).sum((1, 2, 3))], 1)
        recorded = np.log(np.abs(self.subject.array(block, Part.VARIANCE)[live]) + NORM_EPSILON)
        mixtures = ((1, 0.2, 0.2), (0.2, 1, 0.05), (1, 0.05, 1))
        best = max(correlation(np.log(features @ mixture + NORM_EPSILON), recorded) for mixture in mixtures)
        if best < _DOUBTFUL:
            yield Finding(
                block,
                strong=best < _LEAST_FIRST_LAYER and not self._is_pruned(block),
                text=f"{self.subject.name(block)} does not fit its batch norm: the variances that it predicts "
                f"correlate {best:.2f} with {self.subject.name(block, Part.VARIANCE)}. "
                f"Its filters were probably shuffled. {_ORIGINAL}",
            )

    def _mean_output(self, block: Block) -> np.ndarray:
        kernel, bias = block.folded(self.subject.model.weights)
        return summed_kernel(kernel, block.conv.groups, self.inputs[block.name].mean) + bias

    def _heads(self) -> Iterator[Finding]:
        for head in self.network.heads:
            means = np.full(head.layer.width, np.nan)
            blocks = self.network.by_head_block(head, means)
            for block, share in blocks:
                # What follows a batch norm says nothing of the kernel before it.
                share[:] = np.nan if block.norm else self._mean_output(block)
            if mismatch := head.layer.mismatch(means):
                block = blocks[0][0]
                yield Finding(
                    block,
                    strong=mismatch.strong,
                    text=f"{self.subject.name(block)} does not look like a trained head: {mismatch.text}. "
                    f"Its filters were probably shuffled. {_ORIGINAL}",
                )

    def _mean_error(self, block: Block, inputs: Moments) -> float:
        predicted = summed_kernel(self.subject.array(block, Part.KERNEL), block.conv.groups, inputs.mean)
        variance = np.abs(self.subject.array(block, Part.VARIANCE)) + NORM_EPSILON
        return float(np.median((predicted - self._running_mean(block)) ** 2 / variance))

    def _exchanged_scales(self) -> Iterator[Finding]:
        """Try exchanging back each scale and offset that look like each other: scales are mostly the larger."""
        for block in self.network.live_blocks:
            if not block.norm:
                continue
            scale = self.subject.array(block, Part.SCALE)
            offset = self.subject.array(block, Part.OFFSET)
            if np.mean(offset > scale) <= 0.5 or np.mean(offset > 0) < np.mean(scale > 0):
                continue
            repaired = input_moments(self.network, with_scale_and_offset_exchanged(self.subject.model, block).weights)
            readers = [
                one
                for one in self.agreements
                if not np.array_equal(repaired[one.name].mean, self.inputs[one.name].mean)
            ]
            before = sum(self._mean_error(reader, self.inputs[reader.name]) for reader in readers)
            after = sum(self._mean_error(reader, repaired[reader.name]) for reader in readers)
            names = f"{self.subject.name(block, Part.SCALE)} and {self.subject.name(block, Part.OFFSET)}"
            if before > _EXCHANGE_GAIN * after:
                evidence = (
                    f"exchanged back, they predict the next layer's means {before / max(after, 1e-9):.0f} times better"
                )
            elif (offset > 0).all() and (offset > scale).all() and np.mean(scale < 0) > 0.1 and before >= after:
                evidence = "every offset is positive and above its scale, and many scales are negative"
            else:
                continue
            yield Finding(block, strong=True, text=f"{names} were probably exchanged: {evidence}. {_ORIGINAL}")

    def findings(self) -> list[Finding]:
        return [*self._exchanged_scales(), *self._first_layer(), *self._mismatches(), *self._heads()]
