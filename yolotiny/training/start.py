"""The network, settings and weights that a run starts from."""

from dataclasses import replace

import numpy as np

from yolotiny.datasets.class_matching import name_key
from yolotiny.errors import log, some
from yolotiny.formats.cfg.presets import TINY_PRESETS
from yolotiny.formats.checkpoint import Checkpoint, Format
from yolotiny.importing.architectures import architectures_for, given_architecture
from yolotiny.importing.binding import Binding, bind_any
from yolotiny.importing.choices import Choices
from yolotiny.importing.choosing import choose_settings
from yolotiny.importing.scanning import scan
from yolotiny.network.blocks import Part
from yolotiny.network.model import Model
from yolotiny.spec.spec import Origin, Spec
from yolotiny.training.options import Options
from yolotiny.training.task import fresh_arrays

_HEAD_SPREAD = 0.01


def load_start(options: Options, size: str | None) -> Model:
    """Return the model, with whichever tensors the given weights hold."""
    choices = Choices(
        options.arch, None, size, options.anchors, options.masks, options.normalize, options.channels, options.resize
    )
    if options.weights is None:
        checkpoint = Checkpoint("", Format.UNKNOWN)
        architecture = given_architecture(options.arch or TINY_PRESETS[0], choices.stated())
        binding = Binding(architecture.network, {}, architecture, architecture.trace)
    else:
        checkpoint = scan(options.weights)
        checkpoint.require_sound()
        binding = bind_any(architectures_for(checkpoint, options.arch, choices.stated()), checkpoint, partial=True)
    return choose_settings(binding, checkpoint, choices, labels_matter=False)


def origins_after_training(spec: Spec, *, from_scratch: bool) -> dict[str, Origin]:
    """Return where the settings of a trained model come from.

    New weights are right for whatever they were trained with. Fine-tuning does not confirm what was only assumed.
    """
    assumed = () if from_scratch else spec.assumed
    return {name: Origin.ASSUMED if name in assumed else Origin.GIVEN for name in spec.origins}


def _kept_labels(spec: Spec, names: tuple[str, ...] | None, count: int) -> tuple[str, ...] | None:
    """Return the labels under which the heads stay valid, or None if the classes change."""
    labels = spec.labels
    unnamed = spec.origins["labels"] is Origin.ASSUMED
    if count != len(labels):
        return None
    if names is None or unnamed:
        return names or labels
    if set(map(name_key, names)) == set(map(name_key, labels)):
        return labels
    # A few other spellings in a long list are the same classes.
    alike = sum(name_key(name) == name_key(label) for name, label in zip(names, labels, strict=True))
    return names if alike > 0.9 * count else None


def start_detector(options: Options, names: tuple[str, ...] | None, count: int) -> tuple[Model, bool]:
    """Return the model with every starting tensor, and whether all of them came from the given weights."""
    start = load_start(options, options.size)
    spec = start.spec
    loaded = dict(start.weights)
    start.network.trainable_heads()
    heads = [name for block in start.network.head_blocks for name in block.shapes]
    labels = _kept_labels(spec, names, count) if heads[0] in loaded else None
    class_scores = spec.class_scores if labels else ()
    if labels is None:
        labels = names or tuple(map(str, range(count)))
        if heads[0] in loaded:
            log.warning(
                "The classes change, from %s to %s, so the heads are reset%s.",
                *(some(spec.labels), some(labels), ", and their thresholds too" if spec.class_scores else ""),
            )
        loaded = {name: array for name, array in loaded.items() if name not in heads}
    network = start.network.resized({}, len(labels))
    rng = np.random.default_rng(options.seed)
    arrays = fresh_arrays(network.live_blocks, rng)
    for block in network.head_blocks:
        arrays[block.kernel] = rng.normal(0, _HEAD_SPREAD, block.shapes[block.kernel]).astype(np.float32)
    for placed, head in zip(network.heads, network.trainable_heads(), strict=True):
        for block, bias in network.by_head_block(placed, head.starting_bias()):
            if shift := block.names.get(Part.OFFSET) or block.names.get(Part.BIAS):
                arrays[shift] = bias
    if loaded and (new := [block.name for block in network.live_blocks if block.kernel not in loaded]):
        log.info("These layers start fresh: %s.", some(new, 12))
    origins = origins_after_training(spec, from_scratch=not loaded)
    if names:
        origins["labels"] = Origin.GIVEN
    if not class_scores:
        origins.pop("class_score", None)
    spec = replace(spec, layout=network.layout, labels=labels, origins=origins, read_from={}, class_scores=class_scores)
    return Model(spec, network, arrays | loaded), len(loaded) == len(arrays)
