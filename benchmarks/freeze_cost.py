"""What the checks cost, how fast hostile files are refused, and how reading scales: python benchmarks/freeze_cost.py"""

import gzip
import pickle
import statistics
import struct
import sys
import tarfile
import tempfile
import timeit
import zipfile
from pathlib import Path

import cv2
import numpy as np
from common import WEIGHTS, YOLOTINY, measured, print_table

import yolotiny
from yolotiny.bundle.bundle import open_bundle
from yolotiny.formats.cfg.presets import built_in
from yolotiny.formats.records import write_record
from yolotiny.verifying.audit.auditing import audit_weights


def summary(runs, status=0):
    assert {run[2] for run in runs} == {status}, runs
    return statistics.median(run[0] for run in runs), max(run[1] for run in runs)


def against_the_bare_script(scratch):
    bare = [sys.executable, Path(__file__).with_name("bare_freeze.py"), WEIGHTS, scratch / "bare"]
    ours = [*YOLOTINY, "freeze", "--weights", WEIGHTS, "--onnx", "--out", scratch / "bundle"]
    theirs, own = map(summary, zip(*((measured(bare), measured(ours)) for _ in range(3)), strict=True))
    print(
        f"bare: {theirs[0]:.1f} s, {theirs[1]:.0f} MB; yolotiny: {own[0]:.1f} s, {own[1]:.0f} MB; "
        f"{own[0] / theirs[0]:.2f} times"
    )


def audit(scratch):
    yolotiny.freeze(WEIGHTS, scratch / "b", onnx_only=True)
    model = open_bundle(scratch / "b").read_model()
    seconds = timeit.repeat(lambda: audit_weights(model, {}, [], None), number=1, repeat=5)
    print(f"the audit without images: {statistics.median(seconds):.2f} s")


def refusals(scratch):
    (scratch / "huge tensor").write_bytes(struct.pack("<IQIi", 0, 0, 0, 9) + b"\x08\x05\x10\x80\x80\x80\x80\x80\x20")
    with zipfile.ZipFile(scratch / "zip of 1 GB", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("w", "w") as file:
        file.write(bytes(1 << 30))
    for name, kind in (("tar.gz of 1 GB", tarfile.REGTYPE), ("tar.gz with a header of 1 GB", tarfile.XHDTYPE)):
        member = tarfile.TarInfo("w")
        member.size, member.type = 1 << 30, kind
        (scratch / name).write_bytes(gzip.compress(member.tobuf()) + gzip.compress(bytes(1 << 26)) * 16)
    with zipfile.ZipFile(scratch / "zip that points outside", "w") as archive:
        archive.writestr("../w", "x")
    commands = {path.name: ["freeze", "--weights", path, "--out", scratch / "no"] for path in sorted(scratch.iterdir())}
    cv2.imwrite(str(scratch / "huge.png"), np.zeros((20000, 20000), np.uint8))
    yolotiny.freeze("demo", scratch / "demo", onnx_only=True)
    commands["20000x20000 PNG"] = ["predict", scratch / "demo", scratch / "huge.png"]
    rows = ((name, *summary([measured([*YOLOTINY, *words]) for _ in range(3)], 2)) for name, words in commands.items())
    print_table(("Refused", "Seconds", "MB"), [(name, f"{seconds:.2f}", f"{peak:.0f}") for name, seconds, peak in rows])


def scaling(scratch):
    rng, template, rows = np.random.default_rng(0), built_in("yolov3-tiny"), []
    for factor in (1, 10):
        network = template.resized({block.index: round(block.conv.filters * factor**0.5) for block in template.blocks})
        arrays = {name: rng.random(shape, np.float32) for name, shape in sorted(network.shapes().items())}
        for kind, data in (
            ("single file", b"".join(map(write_record, arrays.values()))),
            ("pdparams", pickle.dumps(arrays)),
        ):
            (scratch / "w").write_bytes(data)
            seconds, peak = summary([measured([*YOLOTINY, "inspect", scratch / "w"]) for _ in range(3)])
            rows.append((kind, f"{len(data) / 1e6:.0f}", f"{seconds:.2f}", f"{peak:.0f}"))
    print_table(("inspect", "File MB", "Seconds", "MB"), sorted(rows, key=lambda row: row[0]))


if __name__ == "__main__":
    for part in (against_the_bare_script, audit, refusals, scaling):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
