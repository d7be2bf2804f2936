"""The ways to run a model: by which backend, in which precision, and which of them `optimize` kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from yolotiny.runtimes.choices import DeviceKind, Precision, Runtime

# A variant with this share of the best speed counts as equally fast.
_TIE = 0.95
# An earlier choice stays for as long as it has this share of the best speed.
_STILL_GOOD = 0.85


@dataclass(frozen=True)
class Variant:
    """A faster way to run the model that `optimize` measured and kept."""

    precision: Precision
    backend: Runtime
    device: DeviceKind
    images_per_second: float
    ap50: float
    drop: float
    # How far its heads were from the reference, relatively, on the machine where it was validated.
    reference_error: float
    judged_by: str
    cpu_features: str
    # Whether it is the one to try first.
    chosen: bool = False
    # Whether one image at a time was faster on a single core than on all.
    single_core: bool = False


def _loss(variant: Variant) -> tuple[bool, float, bool, bool]:
    """Sort the more accurate variant first."""
    return variant.reference_error > 1e-4, variant.drop, bool(variant.precision.trim), variant.precision.reduced


def ranked(variants: Iterable[Variant]) -> list[Variant]:
    """Order variants, the one to use first. Speeds that timing cannot tell apart tie, and the more accurate wins."""
    left = list(variants)
    order = []
    while left:
        fastest = max(variant.images_per_second for variant in left)
        order.append(min((variant for variant in left if variant.images_per_second >= _TIE * fastest), key=_loss))
        left.remove(order[-1])
    return sorted(order, key=lambda variant: not variant.chosen)


def with_choice(variants: Sequence[Variant], earlier: Iterable[Variant]) -> list[Variant]:
    """Mark the variant to use. An earlier choice stays unless it is clearly beaten, so that noise cannot flip it."""
    fastest = max(variant.images_per_second for variant in variants)
    before = {(variant.precision, variant.backend) for variant in earlier if variant.chosen}
    staying = [
        variant
        for variant in variants
        if (variant.precision, variant.backend) in before and variant.images_per_second >= _STILL_GOOD * fastest
    ]
    choice = ranked(staying or variants)[0]
    return [replace(variant, chosen=variant is choice) for variant in variants]
