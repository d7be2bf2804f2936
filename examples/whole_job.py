"""Freeze, evaluate, compare, quantize and export a detector, from Python alone.

python examples/whole_job.py demo tests/data/shapes/instances.json build/example
"""

import sys
from pathlib import Path

import yolotiny

# A real validation set has hundreds of images, and can tell a smaller drop.
MAX_DROP = 0.05


def main(weights: str, data: Path, out: Path) -> None:
    bundle = out / "bundle"
    frozen = yolotiny.freeze(weights, bundle, onnx_only=True)
    print(frozen)
    for check in frozen.checks:
        if check.status == "skip":
            print(f"Not checked: {check.name}: {check.detail}")

    exact = yolotiny.Predictor(bundle, precision="fp32")
    evaluation: yolotiny.Evaluation = yolotiny.evaluate(exact, data)
    print(evaluation)

    # Quantization. From now on, the bundle runs in the fastest number format that stayed accurate.
    print(yolotiny.optimize(bundle, data=data, max_drop=MAX_DROP))
    comparison = yolotiny.compare(exact, yolotiny.Predictor(bundle), data)
    print(comparison)
    if comparison.ap50["change"] < -MAX_DROP:
        sys.exit("The quantized model is not accurate enough.")

    print(yolotiny.export_model(bundle, "onnx", out / "export", data=data))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(f"Usage: python {sys.argv[0]} WEIGHTS DATA OUT")
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
