"""Settle where an export's graph ends, and refuse an end that its reader would get wrong."""

from yolotiny.bundle.bundle import Bundle
from yolotiny.errors import YolotinyError, log
from yolotiny.exporting.targets import ultralytics_layout
from yolotiny.exporting.targets.devices import FRIGATE, Profile
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Target
from yolotiny.network.model import GraphModel
from yolotiny.runtimes.choices import NumberFormat
from yolotiny.spec.spec import Spec


def can_end(request: ExportRequest, number_format: NumberFormat) -> bool:
    """Say whether a file in a number format can have a request's outputs.

    In bf16 the runtime would round the decoding too, and only fp32 lets a graph's NMS be checked.
    """
    if request.outputs is request.own_outputs or number_format is NumberFormat.FP32:
        return True
    return number_format is not NumberFormat.BF16 and request.outputs is not Outputs.BOXES


def _expects_layout(spec: Spec, target: Target, profile: Profile | None) -> bool:
    can_hold = profile is not None and profile.mixes_formats and Outputs.ULTRALYTICS in target.outputs
    return can_hold and spec.came_as_ultralytics


def could_keep_layout(spec: Spec, target: Target, profile: Profile | None) -> bool:
    """Say whether `--for` may write Ultralytics' layout unasked: the model came in it, and nothing would change."""
    return _expects_layout(spec, target, profile) and ultralytics_layout.as_used(spec) == spec


def warn_of_other_layout(reason: str) -> None:
    """Tell the user why a model does not go out as it came. Their code would read garbage, and raise nothing."""
    log.warning(
        "This model came in Ultralytics' layout, but %s. So the file ends otherwise, and code for that layout cannot "
        "read it. For such code, add --outputs ultralytics.",
        reason,
    )


def chosen_outputs(
    named: str | None, profile: Profile | None, target: Target, request: ExportRequest, *, is_plain: bool
) -> Outputs:
    """Return the outputs that were named, or else those that the device's software reads."""
    read = profile and profile.outputs
    if named is not None:
        kind = Outputs.parse("--outputs", named)
        if profile and profile.name == FRIGATE and kind is not read:
            raise YolotinyError(f"Frigate cannot read --outputs {kind}. Leave it out, or export --to onnx.")
        return kind
    if read:
        # Without layers there are no heads to split.
        return request.own_outputs if read is Outputs.SPLIT and isinstance(request.model, GraphModel) else read
    spec = request.model.spec
    if _expects_layout(spec, target, profile) and not could_keep_layout(spec, target, profile):
        warn_of_other_layout("its bundle has another resize, NMS or class thresholds than such code applies")
    elif is_plain and could_keep_layout(spec, target, profile):
        # Its file is a plain one anyway, and the decoding only moves from the runner into the graph.
        return Outputs.ULTRALYTICS
    return request.own_outputs if request.own_outputs in target.outputs else target.outputs[0]


def require_readable_as_ultralytics(spec: Spec, request: ExportRequest, name: object) -> None:
    """Refuse what code for that layout would misread. The `spec` is the model's own."""
    if spec.rule.background is not None:
        raise YolotinyError(
            f"Code for Ultralytics' layout would report {spec.labels[spec.rule.background]}, the background of {name}. "
            "To let it, freeze again with --background none."
        )
    if request.device != FRIGATE:
        return
    if request.batch != 1:
        raise YolotinyError("Frigate feeds one image at a time. Leave out --batch.")
    if spec.heads and spec.heads.row_count(spec.size) <= 4 + len(spec.labels):
        raise YolotinyError("Frigate would take this model's few rows for its classes. Give a larger --size.")


def is_newly_letterboxed(bundle: Bundle, request: ExportRequest) -> bool:
    """Say whether a file gets letterboxed images, where its model was trained on stretched ones."""
    return request.model.spec.preprocessing.keeps_aspect and not bundle.spec.preprocessing.keeps_aspect
