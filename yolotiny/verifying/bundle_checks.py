"""The checks of a bundle: its files, its parameters, and its outputs on the backends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.bundle.names import MANIFEST, REFERENCE
from yolotiny.bundle.reference import Case, Reference, reference_of, with_lowered_threshold
from yolotiny.bundle.variants import Variant
from yolotiny.errors import UnavailableError
from yolotiny.exporting.model_formats import MODEL_FORMATS, ModelFormat, formats_of
from yolotiny.extras import installed, require_installed
from yolotiny.network.model import GraphModel
from yolotiny.predicting.plans import artifact_of, model_files, obstacle, open_plan
from yolotiny.predicting.selection import variant_fault
from yolotiny.runtimes.artifact import Artifact
from yolotiny.runtimes.choices import BACKENDS, CPU, Device, NumberFormat, Precision, Runtime
from yolotiny.runtimes.machine import features, usable_cores
from yolotiny.runtimes.session import Session, SessionOptions
from yolotiny.runtimes.table import PACKAGES, Plan, open_sessions
from yolotiny.spec.layout import Named
from yolotiny.verifying.checks import Check, CheckRunner, Measurement, Status, require_that
from yolotiny.verifying.end_to_end_checks import check_end_to_end
from yolotiny.verifying.model_file_checks import check_outputs, check_stored_parameters, check_values, first_divergence


class BundleChecks(CheckRunner):
    """The steps that `freeze` and `verify` share."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.bundle = bundle
        self.spec = bundle.spec
        self.network = bundle.manifest.network

    @cached_property
    def reference(self) -> Reference:
        return reference_of(self.bundle)

    def _sealed(self) -> str:
        return f"{self.bundle.require_sealed().locate(MANIFEST).name} is unchanged since it was written"

    def _unchanged(self, name: str) -> str:
        self.bundle.checked(name)
        entry = self.bundle.manifest.files[name]
        return f"{entry.bytes:,} bytes, SHA-256 {entry.sha256[:16]}"

    def check_hashes(self) -> None:
        """Check that the manifest and every file are as they were frozen."""
        self.run("manifest", self._sealed)
        for name in sorted(self.bundle.manifest.files):
            self.run(f"hash {name}", partial(self._unchanged, name), vouches_for=[name])

    def _first_divergence(self, model_format: ModelFormat) -> str | None:
        path = self.bundle.locate(model_format.file)
        return first_divergence(path, model_format, self.network, self.reference) if self.network else None

    def check_parameters(self, model_format: ModelFormat, *, values: bool) -> None:
        """Read a model file back and compare it with the manifest. For a wrong one, find the first wrong layer."""
        name = model_format.file
        network = self.network
        read_back = cache(partial(model_format.read_back, self.bundle.locate(name)))
        parameters = self.run(
            f"parameters {name}",
            lambda: check_stored_parameters(read_back(), self.bundle.manifest, model_format),
            vouches_for=[name],
        )
        if network is None or model_format.end_to_end or not read_back.cache_info().currsize:
            return
        if values and {key: tensor.shape for key, tensor in read_back().named().items()} == network.shapes():
            self.run(f"values {name}", partial(check_values, read_back(), network))
        is_wrong = parameters.status is Status.FAIL or self.damaged.intersection(model_format.files)
        can_compare = not self.bundle.lone and REFERENCE not in self.damaged
        if is_wrong and can_compare and (where := self._first_divergence(model_format)):
            self.checks.append(Check(f"layers {name}", Status.FAIL, f"{self.bundle.locate(name)}: {where}"))

    def _outputs(
        self, model_format: ModelFormat, run: Callable[[np.ndarray], Named], cases: Sequence[Case]
    ) -> Measurement:
        def cause() -> str:
            return self._first_divergence(model_format) or "No single layer is at fault; the backend may be."

        return check_outputs(run, cases, self.spec, self.bundle.locate(model_format.file), cause)

    def _graph_outputs(self, plan: Plan) -> Measurement:
        """Run a model without a network as it is, and with its own threshold lowered, so that some boxes show."""
        model = self.bundle.read_any_model()
        assert isinstance(model, GraphModel)
        artifact = artifact_of(self.bundle, plan)
        graphs: list[tuple[bytes | None, Case]] = [(None, self.reference.main)]
        graphs += [(with_lowered_threshold(model).graph, self.reference.second)] if self.spec.built_in_score else []
        for graph, case in graphs:
            session = open_sessions(replace(artifact, graph=graph), plan.device)[0]
            found = check_outputs(session.run, [case], self.spec, artifact.path)
        return found

    def _quick_outputs(self, model_format: ModelFormat, backend: Runtime) -> Measurement:
        if self.network is None:
            return self._graph_outputs(Plan(backend))
        # Trying oneDNN would take longer than the check itself.
        artifact = Artifact(self.bundle.locate(model_format.file), backend, self.spec, is_flexible=True)
        session = open_sessions(artifact, options=SessionOptions(tries_onednn=False))[0]
        found = self._outputs(model_format, session.run, (self.reference.main, self.reference.second))
        return replace(found, detail=f"{model_format.file}: {found.detail}")

    def check_on_own_backend(self, model_format: ModelFormat) -> None:
        """Run a raw-heads model at two sizes, on the first of its backends that is installed."""
        backend = next(name for name in model_format.backends if installed(PACKAGES[name]))
        self.run(f"outputs {backend}", partial(self._quick_outputs, model_format, backend), needs=model_format.files)

    def _from_pixels(self, session: Session, streaming: bool, image: np.ndarray) -> Named:
        return session.from_pixels(self.spec.preprocessing.to_pixels(image[0]), streaming=streaming)

    def check_opened(self, plan: Plan, session: Session) -> None:
        """Run one image through a session that is already open, by the route that a stream takes."""
        run = partial(self._from_pixels, session, True)
        self.run(
            f"outputs {plan.backend}", lambda: check_outputs(run, [self.reference.main], self.spec, self.bundle.path)
        )

    def _thorough_outputs(self, plan: Plan) -> Measurement:
        if reason := obstacle(self.bundle, plan):
            raise UnavailableError(reason)
        if self.network is None:
            return self._graph_outputs(plan)
        name = model_files(self.bundle, plan)[0]
        model_format = next(one for one in MODEL_FORMATS if one.file == name)
        session = open_plan(self.bundle, plan, usable_cores())[0]

        main = self.reference.main
        second = self.reference.second
        found = self._outputs(model_format, session.run, (main, main.tiled(3), second.first(), second))
        # The Predictor's own routes, which a backend may compile differently.
        for streaming in (False, True):
            self._outputs(model_format, partial(self._from_pixels, session, streaming), (main,))
        place = f"{name} on {session.adapter_name}" if session.adapter_name else name
        return replace(found, detail=f"{place}: {found.detail}")

    def check_backend(self, plan: Plan, *, required: bool) -> Check:
        """Run the model on one backend, at two sizes and two batch sizes, and by the Predictor's own routes."""
        name = f"outputs {plan.backend}" + (f" {plan.device}" if plan.device.is_gpu else "")
        needs = (*model_files(self.bundle, plan), REFERENCE)
        check = self.attempt(name, partial(self._thorough_outputs, plan), needs=needs)
        if required and check.status is Status.SKIP:
            check = Check(name, Status.FAIL, f"{plan.backend} is required, but was skipped: {check.detail}")
        self.checks.append(check)
        return check

    def check_boxes(self, model_format: ModelFormat) -> None:
        """Hold an end-to-end model to the Predictor's boxes."""

        def test() -> str:
            require_installed(PACKAGES[model_format.backends[0]], "Running it")
            path = self.bundle.locate(model_format.file)
            return check_end_to_end(path, model_format.backends[0], self.spec, self.reference)

        self.run(f"boxes {model_format.file}", test, needs=(*model_format.files, REFERENCE))

    def _variant_holds(self, variant: Variant, plan: Plan) -> str:
        if variant.device is not plan.device.kind:
            raise UnavailableError(f"it was validated on a GPU; give --device {variant.device}")
        session = open_plan(self.bundle, plan, usable_cores())[0]
        fault = variant_fault(self.bundle, variant, session)
        if fault and features() != variant.cpu_features:
            # Another kind of processor may lack the number format, which is no fault of the bundle.
            raise UnavailableError(f"not usable on this machine, where `auto` falls back: {fault}")
        require_that(not fault, f"{self.bundle.locate(model_files(self.bundle, plan)[0])}: {fault}.")
        return f"as close to the reference on {plan.backend} as where it was validated"

    def check_variants(self, device: Device) -> None:
        """Check that each number format that `optimize` kept is still as close to the reference."""
        # Where two kinds of device kept the same number format, the one that was asked for comes last, and stays.
        variants = sorted(self.bundle.manifest.variants, key=lambda variant: variant.device is device.kind)
        kept = {variant.precision.number_format: variant for variant in variants}
        kept.pop(NumberFormat.FP32, None)
        for number_format, variant in kept.items():
            own = Plan(variant.backend, Precision(number_format), device if variant.device is device.kind else CPU)
            plans = [own, *(replace(own, backend=backend) for backend in BACKENDS)]
            plan = next((plan for plan in plans if obstacle(self.bundle, plan) is None), own)
            needs = (*model_files(self.bundle, plan), REFERENCE)
            self.run(f"precision {number_format}", partial(self._variant_holds, variant, plan), needs=needs)


def check_new_bundle(bundle: Bundle) -> list[Check]:
    """Read back each model file that was just written, and run it once."""
    runner = BundleChecks(bundle)
    for model_format in formats_of(bundle):
        runner.check_parameters(model_format, values=False)
        if model_format.end_to_end:
            runner.check_boxes(model_format)
        else:
            runner.check_on_own_backend(model_format)
    return runner.checks


def _check_backends(runner: BundleChecks, device: Device, required: Sequence[Runtime]) -> None:
    plans = [Plan(backend, device=one) for one in dict.fromkeys((CPU, device)) for backend in BACKENDS]
    plans = [plan for plan in plans if plan.number_formats]
    checks = {plan: runner.check_backend(plan, required=plan.backend in required) for plan in plans}
    for backend in set(required) - {plan.backend for plan in plans}:
        detail = f"{backend} is required, but was skipped: it cannot run this model on this device"
        runner.checks.append(Check(f"outputs {backend}", Status.FAIL, detail))
    ran = [plan for plan, check in checks.items() if check.status is not Status.SKIP]
    if device.is_gpu and not any(plan.device.is_gpu for plan in ran):
        runner.checks.append(Check("device", Status.FAIL, f"no backend ran on {device}"))
    elif not ran and not runner.damaged:
        detail = "no backend ran the model, so its outputs were not checked. Install one of those above"
        runner.checks.append(Check("outputs", Status.FAIL, detail))


def check_stored_bundle(bundle: Bundle, device: Device, required: Sequence[Runtime]) -> list[Check]:
    """Check every file, and run the model on every backend. One that is `required` may not be skipped."""
    runner = BundleChecks(bundle)
    runner.check_hashes()
    for model_format in formats_of(bundle):
        if bundle.has(model_format.file):
            runner.check_parameters(model_format, values=True)
    _check_backends(runner, device, required)
    for model_format in formats_of(bundle):
        if model_format.end_to_end:
            runner.check_boxes(model_format)
    runner.check_variants(device)
    return runner.checks
