"""The network, settings and weights that a run starts from."""

from dataclasses import replace

import numpy as np

from yolotiny.datasets.class_matching import name_key, places_by_name
from yolotiny.errors import log, some
from yolotiny.formats.cfg.presets import TINY_PRESETS
from yolotiny.formats.checkpoint import Checkpoint, Format
from yolotiny.importing.architectures import architectures_for, given_architecture
from yolotiny.importing.binding import Binding, bind_any
from yolotiny.importing.choices import Choices
from yolotiny.importing.choosing import choose_settings
from yolotiny.importing.scanning import scan
from yolotiny.network.blocks import Part, Weights
from yolotiny.network.class_choice import with_classes
from yolotiny.network.model import Model
from yolotiny.network.network import Network
from yolotiny.spec.spec import NEW, Origin, Spec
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


def _fresh_start(network: Network, seed: int) -> dict[str, np.ndarray]:
    """Draw every tensor, with heads that see next to nothing yet."""
    rng = np.random.default_rng(seed)
    arrays = fresh_arrays(network.live_blocks, rng)
    for block in network.head_blocks:
        arrays[block.kernel] = rng.normal(0, _HEAD_SPREAD, block.shapes[block.kernel]).astype(np.float32)
    for head in network.heads:
        for block, bias in network.by_head_block(head, head.layer.starting_bias()):
            if shift := block.names.get(Part.OFFSET) or block.names.get(Part.BIAS):
                arrays[shift] = bias
    return arrays


def _with_other_classes(start: Model, labels: tuple[str, ...], fresh: Weights) -> Model:
    """Keep the boxes and the classes that stay. The others get their filters from `fresh`."""
    old = start.spec.labels
    classes = [NEW] * len(labels) if start.spec.origins["labels"] is Origin.ASSUMED else places_by_name(labels, old)
    staying = [label for label, class_id in zip(labels, classes, strict=True) if class_id != NEW]
    kept = (
        f"The boxes keep their weights, and so do {some(staying)}" if staying else "Only the boxes keep their weights"
    )
    log.warning("The classes change, from %s to %s. %s.", some(old), some(labels), kept)
    model, new_filters = with_classes(start, classes, labels)
    for name, is_new in new_filters.items():
        model.weights[name][is_new] = fresh[name][is_new]
    return model


def start_detector(options: Options, names: tuple[str, ...] | None, count: int) -> tuple[Model, bool]:
    """Return the model with every starting tensor, and whether all its layers came from the given weights."""
    start = load_start(options, options.size)
    has_heads = all(block.kernel in start.weights for block in start.network.head_blocks)
    same_labels = _kept_labels(start.spec, names, count) if has_heads else None
    labels = same_labels or names or tuple(map(str, range(count)))
    network = start.network.resized({}, len(labels))
    arrays = _fresh_start(network, options.seed)
    if not has_heads:
        heads = [name for block in network.head_blocks for name in block.shapes]
        others = {name: array for name, array in start.weights.items() if name not in heads}
        start = Model(start.spec.with_classes([NEW] * len(labels), labels), network, others).with_network(network)
    elif not same_labels:
        start = _with_other_classes(start, labels, arrays)
    spec = start.spec
    loaded = dict(start.weights)
    if loaded and (new := [block.name for block in network.live_blocks if block.kernel not in loaded]):
        log.info("These layers start fresh: %s.", some(new, 12))
    origins = origins_after_training(spec, from_scratch=not loaded)
    if names:
        origins["labels"] = Origin.GIVEN
    spec = replace(spec, labels=labels, origins=origins, read_from={})
    return Model(spec, start.network, arrays | loaded), len(loaded) == len(arrays)
