import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import simplejpeg

import yolotiny
from benchmarks.damages import class_shifted
from tests.helpers import IMAGES, SHAPES, flip_bit, reseal, snapshot
from yolotiny.bundle.bundle import open_bundle
from yolotiny.bundle.variants import Variant, ranked, with_choice
from yolotiny.datasets.dataset import Sample
from yolotiny.exporting.onnx_writer import float_graph
from yolotiny.measuring import timing
from yolotiny.measuring.accuracy import Accuracy
from yolotiny.measuring.image_sets import divide
from yolotiny.optimizing.quantization import recipe
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.predicting.predictor import loaded_by
from yolotiny.runtimes import machine
from yolotiny.runtimes.choices import DeviceKind, Precision, Runtime
from yolotiny.runtimes.openvino.session import OpenVinoSession
from yolotiny.verifying.accuracy_gate import Loss

DATA = SHAPES / "instances.json"


def prefer_int8(content):
    for variant in content["variants"]:
        variant["images_per_second"] = 9 if variant["precision"] == "int8" else 1
        variant["chosen"] = False


@pytest.fixture(scope="module")
def optimized(letterboxed, tmp_path_factory):
    out = shutil.copytree(letterboxed, tmp_path_factory.mktemp("optimized") / "b")
    yolotiny.optimize(out, data=DATA, max_drop=0.2)
    reseal(out, prefer_int8)
    return out


def test_calibration_and_validation_are_disjoint():
    calibrated, validation = divide([Sample.of(DATA, [])] * 206)
    assert calibrated
    assert sorted(calibrated + validation) == list(range(206))


def test_auto_uses_the_fastest_kept_choice(optimized, letterboxed):
    assert (yolotiny.Predictor(optimized).precision, yolotiny.Predictor(letterboxed).precision) == ("int8", "fp32")
    assert yolotiny.Predictor(optimized, "opencv").precision.startswith("fp32")
    assert yolotiny.evaluate(optimized, DATA).ap50 > 0.8
    assert {check.name: check.status for check in yolotiny.verify(optimized).checks}["precision int8"] == "pass"


def test_verify_covers_the_int8_file(optimized, tmp_path):
    copy = shutil.copytree(optimized, tmp_path / "b")
    flip_bit(copy / "model.int8.onnx")
    assert [check.name for check in yolotiny.verify(copy).checks if check.status == "fail"] == ["hash model.int8.onnx"]


def test_int8_that_is_wrong_on_this_machine_falls_back_aloud(optimized, tmp_path, caplog):
    copy = shutil.copytree(optimized, tmp_path / "b")
    model = onnx.load(copy / "model.int8.onnx")
    next(node for node in model.graph.node if node.op_type == "MaxPool").op_type = "AveragePool"
    onnx.save(model, copy / "model.int8.onnx")
    reseal(copy)
    assert not yolotiny.Predictor(copy).precision.startswith("int8")
    assert "not using int8" in caplog.text
    with pytest.raises(yolotiny.YolotinyError, match="not right in int8"):
        yolotiny.Predictor(copy, precision="int8")
    assert [check.name for check in yolotiny.verify(copy).checks if check.status == "fail"] == ["precision int8"]


def test_a_later_start_compiles_nothing_and_a_damaged_cache_does_no_harm(optimized, tmp_path, monkeypatch):
    def found():
        predictor = yolotiny.Predictor(optimized)
        results = [predictor(IMAGES[0]), *predictor.batch(IMAGES)]
        return predictor.precision, [one.to_json() for one in results]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("yolotiny.predicting.opening._QUICKLY_HASHED_BYTES", 0)
    compiled_afresh = found()
    with monkeypatch.context() as patch:
        patch.setattr(OpenVinoSession, "_compile", None)
        assert found() == compiled_afresh
        copy = shutil.copytree(optimized, tmp_path / "b")
        assert yolotiny.Predictor(copy).precision == "int8"
        flip_bit(copy / "model.int8.onnx")
        with pytest.raises(yolotiny.YolotinyError, match="has changed since it was frozen"):
            yolotiny.Predictor(copy)
    for entry in (tmp_path / "yolotiny/compiled").iterdir():
        flip_bit(entry)
    assert found() == compiled_afresh
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy / "manifest.json"))
    assert found() == compiled_afresh


def test_the_first_start_after_optimize_compiles_nothing(letterboxed, tmp_path, monkeypatch):
    def int8_is_fastest(search, _):
        return {trial: 9 if trial.recipe.quantized else 1 for trial in search.trials}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("yolotiny.optimizing.search.Search.speeds", int8_is_fastest)
    copy = shutil.copytree(letterboxed, tmp_path / "b")
    yolotiny.optimize(copy, data=DATA, max_drop=0.2, backend="openvino")
    monkeypatch.setattr(OpenVinoSession, "_compile", None)
    predictor = yolotiny.Predictor(copy)
    assert predictor.precision.startswith("int8")
    assert len(predictor(IMAGES[0]))


def test_a_start_from_the_cache_outlives_its_bundle(optimized, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    copy = shutil.copytree(optimized, tmp_path / "b")
    expected = yolotiny.Predictor(copy)(IMAGES[0])
    predictor = yolotiny.Predictor(copy)
    shutil.rmtree(copy)
    # A stream needs a model that was not compiled yet.
    assert predictor.batch(IMAGES[:4])[0].boxes == pytest.approx(expected.boxes, abs=0.1)


def test_without_labels_what_disagrees_with_fp32_is_not_kept(cli, own_bundle, monkeypatch):
    int8_attempts = recipe.int8_attempts

    def spoiling(graph, *rest):
        model = open_bundle(own_bundle).read_model()
        flipped = {name: np.flip(array, 0) if array.ndim == 4 else array for name, array in model.weights.items()}
        yield next(int8_attempts(float_graph(replace(model, weights=flipped)), *rest))

    monkeypatch.setattr(recipe, "int8_attempts", spoiling)
    rows = {row["precision"]: row for row in cli("optimize", own_bundle, "--images", SHAPES / "images", "--json").json}
    assert (rows["fp32"]["kept"], rows["fp32"]["ap50"], rows["int8"]["kept"]) == (True, pytest.approx(1), False)
    assert "int8" not in json.dumps(json.loads((own_bundle / "manifest.json").read_text())["files"])
    assert not (own_bundle / "model.int8.onnx").exists()


def test_attempts_go_on_until_one_passes(own_bundle, monkeypatch):
    int8_attempts = recipe.int8_attempts

    def spoilt_then_sound(graph, *rest):
        yield next(
            int8_attempts(float_graph(class_shifted(open_bundle(own_bundle).read_model().folded(), 0, -30)), *rest)
        )
        yield next(int8_attempts(graph, *rest))
        pytest.fail("an attempt has passed already")

    monkeypatch.setattr(recipe, "int8_attempts", spoilt_then_sound)
    assert "int8" in [row.precision for row in yolotiny.optimize(own_bundle, data=DATA, max_drop=0.05) if row.kept]
    assert yolotiny.evaluate(own_bundle, DATA, precision="int8").ap50 > 0.95


def test_a_narrow_pass_is_not_traded_for_a_model_that_is_largely_in_float(own_bundle, monkeypatch):
    int8_attempts = recipe.int8_attempts

    def int8_then_float(graph, *rest):
        quantized = next(int8_attempts(graph, *rest))
        yield quantized
        yield replace(quantized, graph=graph.SerializeToString(), float_share=1)

    monkeypatch.setattr(recipe, "int8_attempts", int8_then_float)
    # Every variant then loses over half of what is allowed.
    monkeypatch.setattr(Loss, "ap50", 0.15)
    yolotiny.optimize(own_bundle, data=DATA, max_drop=0.2)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(own_bundle / "model.int8.onnx").graph.node}


@pytest.mark.parametrize(
    ("on_all", "on_one", "expected"), [(4, 3, True), (4, 3.9, False), (3, 4, False), (40, 30, False)]
)
def test_one_core_must_be_clearly_faster_on_a_small_model(bundle, monkeypatch, on_all, on_one, expected):
    monkeypatch.setattr(
        timing, "stage_times", lambda engine, *_: np.array([[on_all if engine.threads > 1 else on_one]])
    )

    def open_on(threads):
        return open_engine(open_bundle(bundle), EngineChoices("opencv", "cpu", threads=threads or 2))

    assert timing.is_faster_on_one_core(open_on, IMAGES) is expected


@pytest.mark.skipif(machine.usable_cores() < 2, reason="OpenVINO takes no more threads than there are cores")
@pytest.mark.parametrize(
    ("cpu_features", "threads"), [(machine.features(), [1, 2]), ("other", [2, 2])], ids=["this CPU", "another CPU"]
)
def test_a_lone_image_keeps_to_one_core_where_that_was_measured(optimized, tmp_path, cpu_features, threads):
    def measured_so(content):
        for variant in content["variants"]:
            variant.update(single_core=True, cpu_features=cpu_features)

    copy = shutil.copytree(optimized, tmp_path / "b")
    reseal(copy, measured_so)
    predictor = yolotiny.Predictor(copy, "openvino", threads=2)
    alone = predictor(IMAGES[0])
    streamed, _ = predictor.stream(IMAGES[:2])
    np.testing.assert_allclose(alone.boxes, streamed.boxes, atol=1e-3)
    (backend,) = loaded_by(predictor)[1].sessions
    compiled = [backend._compile(route) for route in backend._compiled]
    assert [model.get_property("INFERENCE_NUM_THREADS") for model in compiled] == threads


def test_too_few_images_change_nothing(cli, own_bundle, tmp_path):
    shutil.copy(IMAGES[0], tmp_path)
    before = snapshot(own_bundle)
    cli("optimize", own_bundle, "--images", tmp_path).refused("at least 8")
    assert snapshot(own_bundle) == before


def test_bench_reports_each_kept_precision(cli, optimized):
    rows = cli("bench", optimized, "--backend", "onnxruntime", "--runs", 5, "--json").json["rows"]
    assert {row["precision"] for row in rows} == {"fp32", "fp32+trim", "int8", "int8+trim"}
    for row in rows:
        assert list(row["stages_ms"]) == ["decode", "resize", "network", "boxes"]
        assert row["p99_ms"] >= row["median_ms"] > 0 < row["memory_mb"]


def test_a_bundle_that_was_frozen_again_meanwhile_survives(quick_freeze, monkeypatch):
    bundle = quick_freeze()

    def freeze_meanwhile(*_):
        quick_freeze(score=0.3)

    monkeypatch.setattr("yolotiny.optimizing.search.Search._try_int8", freeze_meanwhile)
    with pytest.raises(yolotiny.YolotinyError, match="newer bundle was kept"):
        yolotiny.optimize(bundle, images=SHAPES / "images")
    assert json.loads((bundle / "manifest.json").read_text())["thresholds"]["score"] == 0.3
    assert yolotiny.verify(bundle).passed


@pytest.fixture
def large_photos(tmp_path):
    (tmp_path / "large").mkdir()
    for path in IMAGES[:12]:
        cv2.imwrite(str(tmp_path / "large" / f"{path.stem}.jpg"), cv2.resize(cv2.imread(str(path)), None, fx=5, fy=5))
    return tmp_path / "large"


@pytest.fixture
def only_fp32(monkeypatch):
    monkeypatch.setattr("yolotiny.optimizing.search.Search._best_shapes", lambda _: [])


@pytest.mark.usefixtures("only_fp32")
def test_reduced_decoding_is_used_once_validated_and_saved_images_keep_their_size(cli, own_bundle, large_photos):
    rows = yolotiny.optimize(own_bundle, images=large_photos, max_drop=0.05)
    assert {row.precision: row.kept for row in rows} == {"fp32": True, "fp32+reduced": True}

    def choose_reduced(content):
        for variant in content["variants"]:
            variant["chosen"] = variant["precision"] == "fp32+reduced"

    reseal(own_bundle, choose_reduced)
    photo = large_photos / "00.jpg"
    predictor = yolotiny.Predictor(own_bundle)
    assert predictor.precision == "fp32+reduced"
    reduced, exact = predictor(photo), yolotiny.Predictor(own_bundle, precision="fp32")(photo)
    assert 0 < np.abs(reduced.boxes - exact.boxes).max() < 20
    cli("predict", own_bundle, photo, "--out", large_photos.parent / "out")
    assert cv2.imread(str(large_photos.parent / "out/00.jpg")).shape == (1600, 1600, 3)


@pytest.mark.usefixtures("only_fp32")
def test_images_that_cannot_be_reduced_do_not_vouch_for_it(own_bundle, large_photos):
    for path in list(large_photos.iterdir()):
        path.write_bytes(cv2.imencode(".bmp", cv2.imread(str(path)))[1].tobytes())
    assert [row.precision for row in yolotiny.optimize(own_bundle, images=large_photos)] == ["fp32"]


@pytest.mark.usefixtures("only_fp32")
def test_reduced_decoding_that_costs_accuracy_is_not_kept(own_bundle, large_photos, monkeypatch):
    decode = simplejpeg.decode_jpeg

    def black_when_reduced(*given, **options):
        return decode(*given, **options) * ("min_width" not in options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", black_when_reduced)
    rows = yolotiny.optimize(own_bundle, images=large_photos)
    assert {row.precision: row.kept for row in rows} == {"fp32": True, "fp32+reduced": False}


def test_a_precision_that_fails_at_first_use_is_reported_and_the_rest_stays(own_bundle, monkeypatch):
    measure = Accuracy.measure

    def refuse_all_but_fp32(engine, *samples_and_settings):
        if engine.plan.precision != Precision():
            raise yolotiny.YolotinyError("It cannot be compiled.")
        return measure(engine, *samples_and_settings)

    def open_lazily(search, recipe, threads=None):
        engine = open_engine(search.draft, EngineChoices("opencv", threads=threads))
        engine.plan = replace(engine.plan, precision=recipe.precision)
        return engine

    monkeypatch.setattr(Accuracy, "measure", refuse_all_but_fp32)
    monkeypatch.setattr("yolotiny.tasks.optimize._BundleSearch.open", open_lazily)
    rows = {row.precision: row for row in yolotiny.optimize(own_bundle, data=DATA, backend="opencv")}
    assert rows["fp32"].kept
    assert rows["bf16"].detail == "not tried: It cannot be compiled."


def timed(**speeds):
    """Variants with these speeds, each less accurate than the one before."""
    return [
        Variant(Precision.parse(name), Runtime.OPENVINO, DeviceKind.CPU, speed, 0.9, place / 1000, 0.01, "", "")
        for place, (name, speed) in enumerate(speeds.items())
    ]


@pytest.mark.parametrize(
    ("first", "second", "picks"),
    [(102, 110, ["bf16", "bf16"]), (110, 102, ["int8", "int8"]), (102, 130, ["bf16", "int8"])],
)
def test_a_tie_goes_to_the_more_accurate_and_noise_does_not_flip_a_choice(first, second, picks):
    earlier = with_choice(timed(bf16=100, int8=first), [])
    later = with_choice(timed(bf16=100, int8=second), earlier)
    assert [str(ranked(variants)[0].precision) for variants in (earlier, later)] == picks


@pytest.mark.parametrize("name", ["int4", "+trim", "int8+reduced+trim", "auto+reduced", ""])
def test_an_unknown_precision_is_refused_with_the_choices(bundle, name):
    with pytest.raises(yolotiny.YolotinyError, match=r"fp32, tf32.*\+reduced"):
        yolotiny.Predictor(bundle, precision=name)
