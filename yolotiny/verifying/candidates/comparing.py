"""Compare a model file with the reference, in its own runtime. All of this runs in a child process."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolotiny.bundle.variants import NumberFormat
from yolotiny.errors import some
from yolotiny.exporting.targets.description import Port
from yolotiny.exporting.targets.target import Layout, Runtime
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.scoring import Scores
from yolotiny.predicting.file_engine import FileEngine, ReadBoxes
from yolotiny.runtimes.edge import Named, open_model_file
from yolotiny.verifying.candidates.by_boxes import compare_final_boxes, compare_rows, exact_fault, reference_rows
from yolotiny.verifying.candidates.by_heads import HeadComparison
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.readers import DecodedRows, FinalBoxes, RawHeads, require_same_class_count
from yolotiny.verifying.candidates.side_by_side import Question, SideBySide


@dataclass(frozen=True)
class Compared:
    """What a file turned out to be, with its input and an example of its outputs."""

    conclusion: Conclusion
    port: Port
    sample: np.ndarray
    outputs: Named
    # Its AP on the samples, if there were any and its boxes could be read.
    scores: Scores | None
    # Whether those scores count only the boxes that it ships, since its graph drops the others.
    thresholded: bool


def _conclude(pair: SideBySide) -> tuple[Conclusion, ReadBoxes | None]:
    """Find out what a file puts out, and hold that to the reference. Also return what reads its boxes."""
    outputs = pair.theirs(pair.first_canvas)
    network = pair.model.network
    if raw := RawHeads.find(outputs, network.heads, pair.first.heads):
        return HeadComparison(pair, raw).conclude(), raw
    if final := FinalBoxes.find(outputs, network.classes):
        return compare_final_boxes(pair, final), final
    rows = DecodedRows.find(outputs, reference_rows(pair, [pair.first.heads]), pair.model.spec.size)
    fault = None
    if pair.feed.file.number_format is NumberFormat.FP32 and not (fault := exact_fault(pair)):
        return Conclusion(Identity.SAME, f"all its outputs equal the reference's on {len(pair.canvases)} images"), rows
    if rows:
        return compare_rows(pair, rows, fault), rows
    require_same_class_count(outputs, network.heads, pair.first.heads)
    listed = some(f"{name} {list(output.shape)}" for name, output in outputs.items())
    detail = (
        f"none of its outputs ({listed}) is a raw head of shape {list(pair.first.heads[0].shape[1:])}, or reads as "
        "this model's boxes and scores. It may be another network. Convert it again with the raw heads as its outputs, "
        "or store its detections and use `compare`."
    )
    return Conclusion(Identity.UNKNOWN, detail), None


def _example(pair: SideBySide, reader: ReadBoxes | None) -> tuple[np.ndarray, Named]:
    """Return an input, and the outputs that a device must give for it: in fp32, the reference's own heads.

    An export stores both, so the input is never one of the user's images.
    """
    feed = pair.feed
    tensor = feed.tensor(pair.fed.to_input(pair.seeded_canvas[None]))
    if feed.file.number_format is not NumberFormat.FP32 or not isinstance(reader, RawHeads):
        return tensor, feed.file.run(tensor)
    heads = (head.transpose(0, 2, 3, 1) if feed.layout is Layout.NHWC else head for head in pair.seeded.heads)
    names = pair.model.network.head_names
    return tensor, {name: head.repeat(feed.batch, 0) for name, head in zip(names, heads, strict=True)}


def compare_file(runtime: Runtime, path: Path, question: Question) -> Compared:
    """Find out how to feed and to read a file, and hold it to the model."""
    pair = SideBySide(runtime, path, question)
    # Wrong files overflow, and then simply differ.
    with np.errstate(all="ignore"):
        conclusion, reader = _conclude(pair)
    if conclusion.identity in (Identity.SAME, Identity.NEEDS_IMAGES):
        conclusion = replace(conclusion, detail="; ".join(map(str, filter(None, (conclusion.detail, pair, reader)))))
    thresholded = isinstance(reader, FinalBoxes)
    scores = None
    if question.samples and reader:
        accuracy = Accuracy.measure(FileEngine(pair.feed, pair.fed_spec, reader), question.samples)
        scores = Scores.of(accuracy.thresholded) if thresholded else accuracy.scores
    return Compared(conclusion, pair.feed.file.input, *_example(pair, reader), scores, thresholded)


def run_file(runtime: Runtime, path: Path, tensor: np.ndarray) -> Named:
    """Run a file once."""
    return open_model_file(runtime, path).run(tensor)
