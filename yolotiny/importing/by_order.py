"""Recover the names of a nameless file, whose records stand in the plain string order of the lost names."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product

import numpy as np

from yolotiny.formats.checkpoint import COPY_AGAIN, Checkpoint, MisfitError, Reading, Tensor
from yolotiny.importing.coherence import settle
from yolotiny.importing.fitting import Fit, Numbering, could_be_kernel, fit, numberings
from yolotiny.model.cfg import BUILT_INS, built_in
from yolotiny.model.layers import Block, Shape
from yolotiny.model.network import Network

# Stock optimizers keep up to three tensors of a parameter's shape: none for SGD, three for RMSProp.
_STATE_COUNTS = range(4)
_MOST_READINGS = 4096
_CONV_PARTS = ("bias", "kernel")
_NORM_PARTS = ("offset", "scale", "mean", "variance")
_ADVICE = "Names would settle it: save the checkpoint as a folder (no `filename`), as .pdparams, or with its graph."

# Where each tensor lies, and which blocks are followed by optimizer state.
_Placement = tuple[dict[str, int], frozenset[str]]
_Accepts = Callable[[Block, dict[str, Tensor]], bool]


def _slots(block: Block, parts: Sequence[str], states: int) -> list[str]:
    """The part that each of a block's records has the shape of. Running statistics have no optimizer state."""
    present = [part for part in parts if part in block.names]
    return [part for part in present for _ in range(1 if part in ("mean", "variance") else 1 + states)]


def _placements(
    body: Sequence[Tensor], span: range, blocks: Sequence[Block], parts: Sequence[str], states: int, accepts: _Accepts
) -> Iterator[_Placement]:
    """Every way to lay `blocks` exactly over `span`, each of them trained or frozen."""
    arrivals: list[dict[int, list[tuple[int, dict[str, int], bool]]]] = [{span.start: []}]
    for block in blocks:
        reached: dict[int, list[tuple[int, dict[str, int], bool]]] = {}
        for start, count in product(arrivals[-1], {0, states}):
            slots = _slots(block, parts, count)
            if start + len(slots) > span.stop:
                continue
            places = {part: start + slots.index(part) for part in slots}
            alike = all(body[start + i].shape == body[places[part]].shape for i, part in enumerate(slots))
            if alike and accepts(block, {part: body[place] for part, place in places.items()}):
                named = {block.names[part]: place for part, place in places.items()}
                reached.setdefault(start + len(slots), []).append((start, named, count > 0))
        if not reached:
            return
        arrivals.append(reached)
    pending: list[tuple[int, int, _Placement]] = [(len(blocks), span.stop, ({}, frozenset()))]
    while pending:
        level, end, (found, trained) = pending.pop()
        if level == 0 and end == span.start:
            yield found, trained
        for start, named, has_state in arrivals[level].get(end, ()):
            pending.append(
                (level - 1, start, (found | named, trained | {blocks[level - 1].name} if has_state else trained))
            )


def _orders(numbers: Sequence[tuple[Block, int]], *, late: bool) -> list[tuple[Block, ...]]:
    """String order depends on where the layer counter stood: 9 sorts after 10, but 19 before 20."""
    offsets = range(1, 101) if late else (0,)
    orders = (sorted(numbers, key=lambda entry: f"{entry[1] + offset}.") for offset in offsets)
    return list(
        {tuple(block.name for block, _ in order): tuple(block for block, _ in order) for order in orders}.values()
    )


def _accepts_conv(template: Network, block: Block, part: dict[str, Tensor]) -> bool:
    shape = part["kernel"].shape
    return could_be_kernel(template, block, shape) and ("bias" not in part or part["bias"].shape == shape[:1])


def _accepts_norm(network: Network, block: Block, part: dict[str, Tensor]) -> bool:
    return all(tensor.shape == (network.widths[block.index],) for tensor in part.values())


def _looks_like_norm(network: Network, block: Block, part: dict[str, Tensor]) -> bool:
    variance = part["variance"].array.real
    scale = part["scale"].array.real
    return _accepts_norm(network, block, part) and bool(
        variance.min() >= 0 < variance.max() and np.mean(scale > 0) >= 0.5
    )


def _is_optimizer_state(rest: Sequence[Tensor], reading: Reading) -> bool:
    """Paddle 1.3 kept the state apart from the parameters: the same number of copies of each trained shape."""
    have = Counter(tensor.shape for name, tensor in reading.items() if not name.endswith(("w_1", "w_2")))
    extra = Counter(tensor.shape for tensor in rest)
    return any(all(n % k == 0 and n <= k * have[shape] for shape, n in extra.items()) for k in _STATE_COUNTS[1:])


def _layouts(body: Sequence[Tensor], numbering: Numbering) -> Iterator[tuple[range, int]]:
    """The stretch that holds the parameters, and the number of state tensors after each."""
    bare = sum(len(block.names) for block, _, _ in numbering)
    if len(body) >= bare:
        yield range(bare), 0
    if len(body) > bare:
        yield from ((range(len(body)), states) for states in _STATE_COUNTS[1:])
        # Paddle 1.3's Adadelta state, `_avg_squared_*`, sorts before the parameters.
        if all(tensor.array.real.min() >= 0 for tensor in body[: len(body) - bare]):
            yield range(len(body) - bare, len(body)), 0


def _readings(
    template: Network, body: Sequence[Tensor], numbering: Numbering, late: bool
) -> Iterator[tuple[Fit, bool]]:
    """Yield each reading, and whether every batch norm in it was trained exactly when its convolution was."""
    conv_orders = _orders([(block, number) for block, number, _ in numbering], late=late)
    norm_orders = _orders([(block, number) for block, _, number in numbering if block.norm], late=late)
    norm_names = {block.name for block, _, _ in numbering if block.norm}
    for (span, states), convs in product(_layouts(body, numbering), conv_orders):
        first_kernel = next((place for place in span if len(body[place].shape) == 4), span.stop)
        for start in {first_kernel} if convs[0].norm else {first_kernel - 1, first_kernel - 1 - states}:
            conv_span = range(max(start, span.start), span.stop)
            norm_span = range(span.start, start)
            found = _placements(body, conv_span, convs, _CONV_PARTS, states, partial(_accepts_conv, template))
            for conv_places, trained in islice(found, _MOST_READINGS):
                sized = fit(template, {name: body[place] for name, place in conv_places.items()})
                for norms in () if sized.misshapen else norm_orders:
                    options, plausible = (
                        list(islice(_placements(body, norm_span, norms, _NORM_PARTS, states, test), _MOST_READINGS))
                        for test in (partial(_accepts_norm, sized.network), partial(_looks_like_norm, sized.network))
                    )
                    for norm_places, norms_trained in plausible or options:
                        reading = sized.reading | {name: body[place] for name, place in norm_places.items()}
                        if _is_optimizer_state([*body[: span.start], *body[span.stop :]], reading):
                            yield Fit(sized.network, reading, [], []), norms_trained == trained & norm_names


def name_by_order(template: Network, checkpoint: Checkpoint) -> Fit:
    # Step counters, learning rates and Adam's powers are single numbers, wherever they sort.
    body = [tensor for tensor in checkpoint.tensors if tensor.array.size > 1]
    fits: dict[tuple[int, ...], Fit] = {}
    in_step = []
    for late, numbering in product((False, True), numberings(template)):
        for found, agrees in _readings(template, body, numbering, late):
            key = tuple(id(found.reading[name]) for name in template.shapes())
            if key not in fits:
                fits[key] = found
                in_step += [found] * (agrees and not late)
            if len(fits) >= _MOST_READINGS:
                raise MisfitError(f"{checkpoint.path} is ambiguous: it has thousands of readings. {_ADVICE}")
    if fits:
        return settle(list(fits.values()), in_step, checkpoint.path, _ADVICE)
    raise _explain(template, checkpoint, body)


def _explain(template: Network, checkpoint: Checkpoint, body: Sequence[Tensor]) -> MisfitError:
    path = checkpoint.path
    kernels = [tensor.shape for tensor in body if len(tensor.shape) == 4]
    if kernels and len(set(kernels)) < len(template.live_blocks) and not _has_head(body) and _is_closed(body):
        return MisfitError(
            f"{path} is a backbone only: it holds convolutions and batch norms but no detection heads. "
            "Use a detector's checkpoint.",
            len(body),
        )
    known, missing = names_so_far([tensor.shape for tensor in checkpoint.tensors], template)
    if missing:
        return MisfitError(
            f"{path} is truncated after {len(checkpoint.tensors)} whole tensors. As {template.name} it is missing "
            f"{', '.join(missing)}. {COPY_AGAIN}",
            len(missing),
            {name: checkpoint.tensors[place] for place, name in known.items()},
        )
    return MisfitError(
        f"{path} holds {len(checkpoint.tensors)} nameless tensors, {len(kernels)} of them kernels, which do not form "
        f"{template.name} in any order that Paddle writes: tensors are missing, or it is another network. "
        f"Give its cfg with --arch. {_ADVICE}",
        1000,
    )


def _has_head(body: Sequence[Tensor]) -> bool:
    """A head's bias is the only vector that stands between kernels."""
    ranks = "".join(str(len(tensor.shape)) for tensor in body)
    return "1" in ranks.lstrip("1").partition("2")[0].rstrip("1")


def _is_closed(body: Sequence[Tensor]) -> bool:
    """Whether there is a kernel for every batch norm, as there is not in a file that was cut."""
    leading = next(place for place, tensor in enumerate(body) if len(tensor.shape) != 1)
    return leading <= 4 * sum(len(tensor.shape) == 4 for tensor in body)


def names_so_far(shapes: Sequence[Shape], template: Network | None = None) -> tuple[dict[int, str], list[str]]:
    """For messages only: the names by place in the start of a cut file, and the names that are still to come."""
    places = [place for place, shape in enumerate(shapes) if shape not in ((), (1,))]
    for network, states in product([template] if template else map(built_in, BUILT_INS), _STATE_COUNTS):
        groups = [(f"{block.norm}.", block, _NORM_PARTS) for block in network.blocks if block.norm]
        entries = [
            (key, block, part)
            for key, block, parts in sorted(
                [*groups, *((f"{b.name}.", b, _CONV_PARTS) for b in network.blocks)], key=lambda g: g[0]
            )
            for part in _slots(block, parts, states * (block in network.live_blocks))
        ]
        widths: dict[str, Shape] = {}
        known: dict[int, str] = {}
        for place, (_, block, part) in zip(places, entries, strict=False):
            shape = shapes[place]
            name = block.names[part]
            suits = could_be_kernel(network, block, shape) if part == "kernel" else len(shape) == 1
            if not suits or widths.setdefault(block.name, shape[:1]) != shape[:1]:
                break
            known[place] = f"the optimizer state of {name}" if name in known.values() else name
        else:
            if len(places) <= len(entries):
                return known, [name for name in network.shapes() if name not in known.values()]
    return {}, []
