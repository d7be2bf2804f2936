"""A checkpoint's tensors under the best names that can be had, with their roles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.arguments import checks_arguments
from yolotiny.errors import YolotinyError
from yolotiny.files.disk import PathLike
from yolotiny.formats.checkpoint import Checkpoint, MismatchError, Tensor, TensorMapping, is_optimizer_state
from yolotiny.importing.architectures import architectures_for, given_architecture
from yolotiny.importing.binding import Binding, bind_any
from yolotiny.importing.checkpoints.by_order import names_so_far
from yolotiny.importing.scanning import scan
from yolotiny.string_enum import StringEnum


class Role(StringEnum):
    """What a stored tensor is for."""

    PARAMETER = "parameter"
    STATISTIC = "statistic"
    OPTIMIZER_STATE = "optimizer state"
    UNREAD = "unread"


_STATISTICS = (".w_1", ".w_2", "mean", "variance", "_var", ".var")


@dataclass(frozen=True)
class Survey:
    """A checkpoint, and what came of trying to bind it."""

    checkpoint: Checkpoint
    binding: Binding | None
    mismatch: YolotinyError | None

    @property
    def mapping(self) -> TensorMapping:
        """The tensors that found their place in a network, even if not all did."""
        if self.binding:
            return self.binding.tensors
        return self.mismatch.partly if isinstance(self.mismatch, MismatchError) else {}

    def entries(self) -> Iterator[tuple[Tensor, Role]]:
        """Yield each tensor, named, with its role. One whose name cannot be recovered is `#` and its place."""
        checkpoint = self.checkpoint
        # A tensor that was reshaped to fit is a copy, so those with names are found by name.
        ours = {tensor.name or id(tensor): name for name, tensor in self.mapping.items()}
        unread_blocks = self.binding.network.unread_blocks if self.binding else ()
        unread = {name for block in unread_blocks for name in block.shapes}
        is_cut = checkpoint.nameless and checkpoint.problems
        guesses = names_so_far([tensor.shape for tensor in checkpoint.tensors])[0] if is_cut else {}
        digits = len(str(len(checkpoint.tensors)))
        for place, tensor in enumerate(self.mapping.values() if checkpoint.darknet else checkpoint.tensors):
            bound = ours.get(tensor.name or id(tensor))
            known = tensor.name or bound or guesses.get(place)
            name = known or f"#{place:0{digits}}"
            if is_optimizer_state(name) or (not known and (self.binding or place in guesses)):
                role = Role.OPTIMIZER_STATE
            elif bound in unread or (self.binding and not bound):
                role = Role.UNREAD
            else:
                role = Role.STATISTIC if (bound or name).endswith(_STATISTICS) else Role.PARAMETER
            yield replace(tensor, name=name), role


def survey(source: PathLike, arch: PathLike | None = None, *, partial: bool = False) -> Survey:
    """Read a checkpoint and try to bind it, keeping any refusal for the caller."""
    checkpoint = scan(source)
    if checkpoint.problems:
        return Survey(checkpoint, None, None)
    given = [given_architecture(arch, weights=checkpoint)] if arch is not None else None
    try:
        return Survey(
            checkpoint, bind_any(given or architectures_for(checkpoint, None), checkpoint, partial=partial), None
        )
    except YolotinyError as mismatch:
        return Survey(checkpoint, None, mismatch)


@checks_arguments
def read_checkpoint(path: PathLike, *, arch: PathLike | None = None) -> dict[str, np.ndarray]:
    """Return a checkpoint's arrays by name, in the file's order, without Paddle and without running any of it.

    Lost names are recovered where the tensors fit `arch`, a cfg beside the file, or a built-in; a tensor that is
    left without one, such as optimizer state, is named `#` and its place. A damaged file raises YolotinyError.
    """
    found = survey(path, arch)
    found.checkpoint.require_sound()
    if found.mismatch and (found.checkpoint.darknet or (found.checkpoint.nameless and found.mapping)):
        raise found.mismatch
    return {str(tensor.name): np.array(tensor.array) for tensor, _ in found.entries()}
