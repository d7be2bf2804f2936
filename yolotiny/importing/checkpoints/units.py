"""Group tensors under a user's own names into convolutions, each with its batch norm."""

import re
from dataclasses import dataclass

from yolotiny.formats.checkpoint import Tensor
from yolotiny.network.blocks import NORM_PARTS, Part

_LEAVES = {
    **dict.fromkeys(("weight", "weights", "kernel", "w", "w_0", "scale", "gamma"), Part.SCALE),
    **dict.fromkeys(("bias", "biases", "b", "b_0", "offset", "beta"), Part.OFFSET),
    **dict.fromkeys(("mean", "_mean", "running_mean", "moving_mean", "w_1"), Part.MEAN),
    **dict.fromkeys(("variance", "_variance", "var", "running_var", "moving_variance", "w_2"), Part.VARIANCE),
}
_LEAF = re.compile(rf"(.*?)[._/]({'|'.join(_LEAVES)})")
_KIND_WORDS = re.compile(r"(conv|batch_?norm|bn|norm)(2d)?")
_MAX_MODULES = 2000

Module = dict[Part, Tensor]


@dataclass(frozen=True, eq=False)
class Unit:
    """A convolution and its batch norm, under the user's name."""

    name: str
    parts: Module

    @property
    def has_norm(self) -> bool:
        return bool(self.parts.keys() - {Part.KERNEL, Part.BIAS})

    @property
    def filters(self) -> int:
        return self.parts[Part.KERNEL].shape[0]

    @property
    def family(self) -> tuple[str, bool]:
        """What it shares with the units whose names differ only in their numbers."""
        return re.sub(r"\d+", "#", self.name), self.has_norm


def natural(name: str) -> list[str]:
    """Return a sorting key under which 9 comes before 10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _bare(name: str) -> tuple[str, ...]:
    """Drop the words for a layer's kind, so that `stage2.conv1` and `stage2.bn1` come out the same."""
    return tuple(re.findall(r"[a-z]+|\d+", _KIND_WORDS.sub(" ", name.lower())))


def _modules(tensors: dict[str, Tensor], ordered: bool) -> dict[str, Module]:
    """Group tensors by their names without the last part. Fully connected layers are left out."""
    modules: dict[str, Module] = {}
    dense = set()
    for name, tensor in tensors.items():
        if (match := _LEAF.fullmatch(name)) and len(tensor.shape) in (1, 4):
            modules.setdefault(match[1], {})[Part.KERNEL if len(tensor.shape) == 4 else _LEAVES[match[2]]] = tensor
        elif match:
            dense.add(match[1])
    names = [name for name in (modules if ordered else sorted(modules, key=natural)) if name not in dense]
    return {name: modules[name] for name in names[:_MAX_MODULES]}


def _tails(norm: str, conv: str) -> tuple[str, str]:
    """Return how the names of a batch norm and its convolution differ, such as `bn` against `conv`."""
    shared = next((place for place, (a, b) in enumerate(zip(norm, conv, strict=False)) if a != b), 0)
    return norm[shared:], conv[shared:]


def _lacking(modules: dict[str, Module], partners: dict[str, str]) -> list[str]:
    """Name the tensors that incomplete layers lack, as the file would have named them. `partners` maps norm to conv."""
    leaf = {
        part: str(tensor.name).removeprefix(name) for name, parts in modules.items() for part, tensor in parts.items()
    }
    kernel = leaf.get(Part.KERNEL, ".weight")
    found = []
    tails = {_tails(norm, conv) for norm, conv in partners.items()}
    for name, parts in modules.items():
        if parts.keys() - {Part.KERNEL, Part.OFFSET}:
            found += [name + leaf.get(part, f".{part}") for part in NORM_PARTS if part not in parts]
        if parts.keys() == {Part.OFFSET} and name not in partners:
            found.append(name + kernel)
        elif Part.KERNEL not in parts and name not in partners:
            likely = (name.removesuffix(norm) + conv + kernel for norm, conv in sorted(tails) if name.endswith(norm))
            found.append(next(likely, f"the convolution of {name}"))
        elif parts.keys() == {Part.KERNEL} and name not in partners.values():
            found.append(f"{name}{leaf.get(Part.OFFSET, '.bias')} (or its batch norm)")
    return found


def find_units(tensors: dict[str, Tensor], ordered: bool) -> tuple[list[Unit], list[str]]:
    """Return the units, and the names of the tensors that would complete them."""
    modules = _modules(tensors, ordered)
    units = {name: Unit(name, dict(parts)) for name, parts in modules.items() if Part.KERNEL in parts}
    by_bare: dict[tuple[str, ...], list[Unit]] = {}
    for unit in units.values():
        by_bare.setdefault(_bare(unit.name), []).append(unit)
        if unit.parts.keys() == {Part.KERNEL, Part.OFFSET}:
            unit.parts[Part.BIAS] = unit.parts.pop(Part.OFFSET)
    partners = {}
    for before, name in zip([None, *modules], modules, strict=False):
        if name not in units:
            width = next(iter(modules[name].values())).shape
            twins = by_bare.get(_bare(name), [])
            for unit in (twins if len(twins) == 1 else []) + ([units[before]] if before in units else []):
                if not unit.has_norm and (unit.filters,) == width:
                    unit.parts.update(modules[name])
                    partners[name] = unit.name
                    break
    return list(units.values()), _lacking(modules, partners)
