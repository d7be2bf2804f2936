from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import checks_table, print_json

_LOWER = "Quantization"

To = Annotated[str, option("--to", "TARGET", "onnx, openvino, ncnn, litert (tflite), paddle-lite, paddledetection.")]
Out = Annotated[str, option("--out", "DIR", "The folder to make, or an earlier export to replace.")]
Runner = Annotated[
    list[str] | None,
    option("--runner", "cpp|web", "Add a C++ program (onnx, ncnn) or a web page (onnx). May be repeated."),
]
Size = Annotated[str | None, option("--size", "416|WxH", "The fixed input size; by default the bundle's.")]
Batch = Annotated[int, option("--batch", "N", "The fixed batch size.")]
Opset = Annotated[int | None, option("--opset", "N", "For onnx: 11 to 21; by default 13.")]
Outputs = Annotated[
    str | None, option("--outputs", "KIND", "Where the graph ends: heads (raw), decoded, or boxes (after NMS).")
]
Precision = Annotated[
    str, option(flags.NUMBER_FORMAT, "NAME", "fp32, fp16, or int8, which needs images for calibration.", _LOWER)
]
IncludeImages = Annotated[
    bool, option("--include-images", None, "Put three of your images into the self-test, without their metadata.")
]
MaxDrop = Annotated[float, option("--max-drop", "X", "The allowed drop in AP50 against the bundle.", _LOWER)]


def command(
    bundle: flags.Freezable,
    to: To,
    out: Out,
    runner: Runner = None,
    size: Size = None,
    batch: Batch = 1,
    opset: Opset = None,
    outputs: Outputs = None,
    precision: Precision = "fp32",
    images: flags.Images = None,
    data: flags.Data = None,
    split: flags.Split = None,
    max_drop: MaxDrop = 0.01,
    max_ap_drop: flags.MaxApDrop = None,
    include_images: IncludeImages = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Convert a bundle for a device, and check the result in that device's runtime."""
    from yolotiny.arguments import call_with
    from yolotiny.tasks.export import export_model

    exported = call_with(export_model, locals())
    if as_json:
        print_json(asdict(exported))
        return
    print(checks_table(exported.checks))
    entries = dict.fromkeys("".join(name.partition("/")[:2]) for name in exported.files)
    print(f"\nWrote {out}: {', '.join(entries)}\nIts README.md has the next steps on the device.")
