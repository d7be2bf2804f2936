import gzip
import io
import os
import pickle
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz_checkpoints import exercise, seeds
from tests.helpers import CHECKPOINTS, DATA, EVERYTHING, FLUID, darknet_bytes, random_arrays
from yolotiny import YolotinyError, read_checkpoint
from yolotiny.formats.cfg.presets import built_in
from yolotiny.formats.records import write_record

SEEDS = seeds()
FORMATS = ("single", "pdparams", "safetensors", "npz", "darknet")
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def freeze(cli, tmp_path):
    def call(weights, *flags):
        if isinstance(weights, dict):
            weights = pickle.dumps(weights)
        if isinstance(weights, bytes):
            (tmp_path / "given").write_bytes(weights)
            weights = tmp_path / "given"
        outcome = cli("freeze", "--weights", weights, "--onnx-only", "--out", tmp_path / "out", *flags)
        assert not (tmp_path / "out").exists()
        assert str(weights) in outcome.err
        return outcome

    return call


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (LFS, "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (bytes(5000), "zero-filled"),
        (b"hello", "known format"),
    ],
    ids=range(5),
)
def test_files_that_are_not_weights(freeze, tmp_path, content, words):
    freeze(content).refused(words)
    folder = shutil.copytree(FLUID / "folder", tmp_path / "f")
    (folder / "conv2d_3.w_0").write_bytes(content)
    freeze(folder).refused("conv2d_3.w_0", words)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda data: data[:-1001], "truncated"),
        (lambda data: data + b"extra bytes", "trailing bytes"),
        (lambda data: data[:-400] + bytes(400), "zero-filled tail"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "zero-filled tail"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line-end"),
    ],
    ids=["cut", "appended", "zero-end", "zero-half", "crlf"],
)
def test_each_kind_of_damage_in_each_format(freeze, tmp_path, name, harm, words):
    if name == "darknet":
        (tmp_path / "given.cfg").write_text(EVERYTHING)
    freeze(harm(SEEDS[name])).refused(words)


def test_truncation_names_the_tensor_and_the_missing_bytes(freeze, tmp_path):
    freeze(SEEDS["single"][:-1000]).refused("conv2d_9.w_0", "1,000 bytes")
    freeze(SEEDS["safetensors"][:-1000]).refused("conv2d_9.w_0", "1,000 bytes")
    freeze((CHECKPOINTS / "paddle-2.6/state-dict.pdparams").read_bytes()[:100_000]).refused(
        "backbone.5.conv.weight", "bytes are missing"
    )
    frozen = shutil.copytree(FLUID / "frozen-combined", tmp_path / "f")
    os.truncate(frozen / "__params__", 281_468 - 7)
    freeze(frozen).refused("7 bytes of conv2d_9.w_0")


def test_a_cut_between_records_names_what_is_missing(freeze):
    freeze(SEEDS["single"][: -(16415 + 32799)]).refused("truncated", "conv2d_8.w_0, conv2d_9.w_0")


@pytest.fixture(scope="module")
def full_darknet():
    return darknet_bytes(random_arrays(built_in("yolov3-tiny")))


@pytest.mark.parametrize("lost", [4, 9240, 20_000_000])
def test_a_cut_darknet_file_is_not_taken_for_another_valid_one(freeze, full_darknet, lost):
    freeze(full_darknet[:-lost]).refused("truncated", f"{lost:,} bytes", "yolov3-tiny with 80 classes")


def test_stripped_carriage_returns(freeze, full_darknet):
    freeze(full_darknet.replace(b"\r\n", b"\n")).refused("line-end")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("conv2d_4.w_0", np.nan, "NaN or infinity"),
        ("conv2d_11.b_0", np.inf, "NaN or infinity"),
        ("batch_norm_3.w_2", -1, "negative variance"),
    ],
)
def test_impossible_values(freeze, arrays, name, value, words):
    arrays[name].flat[2] = value
    freeze(arrays).refused(name, words)
    freeze(b"".join(write_record(arrays[key]) for key in sorted(arrays))).refused(name, words)


def test_missing_tensors_are_all_named(freeze, arrays):
    gone = ("conv2d_0.w_0", "batch_norm_4.w_1", "conv2d_14.b_0")
    freeze({name: array for name, array in arrays.items() if name not in gone}).refused("missing", *gone)


def test_extra_and_misshapen_tensors(freeze, arrays):
    freeze({**arrays, "conv2d_15.w_0": arrays["conv2d_0.w_0"]}).refused("no place for conv2d_15.w_0")
    freeze({**arrays, "batch_norm_2.b_0": np.zeros(9, "f")}).refused("batch_norm_2.b_0 holds float32 [9]", "[8]")


def test_a_class_count_that_disagrees(freeze, everything):
    freeze(FLUID / "folder", "--labels", "a,b").refused("2 labels", "3 classes")
    cfg = (
        EVERYTHING.replace("classes=2", "classes=3")
        .replace("filters=14", "filters=16")
        .replace("filters=7", "filters=8")
    )
    everything.with_suffix(".cfg").write_text(cfg)
    freeze(everything).refused("weights for 2 classes", "classes=3")


def test_a_backbone_only_file(freeze, arrays, full_darknet):
    trunk = {name: array for name, array in arrays.items() if int(name.split("_")[-2].split(".")[0]) < 6}
    freeze({**trunk, "fc_0.w_0": np.ones((64, 10), "f")}).refused("backbone only")
    freeze(b"".join(write_record(trunk[name]) for name in sorted(trunk))).refused("backbone only")
    state = read_checkpoint(CHECKPOINTS / "paddle-3.3/state-dict.pdparams")
    freeze({name: array for name, array in state.items() if name.startswith("backbone")}).refused("backbone only")
    freeze(full_darknet[: 20 + 4 * (16 * 4 + 16 * 27 + 32 * 4 + 32 * 144)]).refused("backbone only")


def test_the_1049_byte_convolution(freeze, arrays, tmp_path):
    freeze(DATA / "fluid/frozen-shifted").refused("conv2d_0.w_0 holds float32 [4]", "one place late")
    (folder := tmp_path / "shifted").mkdir()
    for name, array in zip(sorted(arrays), [np.array([5]), *map(arrays.get, sorted(arrays))], strict=False):
        (folder / name).write_bytes(write_record(array))
    freeze(folder).refused("one place late")


def test_a_checkpoint_given_to_a_command_that_needs_a_bundle(cli):
    cli("bench", FLUID / "single-bare").refused("is a checkpoint", "yolotiny-freeze")


@pytest.mark.parametrize("function", [os.mkdir, eval])
def test_a_pickle_never_runs_code(freeze, tmp_path, function):
    class Payload:
        def __reduce__(self):
            return function, (
                str(tmp_path / "ran") if function is os.mkdir else f"open({str(tmp_path / 'ran')!r}, 'w')",
            )

    freeze({"w": Payload()}).refused("allow-list")
    assert not (tmp_path / "ran").exists()


def zipped(name, data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
    return stream.getvalue()


def tarred(name, size=0, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.linkname = size, kind, "elsewhere"
    return gzip.compress(member.tobuf() + bytes(1024))


def test_huge_claims_and_escaping_paths_are_refused(freeze):
    freeze(struct.pack("<IQIi", 0, 0, 0, 9) + b"\x08\x05\x10\x80\x80\x80\x80\x80\x20" + b"1234").refused("truncated")
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    )
    freeze(zipped("w.npy", header.getvalue())).refused("claims")
    freeze(b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b"x").refused("truncated")
    freeze(zipped("w", bytes(40 << 20))).refused("expands")
    freeze(zipped("w", b"x", zipfile.ZIP_BZIP2)).refused("compression")
    freeze(tarred("w", 2**32)).refused("expands")
    for archive in (zipped("../w", b"x"), tarred("/w"), tarred("a/../../w"), tarred("w", kind=tarfile.SYMTYPE)):
        freeze(archive).refused("outside")


@pytest.mark.parametrize("name", SEEDS)
@given(data=st.data())
def test_mutations_give_an_error_or_a_reading(tmp_path, name, data):
    content = bytearray(SEEDS[name])
    # Structure lies mostly near the two ends.
    places = st.one_of(st.integers(0, 400), st.integers(-400, -1), st.integers(0, len(content) - 1))
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=4)):
        content[place] = byte
    assert exercise(tmp_path, name, bytes(content)) in ("refused", "read")


@pytest.mark.parametrize("name", SEEDS)
@given(share=st.floats(0, 0.999))
def test_no_cut_file_is_accepted(tmp_path, name, share):
    assert exercise(tmp_path, name, SEEDS[name][: int(len(SEEDS[name]) * share)]) == "refused"


@pytest.mark.parametrize("name", SEEDS)
def test_the_undamaged_seeds_are_read(tmp_path, name):
    assert exercise(tmp_path, name, SEEDS[name]) == "read"


def test_read_checkpoint_refuses_damage(tmp_path):
    (path := tmp_path / "cut").write_bytes(SEEDS["single"][:-5])
    with pytest.raises(YolotinyError, match="truncated"):
        read_checkpoint(path)


def test_missing_tensors_are_named_as_the_user_named_them(freeze):
    gone = ("route.bn._mean", "head1.bias", "head0.weight", "tip0.conv.weight")
    state = read_checkpoint(CHECKPOINTS / "paddle-2.6/state-dict.pdparams")
    freeze({name: array for name, array in state.items() if name not in gone}).refused("missing", *gone)


@pytest.mark.parametrize("graph", ["2.6/frozen/model.pdmodel", "3.3/frozen/model.json", "1.8/frozen-folder/__model__"])
@pytest.mark.parametrize(("content", "words"), [(b"", "empty"), (LFS, "Git LFS")], ids=["empty", "lfs"])
def test_a_lost_graph_is_not_passed_over(freeze, tmp_path, graph, content, words):
    source = CHECKPOINTS / f"paddle-{graph}"
    folder = shutil.copytree(source.parent, tmp_path / "f")
    (folder / source.name).write_bytes(content)
    freeze(folder).refused(source.name, words)
