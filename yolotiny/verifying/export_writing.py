"""Write one export folder: the model, its checks in its own runtime, its self-test, and all that describes it."""

from collections.abc import Sequence
from pathlib import Path

from yolotiny.bundle.bundle import Bundle
from yolotiny.exporting.targets.description import describe_export
from yolotiny.exporting.targets.target import ExportRequest, Target
from yolotiny.exporting.targets.trade_off import TradeOff
from yolotiny.verifying.checks import Check
from yolotiny.verifying.export_checks import ExportChecks


def write_export(
    folder: Path,
    bundle: Bundle,
    target: Target,
    request: ExportRequest,
    images: Sequence[Path] = (),
    accuracy: Check | None = None,
    trade_off: TradeOff | None = None,
) -> list[Check]:
    """Fill an empty folder, and return the checks. `accuracy` is the gate's verdict on this very file."""
    target.write(request, folder)
    runner = ExportChecks(folder, target, request, images, is_gated=accuracy is not None)
    runner.check_model()
    runner.checks += [accuracy] if accuracy else []
    if (compared := runner.compared) and not runner.damaged:
        runner.write_self_test()
        describe_export(folder, target, request, compared.port, bundle, compared.sample, compared.outputs, trade_off)
        runner.check_script()
    return runner.checks
