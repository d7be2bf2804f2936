"""A checkpoint's tensors under the best names that can be had, with their roles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from yolotiny.errors import YolotinyError
from yolotiny.formats.checkpoint import Checkpoint, MisfitError, Reading, Tensor, is_optimizer_state
from yolotiny.importing.binding import Weights, bind_any
from yolotiny.importing.by_order import names_so_far
from yolotiny.importing.loading import candidates
from yolotiny.importing.scanning import scan
from yolotiny.support.files import PathLike

OPTIMIZER_STATE = "optimizer state"
_STATISTICS = (".w_1", ".w_2", "mean", "variance", "_var", ".var")


@dataclass(frozen=True)
class Survey:
    """A checkpoint, and what came of trying to bind it."""

    checkpoint: Checkpoint
    weights: Weights | None
    misfit: YolotinyError | None

    @property
    def reading(self) -> Reading:
        if self.weights:
            return self.weights.tensors
        return self.misfit.partly if isinstance(self.misfit, MisfitError) else {}

    def entries(self) -> Iterator[tuple[Tensor, str]]:
        """Each tensor, named, with its role. One whose name cannot be recovered is `#` and its place in the file."""
        checkpoint = self.checkpoint
        ours = {id(tensor): name for name, tensor in self.reading.items()}
        unread = {name for block in self.weights.network.unread_blocks for name in block.shapes} if self.weights else ()
        cut = checkpoint.nameless and checkpoint.problems
        likely = names_so_far([tensor.shape for tensor in checkpoint.tensors])[0] if cut else {}
        digits = len(str(len(checkpoint.tensors)))
        for place, tensor in enumerate(self.reading.values() if checkpoint.darknet else checkpoint.tensors):
            bound = ours.get(id(tensor))
            guessed = likely.get(place, "")
            name = tensor.name or bound or (guessed if guessed and " " not in guessed else f"#{place:0{digits}}")
            if is_optimizer_state(name) or (not tensor.name and not bound and (self.weights or " " in guessed)):
                role = OPTIMIZER_STATE
            elif bound in unread or (self.weights and not bound):
                role = "unread"
            else:
                role = "statistic" if (bound or name).endswith(_STATISTICS) else "parameter"
            yield replace(tensor, name=name), role


def survey(source: PathLike, arch: PathLike | None = None, *, partial: bool = False) -> Survey:
    checkpoint = scan(source)
    if checkpoint.problems:
        return Survey(checkpoint, None, None)
    templates = candidates(checkpoint, arch)[0]
    try:
        return Survey(checkpoint, bind_any(templates, checkpoint, partial=partial), None)
    except YolotinyError as misfit:
        return Survey(checkpoint, None, misfit)


def read_checkpoint(path: PathLike, *, arch: PathLike | None = None) -> dict[str, np.ndarray]:
    """Return a checkpoint's arrays by name, in the file's order, without Paddle and without running any of it.

    Lost names are recovered where the tensors fit `arch`, a cfg beside the file, or a built-in; a tensor that is
    left without one, such as optimizer state, is named `#` and its place. A damaged file raises YolotinyError.
    """
    found = survey(path, arch)
    found.checkpoint.require_sound()
    if found.misfit and (found.checkpoint.darknet or (found.checkpoint.nameless and found.reading)):
        raise found.misfit
    return {str(tensor.name): np.array(tensor.array) for tensor, _ in found.entries()}
