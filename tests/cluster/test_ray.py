import ipaddress
import json
import socket

import pytest

from tests.cluster.scenarios import same
from tests.helpers import DATA, IMAGES, LABELS, SHAPES, flip_bit
from tests.isolation import isolated, needs_namespace
from yolotiny.extras import require


def scenario(*arguments, **options):
    return json.loads(isolated("-m", "tests.cluster.scenarios", *arguments, **options).splitlines()[-1])


@needs_namespace
@pytest.mark.ray_cluster
def test_two_nodes_equal_one_process_though_a_worker_is_killed(cli, quick_freeze, tmp_path):
    bundle = quick_freeze(size=640)
    (folder := tmp_path / "images").mkdir()
    for number in range(1200):
        (folder / f"{number:04}.jpg").symlink_to(IMAGES[number % 24])
    (folder / "0500-bad.jpg").write_bytes(b"junk")
    report = scenario("two_nodes_with_a_killed_worker", bundle, folder, tmp_path / "out")
    assert (report["status"], report["nodes"]) == (2, 2)
    assert 0 < report["rows_at_kill"] < 1100
    cli("predict", bundle, folder, "--out", tmp_path / "local", "--format", "jsonl")
    expected = list(map(json.loads, (tmp_path / "local/detections.jsonl").read_text().splitlines()))
    rows = require("pyarrow.parquet").read_table(tmp_path / "out/detections.parquet").to_pylist()
    assert [(row["source"], row["error"]) for row in rows] == [(row["source"], row.get("error")) for row in expected]
    assert all(same(row["detections"], other["detections"]) for row, other in zip(rows, expected, strict=True))


@needs_namespace
@pytest.mark.ray_cluster
@pytest.mark.parametrize("stored", [None, "format-4/export"], ids=["a bundle", "an export"])
def test_a_bare_ray_flag_starts_a_local_ray(cli, bundle, stored):
    bundle = DATA / stored if stored else bundle
    printed = isolated("-m", "yolotiny", "predict", bundle, "--ray", SHAPES / "images", "--json")
    pairs = zip(
        map(json.loads, printed.splitlines()), cli("predict", bundle, SHAPES / "images", "--json").lines, strict=True
    )
    assert all(
        row["source"] == other["source"] and same(row["detections"], other["detections"]) for row, other in pairs
    )


@needs_namespace
@pytest.mark.ray_cluster
def test_32_clients_get_right_answers_or_503(letterboxed):
    report = scenario("served", letterboxed, SHAPES / "images")
    assert report["counts"].keys() == {"right", "503"}
    assert [report[key] for key in ("without_token", "bad_image", "oversized", "labels", "status")] == [
        401,
        400,
        413,
        list(LABELS),
        0,
    ]
    assert report["reporters"] == 0
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in report["addresses"]), (
        report
    )


@needs_namespace
@pytest.mark.ray_cluster
def test_the_ray_serve_config_runs(cli, bundle, tmp_path):
    cli("deploy", bundle, "--target", "ray-serve", "--out", tmp_path / "d")
    answer = scenario("started_by", IMAGES[0], "serve", "run", "serve.yaml", cwd=tmp_path / "d")
    assert [found["label"] for found in answer["detections"]] == ["triangle", "circle"]


def test_serve_refuses_a_bundle_that_fails_verify(cli, own_bundle):
    flip_bit(own_bundle / "reference.npz")
    outcome = cli("serve", own_bundle, "--port", 18731)
    assert (outcome.status, "reference.npz" in outcome.err) == (1, True)


def test_an_address_where_no_ray_listens(cli, letterboxed):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        cli("predict", letterboxed, IMAGES[0], "--ray", address).refused(address, "cannot be reached")
