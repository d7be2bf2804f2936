"""Flags that several commands share, so that each is spelled and explained once."""

from typing import Annotated, Any

from typer import Argument, Option


def option(name: str, metavar: str | None, text: str, panel: str | None = None, **extra: Any) -> Any:
    """Declare a flag."""
    return Option(name, metavar=metavar, help=text, rich_help_panel=panel, **extra)


SETTINGS = "Settings that weights do not store"
RUNNING = "Where it runs"

Json = Annotated[bool, option("--json", None, "Print JSON alone on standard output.")]
Bundle = Annotated[str, Argument(metavar="BUNDLE", help="A bundle folder, or its model.onnx.")]
Runnable = Annotated[str, Argument(metavar="MODEL", help="A bundle, its model.onnx, or an export folder.")]
ANY_DETECTOR = "A bundle, an export folder, or stored detections: JSON lines, COCO results or YOLO text files."
Detector = Annotated[str, Argument(metavar="DETECTOR", help=ANY_DETECTOR)]
Checkpoint = Annotated[str, Argument(metavar="PATH", help="A checkpoint in any supported format, or a bundle.")]

_ARCH = (
    "A frozen model, a Darknet cfg, or a built-in: paddle-tiny, yolov3-tiny, ppyolo-tiny, yolov3-mobilenet-v1, "
    "yolov3-mobilenet-v3."
)
Arch = Annotated[str | None, option("--arch", "NAME|FILE", _ARCH)]
Labels = Annotated[
    str | None, option("--labels", "FILE", "Class names: a text, YAML or COCO file, or a,b,c.", SETTINGS)
]
Size = Annotated[str | None, option("--size", "416|WxH", "The network's input size.", SETTINGS)]
Anchors = Annotated[str | None, option("--anchors", "W,H,...", "Anchor sizes in input pixels.", SETTINGS)]
Masks = Annotated[
    str | None, option("--masks", "TEXT", 'Each head\'s anchors, coarsest first: "3,4,5;0,1,2".', SETTINGS)
]
Normalize = Annotated[str | None, option("--normalize", "NAME", "unit, symmetric, imagenet or none.", SETTINGS)]
Channels = Annotated[str | None, option("--channels", "ORDER", "rgb or bgr.", SETTINGS)]
Resize = Annotated[str | None, option("--resize", "MODE", "letterbox (centred), top-left or stretch.", SETTINGS)]

Score = Annotated[float | None, option("--score", "X", "Report boxes that score above this.")]
ClassScore = Annotated[
    list[str] | None, option("--class-score", "NAME=X", "A confidence threshold of its own for a class. Repeat it.")
]
Nms = Annotated[float | None, option("--nms", "X", "Suppress boxes of one class whose IoU is above this.")]
MaxBoxes = Annotated[int | None, option("--max-boxes", "N", "The most boxes to report for an image.")]

Backend = Annotated[
    str, option("--backend", "NAME", "auto, openvino, onnxruntime, paddle, opencv or tensorrt.", RUNNING)
]
Device = Annotated[
    str, option("--device", "DEVICE", "auto, cpu, webgpu (any GPU), cuda:N, or several as 0,1.", RUNNING)
]
Precision = Annotated[
    str, option("--precision", "NAME", "auto, fp32, tf32, bf16, fp16 or int8; also with +trim, +reduced.", RUNNING)
]
Threads = Annotated[
    int | None, option("--threads", "N", "CPU threads; by default, all that the container allows.", RUNNING)
]

_DATA = "Labelled pictures: the data set's folder, or the file that describes it (COCO, VOC, YOLO, LabelMe and others)."
Data = Annotated[str | None, option("--data", "PATH", _DATA)]
RequiredData = Annotated[str, option("--data", "PATH", _DATA)]
Images = Annotated[
    str | None, option("--images", "DIR", "The pictures: those of --data, or unlabelled ones without it.")
]
DataImages = Annotated[str | None, option("--images", "DIR", "Where the pictures of --data are, if not beside it.")]
MaxApDrop = Annotated[
    float | None, option("--max-ap-drop", "X", "The AP that it may lose; by default 0.05, or twice --max-drop if more.")
]
Split = Annotated[str | None, option("--split", "NAME", "A split of --data, such as test.")]
