"""Turn what the user asks of `export` into a target, a request and the recipes to search. Refuse what cannot be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.variants import ranked
from yolotiny.errors import NoNetworkError, UnavailableError, YolotinyError, log, some
from yolotiny.exporting.targets.devices import Profile, profile_named
from yolotiny.exporting.targets.table import TARGETS, target_named
from yolotiny.exporting.targets.target import ExportRequest, Outputs, Runner, Target
from yolotiny.extras import installed, require_installed
from yolotiny.network.model import AnyModel, GraphModel, Model
from yolotiny.network.operations import Composite
from yolotiny.optimizing.export_outputs import (
    can_end,
    chosen_outputs,
    could_keep_layout,
    is_newly_letterboxed,
    require_readable_as_ultralytics,
)
from yolotiny.optimizing.recipes import Recipe, Size, Space, canvases_for, useful_trims
from yolotiny.runtimes.choices import FP32, DeviceKind, NumberFormat, Precision, Runtime, Trim, parse_precision
from yolotiny.spec.partial_settings import SizeLike, parse_size

_OPSETS = range(11, 22)
_USUAL_OPSET = 13
_MAX_BATCH = 256
# Without images of the user's, padding is trimmed for the usual photographs and videos.
_USUAL_SIZES = ((1200, 900), (1200, 800), (1280, 720), (900, 1200))
_ANY_DEVICE = Profile("", (), (NumberFormat.FP32,))


@dataclass(frozen=True)
class Wishes:
    """The flags that say what to export, still unparsed. None leaves the choice to us."""

    to: str | None
    for_device: str | None
    size: SizeLike | None
    batch: int
    opset: int | None
    outputs: str | None
    precision: str | None
    runner: str | Sequence[str]
    # The last part of `--out`.
    folder_name: str


@dataclass(frozen=True)
class ExportPlan:
    """What is fixed about an export, and what is left to the search."""

    target: Target
    profile: Profile | None
    # In fp32, with no shortcuts.
    request: ExportRequest
    # The number format that was asked for, or None to search the device's.
    precision: Precision | None
    # Whether that is what `optimize` chose.
    follows_optimize: bool
    # Whether the shortcuts are searched, and whether the size is.
    searches_shortcuts: bool
    searches_size: bool
    # Whether the input may be larger than the model's, to make up for a letterbox that it was not trained with.
    may_grow: bool = False
    # Whether a tuned file is to keep the layout in which the model came, if that costs little.
    weighs_layout: bool = False

    @property
    def number_formats(self) -> tuple[NumberFormat, ...]:
        if self.precision:
            return (self.precision.number_format,)
        known = (self.profile or _ANY_DEVICE).number_formats
        return tuple(one for one in known if _can_check(self.target, one) and can_end(self.request, one))

    @property
    def can_trim(self) -> bool:
        model = self.request.model
        if not isinstance(model, Model) or not model.spec.preprocessing.keeps_aspect:
            return False
        # ncnn's file spells out the shapes within these layers.
        has_shapes = not self.target.takes_graphs and any(isinstance(one, Composite) for one in model.network.layers)
        return self.target.has_free_shapes and not has_shapes

    def space(self, sizes: Sequence[Size]) -> Space:
        """Return the recipes that may be tried on images of these sizes."""
        spec = self.request.model.spec
        profile = self.profile or _ANY_DEVICE
        given = self.precision or FP32
        searches = self.searches_shortcuts
        trims = (Trim.NONE, *(useful_trims(spec, sizes) if self.can_trim else ())) if searches else (given.trim,)
        is_resizable = self.searches_size and bool(spec.size_step)
        return Space(
            self.number_formats,
            trims,
            (False, True) if searches else (given.reduced,),
            reshapes=is_resizable and profile.takes_any_aspect and len(trims) == 1,
            shrinks=is_resizable,
            grows=self.may_grow,
            int8_rules=profile.int8_rules or self.target.int8_rules,
            mixes_formats=profile.mixes_formats,
            scores_as_used=self.request.is_ultralytics,
        )

    def request_for(self, recipe: Recipe, sizes: Sequence[Size] = _USUAL_SIZES) -> ExportRequest:
        """Return the request that writes a recipe's file."""
        model = self.request.model
        precision = recipe.precision
        spec = model.spec.at_size(recipe.size)
        if precision.trim:
            spec = spec.with_preprocessing(canvases=canvases_for(spec, sizes, precision.trim))
        request = replace(
            self.request,
            model=replace(model, spec=spec),
            number_format=precision.number_format,
            quantized=recipe.quantized,
            reduced=precision.reduced,
        )
        return request.postprocessing_at(Outputs.ULTRALYTICS) if recipe.keeps_layout else request


def _can_check(target: Target, number_format: NumberFormat) -> bool:
    """Say whether a target holds a number format, and this machine can run it."""
    if number_format not in target.number_formats:
        return False
    return number_format is not NumberFormat.BF16 or target.computes_in(number_format) is number_format


def _require_packages(target: Target) -> None:
    if "paddlelite" in target.packages and not installed("paddlelite"):
        raise UnavailableError(
            "Exporting to paddle-lite needs Paddle Lite, which has a wheel only for Python 3.10 on x86-64 Linux. "
            'Make an environment with that Python, and run there: pip install "yolotiny[cpu,edge]"'
        )
    for package in target.packages:
        require_installed(package, f"Exporting to {target.name}")


def _target(wishes: Wishes, profile: Profile | None, model: AnyModel, runners: Sequence[Runner]) -> Target:
    """Return the target that was named, or else the first of the device's that can do what is asked."""
    if wishes.to is not None:
        target = target_named(wishes.to)
        if profile and target.name not in profile.targets:
            raise YolotinyError(
                f"--for {profile.name} takes {' or '.join(profile.targets)}, not --to {target.name}. Leave one out."
            )
    else:
        assert profile is not None
        targets = [TARGETS[name] for name in profile.targets]
        able = (one for one in targets if one.takes_graphs or isinstance(model, Model))
        target = next((one for one in able if set(runners) <= set(one.runners)), targets[0])
    for runner in set(runners) - set(target.runners):
        able_names = " or ".join(other.name for other in TARGETS.values() if runner in other.runners)
        raise YolotinyError(f"There is no {runner} runner for {target.name}. Export --to {able_names}.")
    return target


def _at_usable_size(target: Target, profile: Profile | None, model: AnyModel) -> AnyModel:
    """PaddleDetection fits an image's short side to the input's short side, so only a square holds every image."""
    width, height = model.spec.size
    side = max(width, height)
    if Runtime.PADDLE in target.runtimes and model.spec.preprocessing.keeps_aspect:
        reason = "PaddleDetection can letterbox every image only into a square"
    elif profile and not profile.takes_any_aspect:
        reason = f"{profile.name} feeds only squares"
    else:
        return model
    if width != height:
        log.warning("Exporting at %dx%d, not %dx%d: %s.", side, side, width, height, reason)
    return replace(model, spec=model.spec.at_size((side, side)))


def _require_layers(wishes: Wishes, target: Target, model: GraphModel, bundle: Bundle, size: Size) -> None:
    """Refuse each of the flags that needs the layers of a model that has none."""
    kind = wishes.outputs and Outputs.parse("--outputs", wishes.outputs)
    needs = {
        f"--to {target.name}": not target.takes_graphs,
        "Another --size": size != model.spec.size,
        "--batch": wishes.batch != 1,
        "--opset": wishes.opset,
        f"--outputs {kind}": kind in (Outputs.HEADS, Outputs.SPLIT),
    }
    for flag in (flag for flag, is_given in needs.items() if is_given):
        raise NoNetworkError(bundle.name, model.obstacle, flag)


def _chosen_by_optimize(bundle: Bundle, target: Target, request: ExportRequest) -> Precision:
    """Return the best of what `optimize` kept that a target can hold."""
    kept = ranked(variant for variant in bundle.manifest.variants if variant.device is DeviceKind.CPU)
    if not kept:
        log.warning("`optimize` has chosen nothing for %s, so it goes out in fp32. --for searches.", bundle.name)
    precisions = (one.precision for one in kept if _can_check(target, one.precision.number_format))
    return next((one for one in precisions if can_end(request, one.number_format)), FP32)


def _require_held(target: Target, request: ExportRequest, number_format: NumberFormat, opset: int | None) -> None:
    """Refuse the choices that a target cannot hold."""
    kind = request.outputs
    if kind not in target.outputs:
        raise YolotinyError(f"{target.name} cannot hold --outputs {kind}. Use {' or '.join(target.outputs)}.")
    if not _can_check(target, number_format):
        others = " or ".join(one for one in target.number_formats if _can_check(target, one))
        raise YolotinyError(f"{target.name} is not exported in {number_format} on this machine. Use {others}.")
    if not can_end(request, number_format):
        raise YolotinyError(
            f"--outputs {kind} cannot be exported in {number_format}. Use fp32, or --outputs {request.own_outputs}."
        )
    most = _MAX_BATCH if target.takes_batches else 1
    if not 1 <= request.batch <= most:
        raise YolotinyError(
            f"--batch cannot be {request.batch} for {target.name}. Give 1" + (f" to {most}." if most > 1 else ".")
        )
    if opset is not None and Runtime.ONNXRUNTIME not in target.runtimes:
        raise YolotinyError(f"--opset is for --to onnx, and means nothing to {target.name}. Leave it out.")
    lowest = _USUAL_OPSET if kind is Outputs.BOXES or number_format is NumberFormat.INT8 else _OPSETS[0]
    if opset is not None and not lowest <= opset <= _OPSETS[-1]:
        raise YolotinyError(f"--opset cannot be {opset} for {kind} in {number_format}. Give {lowest} to {_OPSETS[-1]}.")


def _plain_reasons(wishes: Wishes, profile: Profile | None, request: ExportRequest) -> list[str]:
    """List the wishes which say that the file is for other code than our fast runners: floats, in one shape."""
    reasons = {
        "--size": wishes.size is not None and profile is None,
        "--batch": wishes.batch != 1,
        "--opset": wishes.opset is not None,
        "--outputs": request.outputs is not request.own_outputs,
        "the web runner": Runner.WEB in request.runners,
        f"--for {wishes.for_device}": profile is not None and not profile.is_tuned,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _first_request(bundle: Bundle, wishes: Wishes, profile: Profile | None) -> tuple[Target, ExportRequest]:
    """Read the model, and return the target with a plain request in fp32."""
    wanted = [*(profile.runners if profile else ()), *Runner.parse_all("--runner", wishes.runner)]
    runners = tuple(dict.fromkeys(wanted))
    model = bundle.read_any_model()
    target = _target(wishes, profile, model, runners)
    size = model.spec.size if wishes.size is None else parse_size(wishes.size)
    if isinstance(model, GraphModel):
        _require_layers(wishes, target, model, bundle, size)
    _require_packages(target)
    model = _at_usable_size(target, profile, replace(model, spec=model.spec.at_size(size)))
    request = ExportRequest(model.folded() if isinstance(model, Model) else model, Outputs.HEADS, batch=wishes.batch)
    request = replace(request, runners=runners, device=profile.name if profile else "", folder_name=wishes.folder_name)
    is_plain = bool(_plain_reasons(wishes, profile, replace(request, outputs=request.own_outputs)))
    request = request.postprocessing_at(chosen_outputs(wishes.outputs, profile, target, request, is_plain=is_plain))
    if request.is_ultralytics:
        require_readable_as_ultralytics(model.spec, request, bundle.name)
    return target, request


def _with_possible_shortcuts(plan: ExportPlan, asked: Precision, plain_reasons: Sequence[str]) -> ExportPlan:
    """Refuse the shortcuts that the file cannot have. If they were `optimize`'s choice, leave them out."""
    trim = asked.trim if plan.can_trim else Trim.NONE
    possible = Precision(asked.number_format) if plain_reasons else Precision(asked.number_format, trim, asked.reduced)
    if possible != asked and not plan.follows_optimize:
        cause = f"with {some(plain_reasons)}" if plain_reasons else f"for this model in {plan.target.name}"
        raise YolotinyError(f"{asked} cannot be exported {cause}. Use --number-format {possible}.")
    return replace(plan, precision=possible)


def plan_export(bundle: Bundle, wishes: Wishes) -> ExportPlan:
    """Settle all that needs no images."""
    if wishes.to is None and wishes.for_device is None:
        raise YolotinyError(
            "Say where the model is to run: --for a device, such as pc or raspberry-pi, or --to a target."
        )
    profile = None if wishes.for_device is None else profile_named(wishes.for_device)
    target, request = _first_request(bundle, wishes, profile)
    asked = parse_precision(wishes.precision or ("auto" if profile else "fp32"))
    follows_optimize = asked is None and profile is None
    if follows_optimize:
        asked = _chosen_by_optimize(bundle, target, request)
    elif asked is None and request.outputs is Outputs.BOXES:
        asked = FP32
    device = profile or _ANY_DEVICE
    number_format = asked.number_format if asked else device.number_formats[0]
    _require_held(target, request, number_format, wishes.opset)

    is_int8 = number_format is NumberFormat.INT8
    takes_old_opsets = isinstance(request.model, Model) and request.outputs is not Outputs.BOXES and not is_int8
    opset_of_device = device.opset if takes_old_opsets else None
    plain_reasons = _plain_reasons(wishes, profile, request)
    has_shortcuts = asked not in (None, Precision(number_format))
    is_tuned = not plain_reasons and (profile is not None or follows_optimize or is_int8 or has_shortcuts)
    request = replace(
        request,
        opset=wishes.opset or opset_of_device or _USUAL_OPSET,
        takes_pixels=is_tuned and target.takes_graphs and number_format is not NumberFormat.FP16,
    )
    is_left_open = is_tuned and wishes.outputs is None and not has_shortcuts and asked != Precision(NumberFormat.BF16)
    plan = ExportPlan(
        target,
        profile,
        request,
        asked,
        follows_optimize,
        searches_shortcuts=is_tuned and not has_shortcuts and not follows_optimize,
        searches_size=profile is not None and wishes.size is None,
        may_grow=is_newly_letterboxed(bundle, request) and wishes.size is None and bool(bundle.spec.size_step),
        weighs_layout=is_left_open and could_keep_layout(request.model.spec, target, profile),
    )
    return plan if asked is None else _with_possible_shortcuts(plan, asked, plain_reasons)
