"""Hold a file that puts out raw heads to the reference: exactly in fp32, and channel by channel in less."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from yolotiny.bundle.reference import Case, sample, sampled_forward
from yolotiny.network.model import Model
from yolotiny.runtimes.choices import NumberFormat, Runtime
from yolotiny.runtimes.onnxruntime_session import open_onnx
from yolotiny.spec.agreement import difference
from yolotiny.spec.heads.anchors import AnchorHead
from yolotiny.spec.partial_settings import spell_anchors
from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.spec.raw_heads import Heads
from yolotiny.verifying.candidates.conclusion import Conclusion, Identity
from yolotiny.verifying.candidates.differences import MOST_BIAS, Differences
from yolotiny.verifying.candidates.feeding import PIXELS, miscalibration, other_input
from yolotiny.verifying.candidates.raw_heads import RawHeads
from yolotiny.verifying.candidates.rows import Rows
from yolotiny.verifying.candidates.side_by_side import ENOUGH_IMAGES, SideBySide

# How far from the reference, relatively, the heads of a file with weights of a lower precision may be.
_RELATIVE_LIMITS = {NumberFormat.FP16: 0.01, NumberFormat.INT8: 0.15}
# A quantized output may be cut off below this logit, where no score matters.
_IRRELEVANT_LOGIT = -4
_IMAGES_FOR_OTHER_INPUTS = 3
# Without quantization noise, the right explanation leaves only the error at the borders.
_EXACTLY = 0.3


def _first_diverging_block(pair: SideBySide) -> str | None:
    """Put out every tensor of an ONNX model, and name the first of our blocks whose output is none of them."""
    import onnx

    assert isinstance(pair.model, Model)
    graph = (model := onnx.load(pair.session.artifact.path)).graph
    del graph.output[:]
    graph.output.extend(onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in graph.node)
    tensor = pair.session.tensor(pair.fed.to_input(pair.first_canvas[None]))
    tensors = open_onnx(model.SerializeToString(), 1).run(None, {pair.session.input.name: tensor})
    grids = [tensor for tensor in tensors if np.ndim(tensor) == 4 and tensor.size]
    samples = [sample(view) for grid in grids for view in (grid, grid.transpose(0, 3, 1, 2))]
    for name, expected in sampled_forward(pair.model.network, pair.model.weights, pair.first.image)[1].items():
        if not any(gap <= allowed for gap, allowed in (difference(found, expected) for found in samples)):
            return name
    return None


def _relative_error(ours: Heads, theirs: Heads) -> float:
    return float(np.nan_to_num(Case(np.empty(0), ours).relative_error(theirs), nan=np.inf))


def _joined(runs: Sequence[Heads]) -> Heads:
    return [np.concatenate(raws) for raws in zip(*runs, strict=True)]


class HeadComparison:
    """Compares raw heads. Whatever it works out about the feeding stays in `pair`."""

    def __init__(self, pair: SideBySide, reader: RawHeads) -> None:
        self.pair = pair
        self.reader = reader
        self.number_format = pair.number_format
        # A converter may put the normalisation into the graph, which then takes plain pixel values.
        expected = reader.readable(pair.first.heads)
        feedings = dict.fromkeys([pair.own, replace(pair.own, normalize=PIXELS)])
        self._first_runs = {steps: reader.raw(pair.theirs(pair.first_canvas, steps)) for steps in feedings}
        errors = {steps: _relative_error(expected, heads) for steps, heads in self._first_runs.items()}
        nearest = min(errors, key=errors.__getitem__)
        if errors[nearest] < errors[pair.own] / 2:
            pair.fed = nearest

    @cached_property
    def _runs(self) -> list[tuple[float, np.ndarray, Heads, Heads]]:
        """The relative error, the canvas, our heads and the file's, for the images on which those are nearest.

        A quantized model clips on images unlike those that it was calibrated on. Damage shows on all.
        """
        pair = self.pair
        theirs = [self.reader.raw(pair.theirs(canvas)) for canvas in pair.canvases]
        lowest = [float(raw.min()) for raw in _joined(theirs)]
        is_quantized = self.number_format is NumberFormat.INT8
        floors = [value if is_quantized and value < _IRRELEVANT_LOGIT else -np.inf for value in lowest]
        runs = []
        for canvas, found in zip(pair.canvases, theirs, strict=True):
            expected = list(map(np.maximum, self.reader.readable(pair.ours(canvas)), floors))
            runs.append((_relative_error(expected, found), canvas, expected, found))
        runs.sort(key=lambda run: run[0])
        return runs[:ENOUGH_IMAGES] if is_quantized else runs

    @cached_property
    def _differences(self) -> Differences:
        spec = self.pair.spec
        _, _, ours, theirs = zip(*self._runs, strict=True)
        return Differences(
            *(
                [Rows.of(head, raw, spec.labels) for head, raw in zip(self.pair.heads, joined, strict=True)]
                for joined in (_joined(ours), _joined(theirs))
            )
        )

    @cached_property
    def _other_input(self) -> str | None:
        pair = self.pair
        canvases = [run[1] for run in self._runs[:_IMAGES_FOR_OTHER_INPUTS]]

        def flat(runs: Sequence[Heads]) -> np.ndarray:
            return np.concatenate([raw.ravel() for heads in runs for raw in heads])

        def theirs(steps: Preprocessing) -> np.ndarray:
            return flat([self.reader.raw(pair.theirs(canvas, steps)) for canvas in canvases])

        def ours(steps: Preprocessing) -> np.ndarray:
            return flat([self.reader.readable(pair.ours(canvas, steps)) for canvas in canvases])

        if self.number_format is NumberFormat.INT8:
            return other_input(pair.own, theirs, ours)
        return other_input(pair.own, theirs, ours, share=_EXACTLY)

    def _other_postprocessing(self) -> str | None:
        """Compare the anchors of a layer that decodes the heads inside the file."""
        stated = self.pair.session.stored_as.decoded_with
        for head, (name, _) in zip(self.reader.heads, self.reader.picks, strict=True):
            if name not in stated:
                continue
            anchors, scale = stated[name]
            ours = head.layer.priors
            if not isinstance(head.layer, AnchorHead) or head.layer.squared_sizes:
                return f"its detection layer decodes as YOLOv3 does, and this model by {head.layer.formula}."
            sizes = np.array(anchors) * head.stride / scale
            if len(anchors) != len(ours) or np.abs(np.log(sizes / ours)).max() > MOST_BIAS:
                return (
                    f"it has the right weights, but its detection layer has wrong masks or anchors: for stride "
                    f"{head.stride} it takes {spell_anchors(anchors)} at a scale of {scale:g}, and the model "
                    f"{spell_anchors(ours)}. Correct that layer."
                )
        return None

    def _cause(self) -> str:
        pair = self.pair
        if cause := self._other_input or miscalibration(pair.session.stored_as, pair.own):
            return cause
        finding = self._differences.finding if self._differences.is_telling else None
        seen = f"{finding[0].upper()}{finding[1:]}. " if finding else ""
        is_traceable = pair.session.artifact.runtime is Runtime.ONNXRUNTIME and self.number_format is NumberFormat.FP32
        if is_traceable and (block := _first_diverging_block(pair)):
            where = f"The first layer that diverges is {block}"
            return f"{seen}{where}: its weights differ, or what comes just before it does."
        if finding and self.number_format is NumberFormat.INT8 and not pair.has_images:
            return f"{seen}Convert it again, or add --images: a sound int8 file may clip on drawn scenes."
        if finding:
            return f"{seen}Convert it again."
        if self.number_format is NumberFormat.INT8 and self._differences.is_related:
            return "Its channels follow the model's, but loosely: its quantization loses much, or its weights differ."
        return "No other normalisation or channel order explains it: it holds other weights or other layers."

    def _exactly(self) -> Conclusion:
        pair = self.pair
        runs = [(self.reader.readable(pair.first.heads), self._first_runs[pair.fed])]
        if self.reader.activated:
            # A sigmoid hides the low logits, so one image shows too little.
            runs += [(ours, theirs) for _, _, ours, theirs in self._runs]
        gaps = [difference(found, wanted) for ours, theirs in runs for found, wanted in zip(theirs, ours, strict=True)]
        gap, allowed = max(gaps, key=lambda entry: entry[0] / entry[1])
        detail = f"its heads are at most {gap:.2g} off the reference, and {allowed:.2g} is allowed"
        values = {"difference": gap, "allowed_difference": allowed}
        return Conclusion(Identity.SAME if gap <= allowed else Identity.OTHER, detail, values)

    def _within_noise(self, limit: float) -> Conclusion:
        error = self._runs[0][0]
        differences = self._differences
        detail = f"its heads are {error:.2%} off the reference, and {limit:.0%} is allowed in {self.number_format}"
        values = {"relative_error": error, "allowed_relative_error": limit, "box_iou": differences.box_iou}
        # In fp16 another input would be past the limit.
        is_quantized = self.number_format is NumberFormat.INT8
        if error > limit or differences.finding or (is_quantized and self._other_input):
            return Conclusion(
                Identity.OTHER, f"its heads are {error:.2%} off the reference" if error <= limit else detail, values
            )
        evidence = (
            f"each channel follows the reference's, and its boxes do with a median IoU of {differences.box_iou:.2f}"
        )
        if differences.is_noisy:
            loosely = f"it follows the reference only loosely, with a median IoU of {differences.box_iou:.2f}"
            return Conclusion(Identity.NEEDS_IMAGES, f"{detail}, but {loosely}", values)
        return Conclusion(Identity.SAME, f"{detail}; {evidence}", values)

    def conclude(self) -> Conclusion:
        limit = _RELATIVE_LIMITS.get(self.number_format)
        found = self._within_noise(limit) if limit else self._exactly()
        if found.identity is Identity.OTHER:
            return replace(found, detail=f"{found.detail}. {self._cause()}")
        calibration = miscalibration(self.pair.session.stored_as, self.pair.fed, only_if_plain=True)
        if (
            cause := self._other_postprocessing()
            or self.reader.misplaced_sigmoid
            or (calibration and f"{found.detail}. {calibration}")
        ):
            return replace(found, identity=Identity.OTHER, detail=cause)
        return found
