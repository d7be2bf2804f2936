"""From a path and the user's choices to a `Model`."""

from dataclasses import dataclass, replace

from yolotiny.errors import log
from yolotiny.files.disk import PathLike, packaged
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.formats.kinds import DEMO
from yolotiny.importing.architectures import architectures_for
from yolotiny.importing.binding import Binding, bind_any
from yolotiny.importing.choosing import Choices, choose_settings
from yolotiny.importing.scanning import scan
from yolotiny.spec.spec import Model, Origin


@dataclass(frozen=True)
class Imported:
    """A model, and how it was got out of its checkpoint."""

    model: Model
    checkpoint: Checkpoint
    binding: Binding


def load_model(source: PathLike, choices: Choices) -> Imported:
    """Read a checkpoint, find its network and choose its settings, or refuse it with the cause."""
    checkpoint = scan(source)
    checkpoint.require_sound()
    binding = bind_any(architectures_for(checkpoint, choices.arch, choices.stated()), checkpoint)
    if source == DEMO and choices.labels is None:
        spec = choose_settings(binding, checkpoint, replace(choices, labels=packaged("demo/labels.txt")))
        spec = replace(spec, origins={**spec.origins, "labels": Origin.READ})
    else:
        spec = choose_settings(binding, checkpoint, choices)
    if any(tensor.dtype == "float64" for tensor in binding.tensors.values()):
        log.warning("%s holds float64 weights; they are rounded to float32.", checkpoint.path)
    return Imported(Model(spec, binding.live), checkpoint, binding)
