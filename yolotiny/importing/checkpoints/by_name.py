"""Match named tensors to a network: by Paddle's own numbers, or by the shapes and structure of a user's names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from yolotiny.errors import some
from yolotiny.formats.checkpoint import Checkpoint, MismatchError, Tensor, TensorMapping
from yolotiny.importing.checkpoints.coherence import settle
from yolotiny.importing.checkpoints.sizing import Fit, Numbering, could_be_kernel, fit, numberings
from yolotiny.importing.checkpoints.units import Unit, find_units, natural
from yolotiny.network.blocks import NORM_PARTS, Block, Part
from yolotiny.network.layers import IMAGE, Conv, Route
from yolotiny.network.network import Network

_NUMBERED = re.compile(r"(?P<prefix>.*?)(?P<kind>conv2d|batch_norm)(?:2d)?_(?P<number>\d{1,9})\.(?P<suffix>[wb]_\d)")
_MAX_STEPS = 50_000
_ADVICE = "Number the layers in their names, in the network's order, or give the frozen model, whose graph settles it."


_Stored = dict[tuple[str, int, str], Tensor]


def _counter_starts(stored: _Stored, kind: str) -> list[int]:
    """List where a layer counter may have stood: at 0, or at or just before the lowest number that is stored."""
    lowest = min((number for other, number, _ in stored if other == kind), default=0)
    return list(dict.fromkeys((0, lowest, max(lowest - 1, 0))))


def _read_numbered(numbering: Numbering, stored: _Stored, conv_start: int, norm_start: int) -> TensorMapping:
    mapping = {}
    for block, conv_number, norm_number in numbering:
        for part, name in block.names.items():
            suffix = name.rpartition(".")[2]
            if part in NORM_PARTS:
                key = "batch_norm", norm_start + norm_number, suffix
            else:
                key = "conv2d", conv_start + conv_number, suffix
            if key in stored:
                mapping[name] = stored[key]
    return mapping


def name_by_number(template: Network, tensors: dict[str, Tensor]) -> Fit | None:
    """Read names like conv2d_7.w_0, whose counters may start late. None if the names are not of that kind."""
    matches = [(match, tensor) for name, tensor in tensors.items() if (match := _NUMBERED.fullmatch(name))]
    stored = {(match["kind"], int(match["number"]), match["suffix"]): tensor for match, tensor in matches}
    prefixes = {match["prefix"] for match, _ in matches}
    if 2 * len(matches) <= len(tensors) or len(stored) < len(matches) or len(prefixes) > 1:
        return None
    ways = product(numberings(template), _counter_starts(stored, "conv2d"), _counter_starts(stored, "batch_norm"))
    fits = [fit(template, _read_numbered(numbering, stored, conv, norm)) for numbering, conv, norm in ways]
    return min(fits, key=lambda one: one.faults + len(stored) - len(one.mapping))


class _TooManyWaysError(Exception):
    """The search for an assignment was given up."""


def _feeders(network: Network, index: int) -> list[int]:
    """List the convolutions whose channels, joined, make up a built-in's layer."""
    if index == IMAGE or isinstance(network.layers[index], Conv):
        return [index]
    layer = network.layers[index]
    sources = layer.sources if isinstance(layer, Route) else layer.sources[:1]
    return [feeder for source in sources for feeder in _feeders(network, source)]


def _suits(template: Network, block: Block, unit: Unit, widths: dict[int, int]) -> bool:
    """Say whether a unit could be this block, given the widths of the blocks before it."""
    shape = unit.parts[Part.KERNEL].shape
    if unit.has_norm != bool(block.norm) or not could_be_kernel(template, block, shape):
        return False
    feeders = _feeders(template, block.conv.sources[0]) if template.built_in else []
    known = feeders and all(feeder in widths for feeder in feeders)
    return not known or shape[0 if block.conv.groups > 1 else 1] == sum(widths[feeder] for feeder in feeders)


def _assignments(template: Network, blocks: Sequence[Block], queues: list[list[Unit]]) -> Iterator[list[Unit]]:
    """Yield every way to give each block a unit of its shape, taking units from the front of the queues."""
    pending: list[tuple[list[Unit], list[int]]] = [([], [0] * len(queues))]
    for _ in range(_MAX_STEPS // len(queues)):
        if not pending:
            return
        chosen, taken = pending.pop()
        if len(chosen) == len(blocks):
            yield chosen
            continue
        widths = {block.index: unit.filters for block, unit in zip(blocks, chosen, strict=False)}
        widths[IMAGE] = template.planes
        for number, (queue, place) in enumerate(zip(queues, taken, strict=True)):
            if place < len(queue) and _suits(template, blocks[len(chosen)], queue[place], widths):
                pending.append(([*chosen, queue[place]], [*taken[:number], place + 1, *taken[number + 1 :]]))
    if pending:
        raise _TooManyWaysError


def _mapping(pairs: Iterator[tuple[Block, Unit]]) -> TensorMapping:
    return {
        block.names[part]: tensor for block, unit in pairs for part, tensor in unit.parts.items() if part in block.names
    }


def _aligned(template: Network, units: list[Unit]) -> Iterator[tuple[Block, Unit]]:
    """Pair off what can be paired, in order, so that the rest can be named as missing."""
    left = list(units)
    widths = {IMAGE: template.planes}
    for block in template.blocks:
        if unit := next((unit for unit in left if _suits(template, block, unit, widths)), None):
            left.remove(unit)
            widths[block.index] = unit.filters
            yield block, unit


def _layouts(template: Network, count: int) -> list[tuple[Block, ...]]:
    """List the blocks that `count` units may be: all, all but the heads, or the first few; with unread ones or not."""
    heads = template.head_blocks
    whole = [template.blocks, template.live_blocks]
    headless = [tuple(block for block in blocks if block not in heads) for blocks in whole]
    starts = [blocks[:count] for blocks in whole]
    return [blocks for blocks in (*whole, *headless, *starts) if len(blocks) == count > 0]


def name_by_structure(template: Network, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> tuple[Fit, bool]:
    """Match a user's own names by shape along the network.

    Returns the mapping, and whether it is certain. An uncertain one serves only to word the refusal.
    """
    units, lacking = find_units(tensors, checkpoint.ordered)
    if lacking:
        raise MismatchError(
            f"{checkpoint.path} is missing tensors: {', '.join(lacking)}. Use a complete checkpoint.",
            len(lacking),
            _mapping(_aligned(template, units)),
        )
    tops = {unit.name.partition(".")[0] for unit in units}
    if len(tops) > 1 and len(units) in (len(tops) * len(template.blocks), len(tops) * len(template.live_blocks)):
        raise MismatchError(
            f"{checkpoint.path} is ambiguous: it holds {len(tops)} whole networks, under {some(sorted(tops))}. "
            f"Pick one first: yolotiny convert {checkpoint.path} --select {min(tops)}. --out one.pdparams"
        )
    families: dict[tuple[str, bool], list[Unit]] = {}
    for unit in sorted(units, key=lambda unit: natural(unit.name)):
        families.setdefault(unit.family, []).append(unit)
    layouts = _layouts(template, len(units))
    # Numbered names are first trusted to count upward; only if that fits no way are they tried in any order.
    for blocks, queues in product(layouts, (list(families.values()), [[unit] for unit in units])):
        try:
            found = list(_assignments(template, blocks, queues))
        except _TooManyWaysError:
            if checkpoint.ordered and (found := list(_assignments(template, blocks, [units]))):
                return fit(template, _mapping(zip(blocks, found[0], strict=True))), True
            raise MismatchError(
                f"{checkpoint.path} is ambiguous: too many of its layers look alike. {_ADVICE}"
            ) from None
        fits = [fit(template, _mapping(zip(blocks, chosen, strict=True))) for chosen in found]
        sound = [(one, chosen) for one, chosen in zip(fits, found, strict=True) if not one.misshapen]
        if sound:
            in_order = [one for one, chosen in sound if checkpoint.ordered and chosen == units]
            return settle([one for one, _ in sound], in_order, checkpoint.path, _ADVICE), True
    # Widths that were guessed around a gap would only mislead.
    return replace(fit(template, _mapping(_aligned(template, units))), misshapen=[]), False
