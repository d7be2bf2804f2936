"""Write the PaddleDetection presets in models/: each network as a cfg, and the names of its tensors.

python make_presets.py export FOLDER    # with paddlepaddle 2.6.2 and paddledet 2.6.0
python make_presets.py write FOLDER     # with yolotiny
"""

import json
import sys
import zlib  # noqa: F401  Paddle 2.6 crashes unless this loads first
from pathlib import Path

YOLOV3_ANCHORS = "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326"
# The input size, the anchors and scale_x_y of PaddleDetection's stock configs.
PRESETS = {
    "ppyolo-tiny": (320, "10,15,24,36,72,42,35,87,102,96,60,170,220,125,128,222,264,266", 1.05),
    "yolov3-mobilenet-v1": (608, YOLOV3_ANCHORS, 1.0),
    "yolov3-mobilenet-v3": (608, YOLOV3_ANCHORS, 1.0),
}


def export(folder):
    import paddle
    from ppdet.modeling import backbones, heads, necks

    class Detector(paddle.nn.Layer):
        def __init__(self, backbone, neck_class, **options):
            super().__init__()
            self.backbone = backbone
            self.neck = neck_class([shape.channels for shape in backbone.out_shape], **options)
            self.yolo_head = heads.YOLOv3Head([shape.channels for shape in self.neck.out_shape], loss=None)

        def forward(self, image):
            return self.yolo_head(self.neck(self.backbone({"image": image})))

    def mobilenet_v3(scale):
        return backbones.MobileNetV3(scale, "large", [7, 13, 16], extra_block_filters=[])

    detectors = {
        "ppyolo-tiny": Detector(mobilenet_v3(0.5), necks.PPYOLOTinyFPN, spp=True, drop_block=True),
        "yolov3-mobilenet-v1": Detector(backbones.MobileNet(feature_maps=[4, 6, 13]), necks.YOLOv3FPN),
        "yolov3-mobilenet-v3": Detector(mobilenet_v3(1.0), necks.YOLOv3FPN),
    }
    for name, detector in detectors.items():
        detector.eval()
        spec = paddle.static.InputSpec([None, 3, 64, 64], name="image")
        paddle.jit.save(paddle.jit.to_static(detector, [spec], full_graph=True), str(folder / name / "model"))
        paddle.save(detector.state_dict(), str(folder / f"{name}.pdparams"))


def write(folder):
    from yolotiny.files.disk import packaged
    from yolotiny.formats.cfg.writing import write_cfg
    from yolotiny.importing.architectures import given_architecture
    from yolotiny.importing.choices import Choices
    from yolotiny.spec.partial_settings import parse_anchors

    for name, (size, anchors, scale) in PRESETS.items():
        network = given_architecture(folder / name).network.with_anchors(parse_anchors(anchors), scales=[scale] * 3)
        stated = Choices(size=size, normalize="imagenet", resize="stretch", interpolation="cubic", score=0.5).stated()
        title = f"# PaddleDetection's {name}. The class count and the widths are replaced by the checkpoint's.\n"
        packaged(f"{name}.cfg").write_text(title + write_cfg(network, stated))
        names = {ours: theirs[-1] for ours, theirs in network.aliases.items()}
        packaged(f"{name}.names.json").write_text(json.dumps(names, indent=0) + "\n")


if __name__ == "__main__":
    {"export": export, "write": write}[sys.argv[1]](Path(sys.argv[2]))
