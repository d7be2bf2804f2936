"""Flags that several commands share, so that each is spelled and explained once."""

from typing import Annotated, Any

from typer import Argument, Option


def option(name: str, metavar: str | None, text: str, panel: str | None = None, **extra: Any) -> Any:
    """Declare a flag. `name` may list several spellings, between spaces. A switch has no `metavar`."""
    return Option(*name.split(), metavar=metavar or "", help=text, rich_help_panel=panel, **extra)


SETTINGS = "Settings that weights do not store"
RUNNING = "Where it runs"
NUMBER_FORMAT = "--number-format --precision"

Json = Annotated[bool, option("--json", None, "Print only JSON on standard output.")]
Overwrite = Annotated[bool, option("--overwrite", None, "Also replace output files that someone has added or changed.")]
Bundle = Annotated[str, Argument(metavar="BUNDLE", help="A folder that `freeze` wrote, or its model.onnx.")]
Runnable = Annotated[str, Argument(metavar="MODEL", help="A bundle, its model.onnx, or an export folder.")]
AnyModel = Annotated[str, Argument(metavar="MODEL", help="A bundle, an export folder, or whatever `freeze` takes.")]
Freezable = Annotated[str, Argument(metavar="MODEL", help="A bundle, or whatever `freeze` takes.")]
ANY_DETECTOR = "A bundle, an export, whatever `freeze` takes, or detections as JSON lines, COCO results or YOLO files."
Detector = Annotated[str, Argument(metavar="DETECTOR", help=ANY_DETECTOR)]
Checkpoint = Annotated[str, Argument(metavar="PATH", help="A checkpoint in any supported format, or a bundle.")]

_ARCH = (
    "The network: a frozen model, a Darknet cfg, or one of paddle-tiny, yolov3-tiny, ppyolo-tiny, "
    "yolov3-mobilenet-v1 and yolov3-mobilenet-v3."
)
Arch = Annotated[str | None, option("--arch", "NAME|FILE", _ARCH)]
Labels = Annotated[
    str | None, option("--labels", "FILE", "Class names: a text, YAML or COCO file; a,b,c; or coco.", SETTINGS)
]
Size = Annotated[str | None, option("--size", "416|WxH", "The network's input size.", SETTINGS)]
Anchors = Annotated[str | None, option("--anchors", "W,H,...", "Anchor sizes in input pixels.", SETTINGS)]
Masks = Annotated[
    str | None, option("--masks", "TEXT", 'Each head\'s anchors, coarsest first: "3,4,5;0,1,2".', SETTINGS)
]
Normalize = Annotated[
    str | None, option("--normalize", "NAME", "How pixels are scaled: unit, symmetric, imagenet or none.", SETTINGS)
]
Channels = Annotated[
    str | None, option("--channels", "ORDER", "The order that the model was trained on: rgb or bgr.", SETTINGS)
]
Resize = Annotated[str | None, option("--resize", "MODE", "letterbox (centred), top-left or stretch.", SETTINGS)]

Score = Annotated[float | None, option("--score", "X", "The confidence threshold: report boxes that score above it.")]
ClassScore = Annotated[
    list[str] | None, option("--class-score", "NAME=X", "A confidence threshold of its own for a class. Repeat it.")
]
Nms = Annotated[
    float | None, option("--nms", "X", "Of two boxes of a class that overlap by a higher IoU, drop the weaker.")
]
MaxBoxes = Annotated[int | None, option("--max-boxes", "N", "The most boxes to report for an image.")]

Backend = Annotated[
    str,
    option(
        "--backend",
        "NAME",
        "The library that runs it: auto, openvino, onnxruntime, paddle, opencv or tensorrt.",
        RUNNING,
    ),
]
Device = Annotated[
    str, option("--device", "DEVICE", "auto, cpu, webgpu (any GPU), cuda:N, or several as 0,1.", RUNNING)
]
Precision = Annotated[
    str,
    option(
        NUMBER_FORMAT, "NAME", "auto, fp32, tf32, bf16, fp16 or int8; also with +trim, +gridtrim, +reduced.", RUNNING
    ),
]
Threads = Annotated[
    int | None, option("--threads", "N", "CPU threads; by default, all that the container allows.", RUNNING)
]

_DATA = "Labelled images: the data set's folder, or the file that describes it (COCO, VOC, YOLO, LabelMe and others)."
Data = Annotated[str | None, option("--data", "PATH", _DATA)]
RequiredData = Annotated[str, option("--data", "PATH", _DATA)]
Images = Annotated[str | None, option("--images", "DIR", "The images: those of --data, or unlabelled ones without it.")]
Footage = Annotated[
    str | None, option("--images", "PATH", "The images of --data; or without it, unlabelled images or videos.")
]
DataImages = Annotated[str | None, option("--images", "DIR", "Where the images of --data are, if not beside it.")]
MaxDrop = Annotated[
    float | None,
    option("--max-drop", "X", "The allowed drop in AP50, for all steps together; by default 0.01, or what `slim` got."),
]
Seed = Annotated[int, option("--seed", "N", "Fixes every random choice, such as the images that calibrate.")]
MaxApDrop = Annotated[
    float | None, option("--max-ap-drop", "X", "The allowed drop in AP; by default 0.05, or twice --max-drop if more.")
]
Split = Annotated[str | None, option("--split", "NAME", "A split of --data, such as test.")]

_TARGETS = "Targets, which fail the command if they are missed"
_AT_THRESHOLD = "at the confidence threshold."
MinAp50 = Annotated[float | None, option("--min-ap50", "X", "The lowest AP50 on --data, from 0 to 1.", _TARGETS)]
MinAp = Annotated[float | None, option("--min-ap", "X", "The lowest AP, which also needs tight boxes.", _TARGETS)]
MinClassRecall = Annotated[float | None, option("--min-class-recall", "X", "The lowest recall of any class.", _TARGETS)]
MinRecall = Annotated[float | None, option("--min-recall", "X", f"The lowest recall {_AT_THRESHOLD}", _TARGETS)]
MinPrecision = Annotated[
    float | None, option("--min-precision", "X", f"The lowest precision {_AT_THRESHOLD}", _TARGETS)
]
