"""The checks that every bundle gets: its files, its parameters, and its outputs on each backend."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from yolotiny.backends.backend import Heads
from yolotiny.backends.selection import (
    BACKENDS,
    Plan,
    model_file,
    obstacle,
    open_backends,
    precisions_of,
    variant_fault,
)
from yolotiny.bundle import manifest as files
from yolotiny.bundle.bundle import RESTORE, Bundle
from yolotiny.bundle.manifest import Variant
from yolotiny.bundle.reference import Reference, make_reference, read_reference
from yolotiny.errors import CheckFailedError, DamagedBundleError, YolotinyError
from yolotiny.importing.scanning import MANIFEST
from yolotiny.proving.check import Check, run_check
from yolotiny.proving.end_to_end_proof import prove_end_to_end
from yolotiny.proving.proofs import first_divergence, prove_outputs, prove_parameters, prove_values, read_back
from yolotiny.support import machine
from yolotiny.support.extras import install_line, installed
from yolotiny.tasks.features import bundle_arrays

_RAW_MODELS = (*files.PADDLE_GRAPHS.values(), files.ONNX_MODEL)
_END_TO_END = {files.END_TO_END_ONNX: "onnxruntime", files.END_TO_END_PADDLE: "paddle"}


class Integrity:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.settings = bundle.manifest.settings
        # A framework may crash on a damaged file, so none of these is handed to one.
        self.damaged: set[str] = set()

    @cached_property
    def reference(self) -> Reference:
        if self.bundle.lone:
            return make_reference(self.settings, bundle_arrays(self.bundle))
        return read_reference(self.bundle.checked(files.REFERENCE), self.settings.network)

    def _manifest(self) -> str:
        self.bundle.require_sealed()
        return f"{self.bundle.locate(MANIFEST).name} is as it was written"

    def _hash(self, name: str) -> str:
        if fault := self.bundle.fault(name):
            # A Paddle graph is no use without its parameters.
            self.damaged |= {name, *(name.replace(".pdiparams", suffix) for suffix in (".pdmodel", ".json"))}
            raise DamagedBundleError(f"{fault} {RESTORE}")
        entry = self.bundle.manifest.files[name]
        return f"{entry.bytes:,} bytes, SHA-256 {entry.sha256[:16]}"

    def _stored(self, name: str) -> Iterator[Check]:
        path = self.bundle.locate(name)
        network = self.settings.network
        stored = read_back(path)
        yield (
            check := run_check(
                f"parameters {name}", partial(prove_parameters, stored, self.bundle.manifest.tensors, network)
            )
        )
        if check.status == "fail":
            self.damaged.add(name)
        if name not in _RAW_MODELS:
            return
        if {name: tensor.shape for name, tensor in stored.named().items()} == network.shapes():
            yield run_check(f"values {name}", partial(prove_values, stored, network))
        can_compare = not self.bundle.lone and files.REFERENCE not in self.damaged
        if name in self.damaged and can_compare and (where := first_divergence(path, network, self.reference)):
            yield Check(f"layers {name}", "fail", f"{path}: {where}")

    def _outputs(self, plan: Plan, name: str) -> str:
        (backend, *_) = open_backends(self.bundle, plan, machine.usable_cores())
        steps = self.settings.preprocessing

        def from_pixels(image: np.ndarray, streaming: bool) -> Heads:
            with backend.borrow_heads(steps.to_pixels(image[0])[None], streaming=streaming) as heads:
                return [head.copy() for head in heads]

        main = self.reference.main
        second = self.reference.second
        prove = partial(
            prove_outputs, path=self.bundle.locate(name), network=self.settings.network, reference=self.reference
        )
        detail = prove(backend.raw, (main, main.tiled(3), second.first(), second))
        # The Predictor's own routes, which a backend may compile differently.
        for streaming in (False, True):
            prove(partial(from_pixels, streaming=streaming), (main,))
        return f"{name}: {detail}"

    def _not_run(self, name: str | None) -> str | None:
        return next(
            (f"not run, since {one} is damaged" for one in (name, files.REFERENCE) if one in self.damaged), None
        )

    def _backend(self, plan: Plan) -> Check:
        name = model_file(self.bundle, plan.backend)
        title = f"outputs {plan.backend}" + f" {plan.device}" * bool(plan.gpus)
        if reason := self._not_run(name) or obstacle(self.bundle, plan):
            return Check(title, "skip", reason)
        check = run_check(title, partial(self._outputs, plan, name or ""))
        # Having some GPU backends and not others is usual.
        return replace(check, status="skip") if check.status == "fail" and "is not usable" in check.detail else check

    def _end_to_end(self, name: str, package: str) -> Check:
        absent = None if installed(package) else f"{package} is not installed. Run: {install_line(package)}"
        if reason := self._not_run(name) or absent:
            return Check(f"boxes {name}", "skip", reason)
        return run_check(
            f"boxes {name}", lambda: prove_end_to_end(self.bundle.locate(name), self.settings, self.reference)
        )

    def _variant(self, arithmetic: str, variant: Variant, gpus: tuple[int, ...]) -> Check:
        title = f"precision {arithmetic}"
        on = gpus if variant.device == "cuda" else ()
        plans = [Plan(backend, arithmetic, on) for backend in (variant.backend, *BACKENDS)]
        plan = next((plan for plan in plans if obstacle(self.bundle, plan) is None), plans[0])
        no_card = "it was judged on a GPU; give --device" if variant.device == "cuda" and not gpus else None
        if (
            reason := self._not_run(model_file(self.bundle, plan.backend, arithmetic))
            or no_card
            or obstacle(self.bundle, plan)
        ):
            return Check(title, "skip", reason)

        def test() -> str:
            if fault := variant_fault(
                self.bundle, variant, open_backends(self.bundle, plan, machine.usable_cores())[0]
            ):
                raise CheckFailedError(
                    f"{self.bundle.locate(model_file(self.bundle, plan.backend, arithmetic) or '')}: {fault}."
                )
            return f"as close to the reference on {plan.backend} as where it was judged"

        check = run_check(title, test)
        # Another kind of processor may lack the arithmetic, which is no fault of the bundle.
        if check.status == "fail" and machine.features() != variant.cpu_features:
            return Check(title, "skip", f"not usable on this machine, where `auto` falls back: {check.detail}")
        return check

    def checks(self, gpus: tuple[int, ...]) -> list[Check]:
        bundle = self.bundle
        manifest = self.bundle.manifest
        found = [run_check("manifest", self._manifest)]
        found += [run_check(f"hash {name}", partial(self._hash, name)) for name in sorted(manifest.files)]
        for name in filter(bundle.has, (*_RAW_MODELS, *_END_TO_END)):
            try:
                found += self._stored(name)
            except YolotinyError as error:
                found.append(Check(f"layers {name}", "fail", str(error)))
        found += [
            self._backend(Plan(name, "fp32", on))
            for on in dict.fromkeys(((), gpus))
            for name in BACKENDS
            if precisions_of(name, on)
        ]
        found += [self._end_to_end(name, package) for name, package in _END_TO_END.items() if name in manifest.files]
        lower = {Plan(variant.backend, variant.precision).arithmetic: variant for variant in manifest.variants}
        return found + [self._variant(name, variant, gpus) for name, variant in lower.items() if name != "fp32"]
