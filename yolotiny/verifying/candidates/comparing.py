"""Compare a model file with the reference, in its own runtime. All of this runs in a child process."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from yolotiny.errors import some
from yolotiny.images.drawn import seeded_images
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.predicting.engine import Engine
from yolotiny.runtimes.artifact import Axes, Port
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.spec.layout import Layout, Named
from yolotiny.spec.spec import Spec
from yolotiny.spec.tables import ULTRALYTICS_OUTPUT, TableLayout
from yolotiny.verifying.candidates.by_boxes import compare_boxes, nearest_table
from yolotiny.verifying.candidates.by_heads import HeadComparison
from yolotiny.verifying.candidates.by_rows import DecodedRows, compare_rows, exact_fault, reference_rows
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.raw_heads import RawHeads, require_same_class_count
from yolotiny.verifying.candidates.side_by_side import Question, SideBySide


@dataclass(frozen=True)
class Compared:
    """What a file turned out to be, with its input and an example of its outputs."""

    conclusion: Conclusion
    port: Port
    sample: np.ndarray
    outputs: Named
    # Its result on the samples, if there were any and its boxes could be read.
    accuracy: Accuracy | None
    # Whether that should count only the boxes that it ships, since its graph drops the others.
    thresholded: bool


def _unknown(outputs: Named, wanted: str, cure: str) -> Conclusion:
    listed = some(f"{name} {list(output.shape)}" for name, output in outputs.items())
    advice = f"It may be another network. {cure}, or store its detections and use `compare`."
    return Conclusion(Identity.UNKNOWN, f"none of its outputs ({listed}) {wanted}. {advice}")


def _known_table(outputs: Named, spec: Spec, described: Spec | None) -> TableLayout | None:
    """Know the final boxes of an export's file by their names. Where it finds nothing, their values say nothing."""
    classes = len(spec.labels)
    if outputs.keys() == {ULTRALYTICS_OUTPUT} and described and spec.built_in_score:
        return cast(TableLayout, described.layout)
    if {"bbox", "bbox_num"} <= outputs.keys():
        return TableLayout.of_paddledetection(classes, spec.lowest_score)
    return TableLayout.final(classes, spec.lowest_score) if {"class_ids", "counts"} <= outputs.keys() else None


def _conclude(pair: SideBySide) -> tuple[Conclusion, Layout | None]:
    """Find out what a file puts out, and hold that to the reference. Also return its layout."""
    outputs = pair.theirs(pair.first_canvas)
    spec = pair.spec
    if table := _known_table(outputs, spec, pair.described):
        return compare_boxes(pair, table), table
    if spec.heads is None:
        table = nearest_table(pair)
        unknown = _unknown(outputs, "reads as this model's boxes and scores", "Convert it again")
        return compare_boxes(pair, table) if table else unknown, table
    if raw := RawHeads.find(outputs, spec.heads, pair.first.heads):
        return HeadComparison(pair, raw).conclude(), raw
    rows = DecodedRows.find(outputs, reference_rows(pair, [pair.first.heads]), spec.size)
    if not rows and (table := nearest_table(pair)):
        return compare_boxes(pair, table), table
    fault = None
    if pair.number_format is NumberFormat.FP32 and not (fault := exact_fault(pair)):
        detail = f"all its outputs equal the reference's on {len(pair.canvases)} images"
        return Conclusion(Identity.SAME, detail), rows.table if rows else None
    if rows:
        return compare_rows(pair, rows, fault), rows.table
    require_same_class_count(outputs, pair.heads, pair.first.heads)
    wanted = f"is a raw head of shape {list(pair.first.heads[0].shape[1:])}, or reads as this model's boxes and scores"
    return _unknown(outputs, wanted, "Convert it again with the raw heads as its outputs"), None


def _described(layout: Layout | None) -> str:
    if not isinstance(layout, TableLayout):
        return str(layout or "")
    return f"it {'selects the final boxes' if layout.selected else 'decodes'} in its graph: {layout}"


def _example(pair: SideBySide, layout: Layout | None) -> tuple[np.ndarray, Named]:
    """Return an input, and the outputs that a device must give for it: in fp32, the reference's own heads.

    An export stores both, so the input is never one of the user's images.
    """
    session = pair.session
    tensor = session.tensor(pair.fed.to_input(seeded_images(1, *pair.spec.size)))
    if pair.number_format is not NumberFormat.FP32 or not isinstance(layout, RawHeads):
        return tensor, session.run(tensor)
    heads = [head.repeat(session.batch, 0) for head in pair.seeded.heads]
    return tensor, replace(layout.own, channels_last=session.input.axes is Axes.NHWC).named(heads)


def compare_file(runtime: Runtime, path: Path, question: Question) -> Compared:
    """Find out how to feed and to read a file, and hold it to the model."""
    pair = SideBySide(runtime, path, question)
    # Wrong files overflow, and then simply differ.
    with np.errstate(all="ignore"):
        conclusion, layout = _conclude(pair)
    if conclusion.identity in (Identity.SAME, Identity.NEEDS_IMAGES):
        conclusion = replace(
            conclusion, detail="; ".join(filter(None, (conclusion.detail, str(pair), _described(layout))))
        )
    # A model without a network is scored through its own selection too, so only a further threshold counts there.
    is_cut = isinstance(layout, TableLayout) and (
        layout.selected if pair.heads else layout.built_in_score > pair.spec.built_in_score
    )
    accuracy = None
    if question.samples and layout:
        spec = replace(pair.spec, layout=layout, preprocessing=pair.fed)
        if question.described and (question.described.preprocessing.canvases or pair.split):
            # The layout that was found knows only the full size, and reads split heads only once they are decoded.
            spec = question.described
        accuracy = Accuracy.measure(Engine([pair.session], spec, reduced=question.reduced), question.samples)
    return Compared(conclusion, pair.session.input, *_example(pair, layout), accuracy, is_cut)
