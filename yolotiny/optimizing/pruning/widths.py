"""Choose widths: give up first the channels that cost the least accuracy for the work that they save."""

from collections.abc import Mapping

import numpy as np

from yolotiny.network.activations import Mish, Swish
from yolotiny.network.blocks import Block
from yolotiny.network.network import Network
from yolotiny.optimizing.pruning.channels import Kept, Spaces
from yolotiny.optimizing.pruning.ranking import ChannelRanking

# Vector units work on 8 or 16 channels at once, so other widths cost as much as the next multiple.
_NARROW_STEP = 8
_WIDE_STEP = 16
_WIDE = 32
# Writing and reading back one value takes about as long as this many multiplications, which FLOPs do not show.
_COST_OF_A_VALUE = 30
_COST_WITH_EXPONENTIAL = 70
# Each plan does at most this share of the work of the one before.
_RUNG = 0.88


def _next_narrower(width: int) -> int:
    step = _WIDE_STEP if width > _WIDE else _NARROW_STEP
    return (width - 1) // step * step


def _value_cost(block: Block) -> int:
    return _COST_WITH_EXPONENTIAL if isinstance(block.conv.activation, Swish | Mish) else _COST_OF_A_VALUE


def work_of(network: Network, size: tuple[int, int]) -> float:
    """Estimate a network's running time, in multiplications."""
    return sum(
        network.cells(block.index, *size) * block.conv.filters * (block.window_values + _value_cost(block))
        for block in network.live_blocks
    )


class _Work:
    """The same for any widths of its spaces, without making each network."""

    def __init__(self, spaces: Spaces, size: tuple[int, int]) -> None:
        network = spaces.network
        blocks = network.live_blocks

        def counts(layers: list[int]) -> np.ndarray:
            listed = ([space for space, _ in spaces.places[layer]] for layer in layers)
            return np.array([np.bincount(one, minlength=len(spaces.widths)) for one in listed])

        self._inputs = counts([block.conv.sources[0] for block in blocks])
        self._outputs = counts([block.index for block in blocks])
        self._cells = np.array([network.cells(block.index, *size) for block in blocks])
        self._taps = np.array([block.conv.size**2 for block in blocks])
        self._groups = np.array([block.conv.groups for block in blocks])
        self._depthwise = np.array([block.depthwise for block in blocks])
        self._value_costs = np.array(list(map(_value_cost, blocks)))

    def __call__(self, widths: Mapping[int, int]) -> float:
        listed = np.array([widths[space] for space in range(len(widths))])
        inputs = np.where(self._depthwise, 1, self._inputs @ listed / self._groups)
        return float((self._cells * (self._outputs @ listed) * (inputs * self._taps + self._value_costs)).sum())


def ladder(spaces: Spaces, rankings: Mapping[int, ChannelRanking], size: tuple[int, int]) -> list[Kept]:
    """Return ever narrower plans. The first keeps everything."""
    work = _Work(spaces, size)
    widths = dict(enumerate(spaces.widths))

    def price(space: int) -> float:
        narrower = _next_narrower(widths[space])
        losses = rankings[space].losses
        return (losses[narrower] - losses[widths[space]]) / (now - work({**widths, space: narrower}))

    plans: list[Kept] = [{}]
    now = last = work(widths)
    while open_spaces := [space for space in rankings if _next_narrower(widths[space])]:
        cheapest = min(open_spaces, key=price)
        widths[cheapest] = _next_narrower(widths[cheapest])
        now = work(widths)
        if now <= _RUNG * last:
            plans.append({space: np.sort(ranking.order[: widths[space]]) for space, ranking in rankings.items()})
            last = now
    return plans
