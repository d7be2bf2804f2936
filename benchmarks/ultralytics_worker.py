"""Runs Ultralytics for predict_speed.py, in an environment of its own and with no route out.

    python ultralytics_worker.py WEIGHTS FOLDER CALIBRATION_IMAGE...

It exports WEIGHTS into FOLDER, prints the files by format as a line of JSON, and then answers one request a line.
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ.update(
    YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1"
)
# Without this client, OpenVINO and NNCF report nothing.
sys.modules["openvino_telemetry"] = None


def exported(yolo, weights, folder, calibration):
    """Return the model's file in each format."""
    weights = shutil.copy(weights, folder)
    (folder / "images").mkdir()
    for image in calibration:
        shutil.copy(image, folder / "images")
    data = folder / "data.yaml"
    data.write_text(
        json.dumps({"path": str(folder), "train": "images", "val": "images", "names": [*yolo(weights).names.values()]})
    )
    return {
        "PyTorch": weights,
        "ONNX": yolo(weights).export(format="onnx"),
        "OpenVINO": yolo(weights).export(format="openvino"),
        "OpenVINO int8": yolo(weights).export(format="openvino", int8=True, data=str(data)),
    }


def main():
    weights, folder, *calibration = sys.argv[1:]
    os.environ["YOLO_CONFIG_DIR"] = folder
    # The answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ultralytics import YOLO

    files = exported(YOLO, weights, Path(folder), calibration)
    models = {name: YOLO(file, task="detect") for name, file in files.items()}
    print(json.dumps(files, default=str), file=answers, flush=True)
    for line in sys.stdin:
        name, paths, score, nms = json.loads(line)
        results = (models[name].predict(path, conf=score, iou=nms, verbose=False)[0] for path in paths)
        print(json.dumps([result.boxes.data.tolist() for result in results]), file=answers, flush=True)


if __name__ == "__main__":
    main()
