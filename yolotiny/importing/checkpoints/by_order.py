"""Recover the names of a nameless file, whose records stand in the plain string order of the lost names."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product

import numpy as np

from yolotiny.arrays import Shape
from yolotiny.formats.cfg.presets import TINY_PRESETS, built_in
from yolotiny.formats.checkpoint import COPY_AGAIN, Checkpoint, MismatchError, Tensor, TensorMapping
from yolotiny.importing.checkpoints.coherence import settle
from yolotiny.importing.checkpoints.sizing import Fit, Numbering, could_be_kernel, fit, numberings
from yolotiny.network.blocks import NORM_PARTS, Block, Part
from yolotiny.network.network import Network

# Stock optimizers keep up to three tensors of a parameter's shape: none for SGD, three for RMSProp.
_STATE_COUNTS = range(4)
_MOST_MAPPINGS = 4096
_CONV_PARTS = (Part.BIAS, Part.KERNEL)
_ADVICE = "Names would settle it: save the checkpoint as a folder (no `filename`), as .pdparams, or with its graph."

# Where each tensor lies, and which blocks are followed by optimizer state.
_Placement = tuple[dict[str, int], frozenset[str]]
_Accepts = Callable[[Block, dict[Part, Tensor]], bool]


def _slots(block: Block, parts: Sequence[Part], states: int) -> list[Part]:
    """List the part that each of a block's records is shaped like. Statistics have no optimizer state."""
    present = [part for part in parts if part in block.names]
    return [part for part in present for _ in range(1 if part in (Part.MEAN, Part.VARIANCE) else 1 + states)]


def _placements(
    body: Sequence[Tensor], span: range, blocks: Sequence[Block], parts: Sequence[Part], states: int, accepts: _Accepts
) -> Iterator[_Placement]:
    """Yield every way to lay `blocks` exactly over `span`, each of them trained or frozen.

    A first pass finds where each block can end, and from where; a second follows those steps back from the end.
    """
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
    """List the string orders of numbered blocks. They depend on where the counter stood: 9 sorts after 10."""
    orders = {}
    for offset in range(1, 101) if late else (0,):
        spelled = {f"{number + offset}.": block for block, number in numbers}
        blocks = tuple(spelled[key] for key in sorted(spelled))
        orders[tuple(block.index for block in blocks)] = blocks
    return list(orders.values())


def _accepts_conv(template: Network, block: Block, part: dict[Part, Tensor]) -> bool:
    shape = part[Part.KERNEL].shape
    return could_be_kernel(template, block, shape) and (Part.BIAS not in part or part[Part.BIAS].shape == shape[:1])


def _accepts_norm(network: Network, block: Block, part: dict[Part, Tensor]) -> bool:
    return all(tensor.shape == (network.widths[block.index],) for tensor in part.values())


def _looks_like_norm(network: Network, block: Block, part: dict[Part, Tensor]) -> bool:
    variance = part[Part.VARIANCE].array.real
    scale = part[Part.SCALE].array.real
    return _accepts_norm(network, block, part) and bool(
        variance.min() > -1e-12 and variance.max() > 0 and np.mean(scale > 0) >= 0.5
    )


def _is_optimizer_state(rest: Sequence[Tensor], mapping: TensorMapping) -> bool:
    """Say whether `rest` is Paddle 1.3's optimizer state: equally many copies of each trained shape."""
    have = Counter(tensor.shape for name, tensor in mapping.items() if not name.endswith(("w_1", "w_2")))
    extra = Counter(tensor.shape for tensor in rest)
    return any(
        all(count % copies == 0 and count <= copies * have[shape] for shape, count in extra.items())
        for copies in _STATE_COUNTS[1:]
    )


def _layouts(body: Sequence[Tensor], numbering: Numbering) -> Iterator[tuple[range, int]]:
    """Yield each stretch that may hold the parameters, with the number of state tensors after each."""
    bare = sum(len(block.names) for block, _, _ in numbering)
    if len(body) >= bare:
        yield range(bare), 0
    if len(body) > bare:
        yield from ((range(len(body)), states) for states in _STATE_COUNTS[1:])
        # Paddle 1.3's Adadelta state, `_avg_squared_*`, sorts before the parameters.
        if all(tensor.array.real.min() >= 0 for tensor in body[: len(body) - bare]):
            yield range(len(body) - bare, len(body)), 0


def _norm_placements(
    network: Network, body: Sequence[Tensor], span: range, norms: Sequence[Block], states: int
) -> list[_Placement]:
    """Place the batch norms where their values look right, or failing that where their shapes do."""
    for accepts in (_looks_like_norm, _accepts_norm):
        placements = _placements(body, span, norms, NORM_PARTS, states, partial(accepts, network))
        if found := list(islice(placements, _MOST_MAPPINGS)):
            return found
    return []


def _mappings(
    template: Network, body: Sequence[Tensor], numbering: Numbering, late: bool
) -> Iterator[tuple[Fit, bool]]:
    """Yield each mapping, and whether every batch norm in it was trained exactly when its convolution was."""
    conv_orders = _orders([(block, number) for block, number, _ in numbering], late=late)
    norm_orders = _orders([(block, number) for block, _, number in numbering if block.norm], late=late)
    norm_names = {block.name for block, _, _ in numbering if block.norm}
    for (span, states), convs in product(_layouts(body, numbering), conv_orders):
        # All batch norms sort before the first convolution, whose bias sorts before its kernel.
        first_kernel = next((place for place in span if len(body[place].shape) == 4), span.stop)
        for start in {first_kernel - 1, first_kernel - 1 - states} if convs[0].conv.bias else {first_kernel}:
            conv_span = range(max(start, span.start), span.stop)
            norm_span = range(span.start, start)
            found = _placements(body, conv_span, convs, _CONV_PARTS, states, partial(_accepts_conv, template))
            for conv_places, trained in islice(found, _MOST_MAPPINGS):
                sized = fit(template, {name: body[place] for name, place in conv_places.items()})
                for norms in () if sized.misshapen else norm_orders:
                    for norm_places, norms_trained in _norm_placements(sized.network, body, norm_span, norms, states):
                        mapping = sized.mapping | {name: body[place] for name, place in norm_places.items()}
                        if _is_optimizer_state([*body[: span.start], *body[span.stop :]], mapping):
                            yield Fit(sized.network, mapping, [], []), norms_trained == trained & norm_names


def name_by_order(template: Network, checkpoint: Checkpoint) -> Fit:
    """Find the one way in which Paddle could have written this network as these tensors."""
    # Step counters, learning rates and Adam's powers are single numbers, wherever they sort.
    body = [tensor for tensor in checkpoint.tensors if tensor.array.size > 1]
    fits: dict[tuple[int, ...], Fit] = {}
    in_step = []
    for late, numbering in product((False, True), numberings(template)):
        for found, agrees in _mappings(template, body, numbering, late):
            key = tuple(id(found.mapping[name]) for name in template.shapes())
            if key not in fits:
                fits[key] = found
                if agrees and not late:
                    in_step.append(found)
            if len(fits) >= _MOST_MAPPINGS:
                raise MismatchError(
                    f"{checkpoint.path} is ambiguous: its tensors fit the network in thousands of ways. {_ADVICE}"
                )
    if fits:
        return settle(list(fits.values()), in_step, checkpoint.path, _ADVICE)
    raise _explain(template, checkpoint, body)


def _explain(template: Network, checkpoint: Checkpoint, body: Sequence[Tensor]) -> MismatchError:
    """Word why no mapping fits."""
    path = checkpoint.path
    kernels = [tensor.shape for tensor in body if len(tensor.shape) == 4]
    if kernels and len(set(kernels)) < len(template.live_blocks) and not _has_head(body) and _is_closed(body):
        return MismatchError(
            f"{path} is a backbone only: it holds convolutions and batch norms but no detection heads. "
            "Use a detector's checkpoint.",
            len(body),
        )
    known, missing = names_so_far([tensor.shape for tensor in checkpoint.tensors], template)
    if missing:
        return MismatchError(
            f"{path} is truncated after {len(checkpoint.tensors)} whole tensors. As {template.name} it is missing "
            f"{', '.join(missing)}. {COPY_AGAIN}",
            len(missing),
            {name: checkpoint.tensors[place] for place, name in known.items() if name},
        )
    return MismatchError(
        f"{path} holds {len(checkpoint.tensors)} nameless tensors, {len(kernels)} of them kernels, which do not form "
        f"{template.name} in any order that Paddle writes: tensors are missing, or it is another network. "
        f"Give its cfg with --arch. {_ADVICE}",
        1000,
    )


def _has_head(body: Sequence[Tensor]) -> bool:
    """Say whether there is a head: its bias is the only vector that stands between kernels."""
    ranks = "".join(str(len(tensor.shape)) for tensor in body)
    return "1" in ranks.lstrip("1").partition("2")[0].rstrip("1")


def _is_closed(body: Sequence[Tensor]) -> bool:
    """Say whether there is a kernel for every batch norm, as there is not in a file that was cut."""
    leading = next(place for place, tensor in enumerate(body) if len(tensor.shape) != 1)
    return leading <= 4 * sum(len(tensor.shape) == 4 for tensor in body)


def _file_order(network: Network, states: int) -> list[tuple[Block, Part]]:
    """List what each record of a whole file is shaped like."""
    groups: dict[str, tuple[Block, Sequence[Part]]] = {}
    for block in network.blocks:
        groups[f"{block.name}."] = block, _CONV_PARTS
        if block.norm:
            groups[f"{block.norm}."] = block, NORM_PARTS
    live = {block.index for block in network.live_blocks}
    return [
        (block, part)
        for block, parts in (groups[key] for key in sorted(groups))
        for part in _slots(block, parts, states if block.index in live else 0)
    ]


def names_so_far(shapes: Sequence[Shape], template: Network | None = None) -> tuple[dict[int, str | None], list[str]]:
    """Guess the names in the start of a cut file, by place, and list those still to come. For messages only.

    A place that holds optimizer state has None for its name.
    """
    places = [place for place, shape in enumerate(shapes) if shape not in ((), (1,))]
    for network, states in product([template] if template else map(built_in, TINY_PRESETS), _STATE_COUNTS):
        entries = _file_order(network, states)
        widths: dict[str, Shape] = {}
        known: dict[int, str | None] = {}
        for place, (block, part) in zip(places, entries, strict=False):
            shape = shapes[place]
            name = block.names[part]
            suits = could_be_kernel(network, block, shape) if part is Part.KERNEL else len(shape) == 1
            if not suits or widths.setdefault(block.name, shape[:1]) != shape[:1]:
                break
            known[place] = None if name in known.values() else name
        if len(known) == len(places):
            return known, [name for name in network.shapes() if name not in known.values()]
    return {}, []
