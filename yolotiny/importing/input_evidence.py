"""What a model shows of its input without any image: the preprocessing that it does itself, and its first filters."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.importing.families import EARLY_YOLOX, YOLOX, Family
from yolotiny.network.blocks import Part, Weights
from yolotiny.network.composites.space_to_depth import SpaceToDepth
from yolotiny.network.layers import IMAGE
from yolotiny.network.network import Network
from yolotiny.network.numpy_ops import forward
from yolotiny.spec.partial_settings import PartialSettings
from yolotiny.spec.preprocessing import NORMALIZATIONS, Channels

_PIXELS = NORMALIZATIONS["none"]
_PROBE_LEVEL = 100
# A graph that makes its input this much smaller, or takes this much off it, is given pixel values.
_SHRINKING_GAIN = 0.1
_PIXEL_MEAN = 5
# Batch norm gives the first filters outputs of about unit size, so their norms fall as the input's scale rises.
# Trained detectors have up to 0.2 for pixel values, and from 0.5 to 50 for any normalisation.
_MOST_FOR_PIXELS = 0.3
_LEAST_FOR_NORMALISED = 1.0
# A YOLOX has about 11 for `imagenet`, and would have about 50 for `unit`.
_MOST_FOR_EARLY_YOLOX = 25


@dataclass(frozen=True)
class OwnSteps:
    """What a graph does to a pixel's colour on the way to its first filters."""

    gain: float = 1.0
    # What it subtracts from each channel of its input, in that input's unit.
    means: tuple[float, ...] = (0.0,)
    reverses: bool = False

    @classmethod
    def probed(cls, run: Callable[[np.ndarray], np.ndarray], planes: int) -> "OwnSteps":
        """Find out from flat colours. `run` turns [N, planes] into what the filters see of each, [N, channels]."""
        black, *lit = run(np.float32(_PROBE_LEVEL) * np.eye(planes + 1, planes, -1, np.float32))
        # [input channels, output channels]. A Focus layer lists each channel several times.
        gains = (np.array(lit) - black) / _PROBE_LEVEL
        reached = np.abs(gains).argmax(1)
        own = gains[range(planes), reached]
        if not (np.isfinite(gains).all() and own.all()):
            return cls()
        return cls(float(np.abs(own).mean()), tuple((-black[reached] / own).tolist()), bool(reached[0] > reached[-1]))

    @property
    def normalises(self) -> bool:
        return not np.allclose([self.gain - 1, *self.means], 0, atol=1e-3)

    @property
    def order_of_means(self) -> Channels | None:
        """The input's channel order, if the means are ImageNet's, in which red is the highest and blue the lowest."""
        imagenet = np.array(NORMALIZATIONS["imagenet"].mean)
        for order, known in ((Channels.RGB, imagenet), (Channels.BGR, imagenet[::-1])):
            if len(self.means) == 3 and any(np.allclose(self.means, known / unit, rtol=0.02) for unit in (1, 255)):
                return order
        return None


@dataclass(frozen=True)
class InputEvidence:
    """All that a model shows of its input."""

    steps: OwnSteps
    # The size of its first filters, with their batch norm folded in. None where that says nothing.
    filter_norm: float | None

    @property
    def _has_filters_for_pixels(self) -> bool:
        return self.filter_norm is not None and self.filter_norm * self.steps.gain < _MOST_FOR_PIXELS

    def _channels(self, default: Channels) -> Channels | None:
        other = Channels.BGR if default is Channels.RGB else Channels.RGB
        return self.steps.order_of_means or (other if self.steps.reverses else None)

    def against(self, defaults: PartialSettings, family: Family | None) -> tuple[PartialSettings, bool]:
        """Return what the evidence shows of the input, and whether the normalisation is then still a plain guess."""
        assert defaults.normalize and defaults.channels
        steps = self.steps
        shown = PartialSettings(channels=self._channels(defaults.channels))
        if steps.normalises:
            takes_pixels = steps.gain < _SHRINKING_GAIN or max(steps.means) > _PIXEL_MEAN
            scale = _PIXELS if takes_pixels or self._has_filters_for_pixels else NORMALIZATIONS["unit"]
            return replace(shown, normalize=scale), False
        varies = bool(family and family.varies)
        if defaults.normalize != _PIXELS and self._has_filters_for_pixels:
            # A division that was folded into the filters shows here, but a mean that is left to the user does not.
            return replace(shown, normalize=_PIXELS), varies or any(defaults.normalize.mean)
        if defaults.normalize == _PIXELS and (self.filter_norm or 0) > _LEAST_FOR_NORMALISED:
            if family == YOLOX and not steps.reverses and (self.filter_norm or 0) < _MOST_FOR_EARLY_YOLOX:
                return EARLY_YOLOX, False
            return replace(shown, normalize=NORMALIZATIONS["unit"]), True
        return shown, varies


def filter_norm(kernel: np.ndarray) -> float | None:
    """Return the norm of a kernel's stronger filters. Half of a trained layer's may be dead."""
    norm = float(np.quantile(np.linalg.norm(kernel.reshape(len(kernel), -1).astype(float), axis=1), 0.75))
    return norm if 0 < norm < np.inf else None


def network_evidence(network: Network, weights: Weights, *, is_folded: bool) -> InputEvidence:
    """Read a network's first layers. `is_folded` says that a convolution without a batch norm once had one."""
    planes = network.planes
    first = next(block for block in network.live_blocks if block.conv.size > 1 or block.conv.filters > planes)
    (source,) = first.conv.sources
    if source != IMAGE and isinstance(network.layers[source], SpaceToDepth):
        (source,) = network.layers[source].sources

    def run(colours: np.ndarray) -> np.ndarray:
        images = np.tile(colours[:, :, None, None], (2 * network.size_step,) * 2)
        return forward(network, weights, images, [source])[0][..., 0, 0]

    # An untrained batch norm remembers nothing.
    is_trained = (first.parts(weights)[Part.VARIANCE] != 1).any() if first.norm else is_folded
    norm = filter_norm(first.folded(weights)[0]) if is_trained else None
    return InputEvidence(OwnSteps() if source == IMAGE else OwnSteps.probed(run, planes), norm)
