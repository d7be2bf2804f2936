"""`freeze --classes`: cut the other classes out of a model, and check that those which stay score as they did."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.bundle.manifest import Manifest
from yolotiny.bundle.reference import make_reference
from yolotiny.datasets.dataset import Dataset
from yolotiny.errors import YolotinyError, some
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.network.class_choice import with_classes
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.predicting.opening import unsaved_engine
from yolotiny.spec.class_names import ClassesLike, parse_classes
from yolotiny.spec.heads.arrays import NUMPY
from yolotiny.spec.heads.head import RowValues
from yolotiny.spec.tables import TableLayout
from yolotiny.verifying.checks import Check, Measurement, run_check

# Sums in another order differ by this much.
_ROUNDING = 1e-4


def _class_ids(given: ClassesLike, model: AnyModel) -> list[int]:
    spec = model.spec
    class_ids = list(dict.fromkeys(parse_classes(given, spec.labels)))
    if not set(class_ids) - {spec.rule.background}:
        raise YolotinyError(f"--classes names no class that can be found. Give some of: {some(spec.labels, 10)}.")
    return class_ids


def _of_graph(model: GraphModel, class_ids: Sequence[int], labels: Sequence[str]) -> GraphModel:
    from yolotiny.importing.onnx.wrapping import with_score_columns

    old = model.spec.layout
    assert isinstance(old, TableLayout)
    layout = replace(TableLayout.decoded(len(labels)), selected=old.selected, built_in_score=old.built_in_score)
    spec = replace(model.spec.with_classes(class_ids, labels), layout=layout)
    return replace(model, spec=spec, graph=with_score_columns(model.graph, class_ids))


def _scores(model: AnyModel) -> np.ndarray:
    """Return the scores of every row for the reference input, as [rows, classes]."""
    outputs = make_reference(model).main.heads
    if isinstance(model, GraphModel):
        return outputs[1][0]
    scores = []
    for placed, output in zip(model.network.heads, outputs, strict=True):
        rows = output.transpose(0, 2, 3, 1).reshape(-1, placed.layer.row_width)
        scores.append(placed.layer.scores(NUMPY, RowValues(NUMPY, placed.layer, rows)))
    return np.concatenate(scores)


def _same_scores(whole: AnyModel, cut: AnyModel, class_ids: Sequence[int]) -> Measurement:
    before = _scores(whole)[:, class_ids]
    gap = float(np.abs(_scores(cut) - before).max(initial=0))
    detail = f"kept {some(cut.spec.labels)}, of {len(whole.spec.labels)} classes; scores differ by at most {gap:.1e}"
    return Measurement(detail, {"difference": gap}, holds=gap <= _ROUNDING)


def keep_classes(
    model: AnyModel, manifest: Manifest, given: ClassesLike, dataset: Dataset | None
) -> tuple[AnyModel, Manifest, Check]:
    """Return the model with only these classes, in their order, with its manifest and the check of its scores."""
    class_ids = _class_ids(given, model)
    labels = [model.spec.labels[class_id] for class_id in class_ids]
    cut = with_classes(model, class_ids, labels)[0] if isinstance(model, Model) else _of_graph(model, class_ids, labels)
    settled = manifest.settled
    if settled and dataset:
        # Its figures were those of all classes.
        places = [class_ids.index(one) if one in class_ids else -1 for one in range(len(model.spec.labels))]
        samples = dataset.matched(model.spec.labels).renumbered(places, labels).samples
        scores = Accuracy.measure(unsaved_engine(cut), evenly_spaced(samples, settled.images)).scores
        settled = replace(settled, ap=round(scores.ap, 4), ap50=round(scores.ap50, 4))
    manifest = replace(Manifest.of(cut), audit=manifest.audit, slimmed=manifest.slimmed, settled=settled)
    return cut, manifest, run_check("classes", partial(_same_scores, model, cut, class_ids))
