"""Print what unmodified Ultralytics finds, as a user's program would: python ultralytics_client.py MODEL IMAGE...

It runs in an environment of its own, with no route out.
"""

import json
import os
import sys

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", ORT_DISABLE_TELEMETRY="1")
# Without this client, OpenVINO reports nothing.
sys.modules["openvino_telemetry"] = None


def main(path, *images):
    from ultralytics import YOLO

    model = YOLO(path)
    for image in images:
        (result,) = model(image, conf=0.005, verbose=False)
        found = [
            {"label": result.names[int(class_id)], "class_id": int(class_id), "score": score, "box": box}
            for *box, score, class_id in result.boxes.data.tolist()
        ]
        height, width = result.orig_shape
        print(json.dumps({"source": image, "width": width, "height": height, "detections": found}))


if __name__ == "__main__":
    main(*sys.argv[1:])
