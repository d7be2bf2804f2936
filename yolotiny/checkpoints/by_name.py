"""Match named tensors to a network: by Paddle's own numbers, or by the shapes and structure of a user's names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from yolotiny.checkpoints.checkpoint import Checkpoint, MisfitError, Reading, Tensor
from yolotiny.checkpoints.coherence import settle
from yolotiny.checkpoints.fitting import Fit, could_be_kernel, fit, numberings
from yolotiny.errors import some
from yolotiny.network.layers import IMAGE, Block, Conv
from yolotiny.network.network import Network

_NUMBERED = re.compile(r"(?P<prefix>.*?)(?P<kind>conv2d|batch_norm)(?:2d)?_(?P<number>\d{1,9})\.(?P<suffix>[wb]_\d)")
_LEAVES = {
    **dict.fromkeys(("weight", "weights", "kernel", "w", "w_0", "scale", "gamma"), "scale"),
    **dict.fromkeys(("bias", "biases", "b", "b_0", "offset", "beta"), "offset"),
    **dict.fromkeys(("mean", "_mean", "running_mean", "moving_mean", "w_1"), "mean"),
    **dict.fromkeys(("variance", "_variance", "var", "running_var", "moving_variance", "w_2"), "variance"),
}
_LEAF = re.compile(rf"(.*?)[._/]({'|'.join(_LEAVES)})")
_KIND_WORDS = re.compile(r"(conv|batch_?norm|bn|norm)(2d)?")
_MAX_UNITS, _MAX_STEPS = 1000, 50_000
_ADVICE = "Number the layers in their names, in the network's order, or give the frozen model, whose graph settles it."


def name_by_number(template: Network, tensors: dict[str, Tensor]) -> Fit | None:
    """For names like conv2d_7.w_0, whose counters may start late. None if the names are not of that kind."""
    matches = [(match, tensor) for name, tensor in tensors.items() if (match := _NUMBERED.fullmatch(name))]
    stored = {(match["kind"], int(match["number"]), match["suffix"]): tensor for match, tensor in matches}
    if 2 * len(matches) <= len(tensors) or len(stored) < len(matches) or len({m["prefix"] for m, _ in matches}) > 1:
        return None
    starts = [
        dict.fromkeys((0, lowest, max(lowest - 1, 0)))
        for lowest in (min((n for k, n, _ in stored if k == kind), default=0) for kind in ("conv2d", "batch_norm"))
    ]
    fits = []
    for numbering, conv_start, norm_start in product(numberings(template), *starts):
        reading: Reading = {}
        for block, conv, norm in numbering:
            for name in block.shapes:
                kind, number = (
                    ("conv2d", conv + conv_start) if name.startswith("conv") else ("batch_norm", norm + norm_start)
                )
                if (tensor := stored.get((kind, number, name[-3:]))) is not None:
                    reading[name] = tensor
        fits.append(fit(template, reading))
    return min(fits, key=lambda one: one.faults + len(stored) - len(one.reading))


@dataclass(frozen=True, eq=False)
class _Unit:
    """A convolution and its batch norm, under the user's name."""

    name: str
    parts: dict[str, Tensor]

    @property
    def has_norm(self) -> bool:
        return bool(self.parts.keys() - {"kernel", "bias"})

    @property
    def family(self) -> tuple[str, bool]:
        return re.sub(r"\d+", "#", self.name), self.has_norm


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _bare(name: str) -> tuple[str, ...]:
    """`stage2.conv1` and `stage2.bn1` are the same without the words for their kinds."""
    return tuple(re.findall(r"[a-z]+|\d+", _KIND_WORDS.sub(" ", name.lower())))


def _units(tensors: dict[str, Tensor], ordered: bool) -> list[_Unit]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if (match := _LEAF.fullmatch(name)) and len(tensor.shape) in (1, 4):
            modules.setdefault(match[1], {})["kernel" if len(tensor.shape) == 4 else _LEAVES[match[2]]] = tensor
    names = (list(modules) if ordered else sorted(modules, key=_natural))[: 2 * _MAX_UNITS]
    units = {name: _Unit(name, modules[name]) for name in names if "kernel" in modules[name]}
    by_bare: dict[tuple[str, ...], list[_Unit]] = {}
    for unit in units.values():
        by_bare.setdefault(_bare(unit.name), []).append(unit)
        if unit.parts.keys() == {"kernel", "offset"}:
            unit.parts["bias"] = unit.parts.pop("offset")
    for before, name in zip([None, *names], names, strict=False):
        if name not in units:
            width = next(iter(modules[name].values())).shape
            twins = by_bare.get(_bare(name), [])
            for unit in (twins if len(twins) == 1 else []) + ([units[before]] if before in units else []):
                if not unit.has_norm and unit.parts["kernel"].shape[:1] == width:
                    unit.parts.update(modules[name])
                    break
    return list(units.values())


def _feeders(network: Network, index: int) -> list[int]:
    """The convolutions whose channels, joined, make up a built-in's layer."""
    if index == IMAGE or isinstance(network.layers[index], Conv):
        return [index]
    return [feeder for source in network.layers[index].sources for feeder in _feeders(network, source)]


def _suits(template: Network, block: Block, unit: _Unit, widths: dict[int, int]) -> bool:
    shape = unit.parts["kernel"].shape
    if unit.has_norm != bool(block.norm) or not could_be_kernel(template, block, shape):
        return False
    feeders = _feeders(template, block.conv.sources[0]) if template.built_in else []
    known = feeders and all(feeder in widths for feeder in feeders)
    return not known or shape[0 if block.conv.groups > 1 else 1] == sum(widths[feeder] for feeder in feeders)


def _assignments(template: Network, blocks: Sequence[Block], queues: list[list[_Unit]]) -> Iterator[list[_Unit]]:
    """Every way to give each block a unit of its shape, taking units from the front of the queues."""
    pending: list[tuple[list[_Unit], list[int]]] = [([], [0] * len(queues))]
    for _ in range(_MAX_STEPS // len(queues)):
        if not pending:
            return
        chosen, taken = pending.pop()
        if len(chosen) == len(blocks):
            yield chosen
            continue
        widths = {IMAGE: template.planes} | {
            b.index: u.parts["kernel"].shape[0] for b, u in zip(blocks, chosen, strict=False)
        }
        for number, (queue, place) in enumerate(zip(queues, taken, strict=True)):
            if place < len(queue) and _suits(template, blocks[len(chosen)], queue[place], widths):
                pending.append(([*chosen, queue[place]], [*taken[:number], place + 1, *taken[number + 1 :]]))
    if pending:
        raise MisfitError("")


def _reading(pairs: Iterator[tuple[Block, _Unit]]) -> Reading:
    return {
        block.names[part]: tensor for block, unit in pairs for part, tensor in unit.parts.items() if part in block.names
    }


def _aligned(template: Network, units: list[_Unit]) -> Iterator[tuple[Block, _Unit]]:
    """Pair off what can be paired, in order, so that the rest can be named as missing."""
    left, widths = list(units), {IMAGE: template.planes}
    for block in template.blocks:
        if unit := next((unit for unit in left if _suits(template, block, unit, widths)), None):
            left.remove(unit)
            widths[block.index] = unit.parts["kernel"].shape[0]
            yield block, unit


def name_by_structure(template: Network, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> tuple[Fit, bool]:
    """Return the reading, and whether it is certain. An uncertain one serves only to word the refusal."""
    units = _units(tensors, checkpoint.ordered)
    tops = {unit.name.partition(".")[0] for unit in units}
    if len(tops) > 1 and len(units) in (len(tops) * len(template.blocks), len(tops) * len(template.live_blocks)):
        raise MisfitError(
            f"{checkpoint.path} is ambiguous: it holds {len(tops)} whole networks, under {some(sorted(tops))}. "
            f"Pick one first: yolotiny convert {checkpoint.path} --select {min(tops)}. --out one.pdparams"
        )
    families: dict[tuple[str, bool], list[_Unit]] = {}
    for unit in sorted(units, key=lambda unit: _natural(unit.name)):
        families.setdefault(unit.family, []).append(unit)
    whole = [template.blocks, template.live_blocks]
    headless = [tuple(block for block in blocks if block not in template.head_blocks) for blocks in whole]
    layouts = [blocks for blocks in (*whole, *headless, *(b[: len(units)] for b in whole)) if len(blocks) == len(units)]
    # Numbered names are first trusted to count upward; only if that fits no way are they tried in any order.
    for blocks, queues in product(layouts if units else (), (list(families.values()), [[unit] for unit in units])):
        try:
            found = list(_assignments(template, blocks, queues))
        except MisfitError:
            if checkpoint.ordered and (found := list(_assignments(template, blocks, [units]))):
                return fit(template, _reading(zip(blocks, found[0], strict=True))), True
            raise MisfitError(f"{checkpoint.path} is ambiguous: too many of its layers look alike. {_ADVICE}") from None
        fits = [fit(template, _reading(zip(blocks, chosen, strict=True))) for chosen in found]
        sound = [(one, chosen) for one, chosen in zip(fits, found, strict=True) if not one.misshapen]
        if sound:
            in_order = [one for one, chosen in sound if checkpoint.ordered and chosen == units]
            return settle([one for one, _ in sound], in_order, checkpoint.path, _ADVICE), True
    return fit(template, _reading(_aligned(template, units))), False
