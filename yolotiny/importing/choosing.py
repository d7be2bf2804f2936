"""Choose each setting from all the sources that state it, and remember which one won."""

import hashlib
import json
from dataclasses import dataclass, replace

from yolotiny.arrays import payload
from yolotiny.bundle.names import MANIFEST, RUN_RECORD
from yolotiny.bundle.versions import recorded_blueprint
from yolotiny.errors import YolotinyError, log
from yolotiny.files.disk import packaged
from yolotiny.formats.checkpoint import Checkpoint
from yolotiny.importing.binding import Binding
from yolotiny.importing.choices import Choices, Chosen
from yolotiny.importing.input_evidence import network_evidence
from yolotiny.importing.traces import Trace
from yolotiny.network.model import Model
from yolotiny.network.network import Network
from yolotiny.spec.heads.anchors import anchors_and_masks
from yolotiny.spec.partial_settings import (
    PartialSettings,
)
from yolotiny.spec.spec import Origin, Spec


@dataclass(frozen=True)
class _Published:
    """Published weights, and the settings that they were trained with."""

    name: str
    stated: PartialSettings


def _find_published(binding: Binding) -> _Published | None:
    """Recognise published weights by their values, in whatever format they arrive."""
    digest = hashlib.sha256()
    for array in binding.live.values():
        digest.update(payload(array))
    for known in json.loads(packaged("published.json").read_bytes()):
        if known["values_sha256"] == digest.hexdigest():
            flags = {name: known[name] for name in ("anchors", "masks", "normalize", "channels")}
            return _Published(known["name"], Choices(labels=packaged(known["labels"]), **flags).stated())
    return None


def _warn_against_published(known: _Published, spec: Spec, path: str) -> None:
    published = known.stated
    assert spec.heads is not None
    trained = replace(spec, layout=spec.heads.with_anchors(published.anchors, published.masks)).with_preprocessing(
        normalize=published.normalize, channels=published.channels
    )
    for name, value in trained.spelled().items():
        if value != (used := spec.spelled().get(name, "another")):
            log.warning(
                '%s holds %s, which were trained with %s %s; %s is used as you asked. Add --%s "%s" for full accuracy.',
                *(path, known.name, name, value, used, name, value),
            )
    if spec.labels != published.labels:
        log.warning("%s holds %s; your labels differ from theirs, and are used as you asked.", path, known.name)


def _offer_trace(chosen: Chosen, trace: Trace, network: Network) -> None:
    stated = trace.stated
    if network.built_in:
        # A built-in keeps the thresholds that it has always been frozen with.
        stated = replace(stated, score=None, nms=None, max_boxes=None)
    if trace.decodes:
        stated = replace(stated, formula=network.layout.formula)
    if trace.decodes and network.layout.anchors:
        anchors, masks = anchors_and_masks([head.layer.priors for head in trace.heads], network.layout.anchors)
        stated = replace(stated, anchors=anchors, masks=masks)
    chosen.offer_graph(stated, trace.path)


def _from_files(binding: Binding, checkpoint: Checkpoint, known: _Published | None) -> Chosen:
    """Offer every source but the user's flags, the least trusted first."""
    network = binding.network
    architecture = binding.architecture
    chosen = Chosen()
    chosen.offer(PartialSettings(labels=tuple(map(str, range(network.classes)))), Origin.ASSUMED)
    own = replace(
        architecture.stated,
        anchors=network.layout.anchors or None,
        masks=network.layout.masks or None,
        formula=network.layout.formula,
    )
    chosen.offer(own, Origin.ASSUMED if architecture.assumed else Origin.READ, network.name)
    chosen.keep_assumed(architecture.still_assumed, own)
    if network.built_in and not architecture.trace:
        # Recognising the network names its formula too.
        chosen.origins["formula"] = Origin.INFERRED
    if (family := architecture.family) and architecture.is_onnx:
        chosen.offer(PartialSettings(family=family.name or None), Origin.INFERRED)
    if family and not family.defaults.size:
        chosen.guesses.add("size")
    if known:
        # A cfg that merely lies beside the weights is not the user's word.
        is_asked_for = architecture.origin is Origin.GIVEN and not network.built_in
        chosen.offer(PartialSettings(labels=known.stated.labels) if is_asked_for else known.stated, Origin.INFERRED)
    chosen.offer_deploy_configs([architecture.frozen, checkpoint])
    if binding.trace:
        _offer_trace(chosen, binding.trace, network)
    if (recorded := architecture.recorded) and recorded.network.classes == network.classes:
        chosen.offer_recorded(
            recorded.spec, recorded.spec.stated(), RUN_RECORD if "progress" in (checkpoint.recorded or {}) else MANIFEST
        )
    own_record = recorded_blueprint(checkpoint) if architecture.origin is Origin.GIVEN else None
    if own_record and own_record.network.classes == network.classes:
        # The network that the user named has the last word on its own geometry.
        stated = replace(own_record.spec.stated(), anchors=None, masks=None, size=None, formula=None)
        chosen.offer_recorded(own_record.spec, stated, checkpoint.path)
    if not recorded and binding.live.keys() >= network.shapes().keys():
        chosen.offer_evidence(network_evidence(network, binding.live, is_folded=architecture.is_onnx), family)
    return chosen


def _decoded_as_traced(network: Network, trace: Trace) -> Network:
    """Give each head the formula that the graph decodes it by."""
    heads = []
    for ours, theirs in zip(network.heads, trace.heads, strict=True):
        if type(ours.layer) is not type(theirs.layer):
            raise YolotinyError(
                f"{trace.path} has {theirs.layer.title} heads, and {network.name} {ours.layer.title} heads. "
                "Leave out --arch, and the network is read from the graph."
            )
        heads.append(replace(ours.layer, **theirs.layer.formula_numbers))
    return network.with_layout(network.layout.with_heads(heads))


def choose_settings(binding: Binding, checkpoint: Checkpoint, choices: Choices, *, labels_matter: bool = True) -> Model:
    """Return a bound checkpoint with its settings. Unless `labels_matter`, a list that does not fit is passed over."""
    network = binding.network
    known = _find_published(binding)
    chosen = _from_files(binding, checkpoint, known)
    chosen.offer_choices(choices)
    has_other_names = choices.has_data and choices.labels is None
    if (has_other_names or not labels_matter) and len(chosen.stated.labels or ()) != network.classes:
        chosen.withdraw("labels")
    final = chosen.stated
    if binding.trace and (binding.trace.decodes or binding.architecture.trace):
        network = _decoded_as_traced(network, binding.trace)
    if choices.formula and final.formula:
        network = network.with_layout(network.layout.with_formula(final.formula))
    # Heads may have anchor lists of their own, which stay unless others were chosen.
    if (final.anchors or (), final.masks or ()) != (network.layout.anchors, network.layout.masks):
        network = network.with_anchors(final.anchors, final.masks)
    chosen.origins = {"arch": binding.architecture.origin, **chosen.origins}
    spec = chosen.spec(network.layout, network.classes, network.planes, checkpoint.path, network.size_step)
    if known:
        _warn_against_published(known, spec, checkpoint.path)
    if kind := binding.architecture.nms_kind:
        log.warning("%s asks for nms_kind=%s; yolotiny suppresses by plain IoU.", network.name, kind)
    if spec.rule.background is not None and spec.origins["background"] is Origin.READ:
        log.warning(
            "%s drops the class %s as background, as its NMS says. To report it, add --background none.",
            *(checkpoint.path, spec.labels[spec.rule.background]),
        )
    for warning in binding.trace.warnings() if binding.trace else ():
        log.warning("%s", warning)
    return Model(spec, network, binding.live)
