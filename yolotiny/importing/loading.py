"""From a path and the user's choices to a `Model`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from yolotiny.errors import NoNetworkError, log
from yolotiny.files.disk import PathLike, packaged
from yolotiny.formats.checkpoint import Checkpoint, MismatchError, NotLiftedError
from yolotiny.formats.kinds import DEMO
from yolotiny.importing.architectures import architectures_for
from yolotiny.importing.binding import Binding, bind_any
from yolotiny.importing.choices import Choices
from yolotiny.importing.choosing import choose_settings
from yolotiny.importing.scanning import scan
from yolotiny.network.model import Model
from yolotiny.spec.spec import Origin

if TYPE_CHECKING:
    from yolotiny.importing.onnx.graph_models import ImportedGraph


@dataclass(frozen=True)
class Imported:
    """A model, and how it was got out of its checkpoint."""

    model: Model
    checkpoint: Checkpoint
    binding: Binding


def _lifted(checkpoint: Checkpoint, choices: Choices) -> Imported:
    binding = bind_any(architectures_for(checkpoint, choices.arch, choices.stated()), checkpoint)
    if any(tensor.dtype == "float64" for tensor in binding.tensors.values()):
        log.warning("%s holds float64 weights; they are rounded to float32.", checkpoint.path)
    return Imported(choose_settings(binding, checkpoint, choices), checkpoint, binding)


def _from_onnx(checkpoint: Checkpoint, choices: Choices, paths: Sequence[Path]) -> "Imported | ImportedGraph":
    """Lift a graph into a network where we can, and else keep it as it is."""
    from yolotiny.importing.onnx.graph_models import import_graph, reimport_graph
    from yolotiny.importing.onnx.refusals import by_likely_kind

    names_layers = choices.arch or choices.anchors or choices.masks or choices.formula
    if checkpoint.onnx is None:
        obstacle = (checkpoint.recorded or {})["without_network"]
        if names_layers:
            raise NoNetworkError(checkpoint.path, obstacle, "--arch, --anchors, --masks or --formula")
        return reimport_graph(checkpoint, obstacle, choices)
    try:
        try:
            return _lifted(checkpoint, choices)
        except NotLiftedError as error:
            if names_layers:
                raise
            return import_graph(checkpoint, error.cause, choices, paths)
    except MismatchError as mismatch:
        raise by_likely_kind(checkpoint.onnx, mismatch) from None


def load_model(source: PathLike, choices: Choices, paths: Sequence[Path] = ()) -> "Imported | ImportedGraph":
    """Read a checkpoint, find its network and choose its settings, or refuse it with the cause.

    The layout of an ONNX model without a network is tested on the images at `paths`, if there are any.
    """
    checkpoint = scan(source)
    checkpoint.require_sound()
    if checkpoint.onnx or checkpoint.own_graph:
        return _from_onnx(checkpoint, choices, paths)
    if source != DEMO or choices.labels is not None:
        return _lifted(checkpoint, choices)
    demo = _lifted(checkpoint, replace(choices, labels=packaged("demo/labels.txt")))
    spec = demo.model.spec
    return replace(demo, model=replace(demo.model, spec=replace(spec, origins={**spec.origins, "labels": Origin.READ})))
