from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import checks_table, print_json, table

_SEARCH = "The search"

For = Annotated[
    str | None,
    option(
        "--for",
        "DEVICE",
        "Search for the fastest file for: pc, raspberry-pi, android, browser, jetson, coral, frigate, rockchip, hailo.",
    ),
]
To = Annotated[
    str | None,
    option("--to", "TARGET", "By hand: onnx, openvino, ncnn, litert (tflite), paddle-lite, paddledetection."),
]
Out = Annotated[str, option("--out", "DIR", "The folder to make, or an earlier export to replace.")]
Runner = Annotated[
    list[str] | None,
    option("--runner", "cpp|web", "Add a C++ program (onnx, ncnn) or a web page (onnx). May be repeated."),
]
Size = Annotated[str | None, option("--size", "416|WxH", "The fixed input size; by default the bundle's.")]
Batch = Annotated[int, option("--batch", "N", "The fixed batch size.")]
Opset = Annotated[int | None, option("--opset", "N", "For onnx: 11 to 21; by default 13.")]
Outputs = Annotated[
    str | None,
    option(
        "--outputs",
        "KIND",
        "Where the graph ends: heads (raw), split, decoded, ultralytics (for code that reads YOLOv8), or boxes.",
    ),
]
Precision = Annotated[
    str | None,
    option(flags.NUMBER_FORMAT, "NAME", "fp32, fp16, bf16, int8, which needs images, or auto: what `optimize` chose."),
]
IncludeImages = Annotated[
    bool, option("--include-images", None, "Put three of your images into the self-test, without their metadata.")
]
Minutes = Annotated[
    float | None,
    option("--minutes", "N", "Also shrink, prune and distil, for about that long; 0 only prunes.", _SEARCH),
]
On = Annotated[str | None, option("--on", "HOST", "Test and time the finalists on this device, through ssh.", _SEARCH)]
OnPython = Annotated[str, option("--on-python", "PATH", "The Python to use on that device.", _SEARCH)]


def command(
    bundle: flags.Freezable,
    out: Out,
    for_device: For = None,
    to: To = None,
    runner: Runner = None,
    size: Size = None,
    batch: Batch = 1,
    opset: Opset = None,
    outputs: Outputs = None,
    precision: Precision = None,
    images: flags.Footage = None,
    data: flags.Data = None,
    split: flags.Split = None,
    max_drop: flags.MaxDrop = None,
    max_ap_drop: flags.MaxApDrop = None,
    minutes: Minutes = None,
    seed: flags.Seed = 0,
    on: On = None,
    on_python: OnPython = "python3",
    include_images: IncludeImages = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Make the fastest accurate file for a device, which runs without yolotiny."""
    from yolotiny.arguments import call_with
    from yolotiny.exporting.targets.trade_off import HEADER, NUMBER_COLUMNS, TradeOff
    from yolotiny.tasks.export import export_model

    exported = call_with(export_model, locals())
    if as_json:
        print_json(asdict(exported))
        return
    if exported.candidates:
        rows = TradeOff(exported.candidates, exported.method).rows
        print(f"{table(HEADER, rows, NUMBER_COLUMNS)}\n{exported.method}\n")
    print(checks_table(exported.checks))
    entries = dict.fromkeys("".join(name.partition("/")[:2]) for name in exported.files)
    print(f"\nWrote {out}: {', '.join(entries)}\nIts README.md has the next steps on the device.")
