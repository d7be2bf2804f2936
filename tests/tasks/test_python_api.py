"""Every job from Python: the functions, what they take, and how their results show themselves."""

import copy
import inspect
import json
import pickle
import shutil
from dataclasses import asdict
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import typer.main
from PIL import Image

import yolotiny
from tests.helpers import DATA, FLUID, IMAGES, LABELS, SHAPES
from yolotiny.cli.main import build_app

COCO = SHAPES / "instances.json"
MARKUP = "<b>&"
COMMAND_OF = {"evaluate": "eval", "export_model": "export"}
FUNCTIONS = [name for name in yolotiny.__all__ if name.islower()]


@pytest.fixture(scope="module")
def predictor(bundle):
    return yolotiny.Predictor(bundle)


def cells(result):
    """Parse a notebook's table, which fails if a user's text became markup."""
    page = result._repr_html_()
    table = ElementTree.fromstring(page[page.index("<table>") : page.index("</table>")] + "</table>")
    return [[cell.text for cell in row] for row in table.iter("tr")]


def assert_shows_itself(result, rows):
    assert type(result) is getattr(yolotiny, type(result).__name__)
    assert str(result) == repr(result)
    assert len(repr(result).splitlines()) == 1
    assert len(repr(result)) < 300
    frame = result.to_pandas()
    header, *shown = cells(result)
    assert (header, len(shown), len(frame)) == (list(frame.columns), min(rows, 100), rows)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "read_checkpoint"])
def test_a_function_takes_its_commands_flags(name):
    command = typer.main.get_command(build_app()).commands[COMMAND_OF.get(name, name)]
    only_on_the_command_line = {"as_json", "config", "junit", "markdown", "log_file", "preview"}
    flags = {one.name for one in command.params} - only_on_the_command_line
    # There it is for those files alone.
    flags -= {"overwrite"} if name in ("inspect", "train", "verify") else set()
    assert set(inspect.signature(getattr(yolotiny, name)).parameters) == flags


def test_freeze_returns_the_manifest_with_its_checks(tmp_path):
    frozen = yolotiny.freeze("demo", tmp_path / "b", onnx_only=True, labels=["a", MARKUP, "c"])
    stored = json.loads((tmp_path / "b/manifest.json").read_text())
    assert isinstance(frozen, dict)
    assert json.loads(json.dumps(frozen)).items() <= stored.items()
    assert [(check.name, check.status) for check in frozen.checks][:2] == [
        ("audit", "pass"),
        ("parameters model.onnx", "pass"),
    ]
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert (twin, twin.checks) == (frozen, frozen.checks)
    assert_shows_itself(frozen, len(frozen.checks))
    found = yolotiny.Predictor(tmp_path / "b").batch(IMAGES)
    assert any(MARKUP in row for one in found for row in cells(one))
    assert not any(MARKUP in one._repr_html_() for one in found)


def test_a_caller_sees_that_the_audit_was_skipped(everything, tmp_path):
    assert yolotiny.freeze(everything, tmp_path / "b", onnx_only=True).checks[0].status == "skip"


def test_inspect_and_convert_give_what_their_commands_print(cli, tmp_path):
    source = FLUID / "single-momentum"
    listing = yolotiny.inspect(source)
    assert json.loads(json.dumps(listing.to_json())) == cli("inspect", source, "--json").json
    assert_shows_itself(listing, listing.totals.tensors)
    conversion = yolotiny.convert(FLUID / "folder", tmp_path / "a.pdparams", select="conv2d_0.")
    assert list(pickle.loads((tmp_path / "a.pdparams").read_bytes())) == ["conv2d_0.w_0"]
    assert_shows_itself(conversion, len(conversion.dropped))
    difference = yolotiny.inspect(FLUID / "folder", diff=tmp_path / "a.pdparams")
    assert (difference.same, sorted(difference.only_in_first)) == (1, sorted(conversion.dropped))
    assert_shows_itself(difference, len(conversion.dropped))


def test_inspect_returns_the_problems_of_a_damaged_file(tmp_path):
    (tmp_path / "cut").write_bytes((FLUID / "single-bare").read_bytes()[:-100])
    assert "truncated" in yolotiny.inspect(tmp_path / "cut").problems[0]


def test_bench_verify_and_diagnose_show_themselves(letterboxed):
    timed = yolotiny.bench(letterboxed, backend="opencv", runs=2)
    assert [(row.backend, row.precision) for row in timed.rows] == [("opencv", "fp32")]
    assert_shows_itself(timed, 1)
    verdict = yolotiny.verify(letterboxed, max_size_mb=0.001)
    assert "Failed: size" in repr(verdict)
    assert_shows_itself(verdict, len(verdict.checks))
    diagnosis = yolotiny.diagnose(letterboxed, images=SHAPES / "images")
    assert_shows_itself(diagnosis, len(diagnosis.suggested) + len(diagnosis.untested))


def test_a_run_from_python_values_is_the_commands_own(cli, tmp_path):
    values = {"size": (96, 64), "labels": LABELS, "masks": [[3, 4, 5], [0, 1, 2]], "freeze": 2, "restarts": [0.5]}
    run = yolotiny.train(COCO, tmp_path / "run", weights="demo", epochs=np.int64(1), workers=0, **values)
    assert_shows_itself(run, 1)
    assert "data:image/png" in run._repr_html_()
    typed = ("--size", "96x64", "--masks", "3,4,5;0,1,2", "--freeze", 2, "--restarts", 0.5)
    assert cli("train", "--resume", "--out", run.path, *typed).status == 0
    assert yolotiny.freeze(run.path, tmp_path / "b", onnx_only=True)["labels"] == list(LABELS)


def test_evaluate_and_compare_take_a_predictor_as_it_was_loaded(bundle, letterboxed):
    loaded = yolotiny.Predictor(bundle, backend="opencv")
    result = yolotiny.evaluate(loaded, COCO)
    assert asdict(result) == asdict(yolotiny.evaluate(bundle, COCO, backend="opencv"))
    assert (result.backend, result.number_format) == ("opencv", "fp32")
    assert_shows_itself(result, len(LABELS))
    assert_shows_itself(result.outcomes, len(result.outcomes))
    comparison = yolotiny.compare(loaded, letterboxed, COCO)
    assert comparison.ap["old"] == result.ap
    # AP50 and AP, the classes, two sizes, and three figures at the threshold.
    assert_shows_itself(comparison, 2 + len(LABELS) + 2 + 3)
    with pytest.raises(yolotiny.YolotinyError, match="already loaded"):
        yolotiny.evaluate(loaded, COCO, backend="paddle")


def test_a_score_that_was_meant_as_a_threshold_is_pointed_out(cli, bundle):
    assert "--threshold 0.5" in cli("eval", bundle, "--data", COCO, "--score", 0.5).err


def test_stream_takes_a_folder_and_names_what_it_leaves_out(predictor, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo/deep").mkdir(parents=True)
    paths = [shutil.copy(IMAGES[0], "demo/a.JPG"), shutil.copy(IMAGES[1], "demo/deep/b.jpg")]
    (tmp_path / "demo/notes.txt").write_text("x")
    for found in (list(predictor.stream("demo")), predictor.batch(tmp_path / "demo")):
        assert [one.source[-len(path) :] for one, path in zip(found, paths, strict=True)] == paths
        assert [len(one) for one in found] == [len(predictor(path)) for path in IMAGES[:2]]
    assert ".txt" in caplog.text
    assert "data:image/jpeg" in found[0]._repr_html_()
    assert_shows_itself(found[0], len(found[0]))


def test_rgb_arrays_give_the_boxes_of_their_file(bundle, predictor):
    rgb = yolotiny.Predictor(bundle, channels="RGB")
    photo = Image.open(IMAGES[0])
    pixels = np.array(photo)
    right = predictor(photo).scores
    assert not np.array_equal(predictor(pixels).scores, right)
    with_alpha = np.array(photo.convert("RGBA"))
    every_way = [rgb(pixels), rgb(with_alpha), rgb(photo), *rgb.batch(pixels[None]), *rgb.stream(iter([pixels]))]
    for found in [*every_way, *rgb.stream([pixels, photo]), pickle.loads(pickle.dumps(rgb))(pixels)]:
        np.testing.assert_allclose(found.scores, right, atol=1e-4)
    assert np.array_equal(pixels, np.array(photo))
    frame, same_in_bgr = (list(one.video(DATA / "conveyor.mp4", every=60))[1] for one in (rgb, predictor))
    assert np.array_equal(frame.image, cv2.cvtColor(same_in_bgr.image, cv2.COLOR_BGR2RGB))
    assert frame._repr_html_() == same_in_bgr._repr_html_()


def test_supervision_gets_the_same_boxes(predictor):
    found = predictor(IMAGES[0])
    converted = found.to_supervision()
    np.testing.assert_allclose(converted.xyxy, found.boxes)
    assert (converted.class_id.tolist(), converted["class_name"].tolist(), converted.confidence.tolist()) == (
        found.class_ids.tolist(),
        found.labels.tolist(),
        found.scores.tolist(),
    )
    assert len(found[:0].to_supervision()) == 0


def public_callables(predictor):
    methods = [predictor.__call__, predictor.batch, predictor.stream, predictor.video]
    return [*(getattr(yolotiny, name) for name in FUNCTIONS), yolotiny.Predictor, *methods]


def test_any_wrongly_typed_argument_is_named(predictor):
    for function in public_callables(predictor):
        parameters = inspect.signature(function).parameters
        required = {name: "x" for name, one in parameters.items() if one.default is one.empty}
        for name in parameters.keys() - {"image", "images"}:
            with pytest.raises(yolotiny.YolotinyError, match=f"{name} cannot be <object"):
                function(**{**required, name: object()})


def test_an_unknown_or_missing_argument_is_our_error_and_still_a_type_error(predictor):
    for function in public_callables(predictor):
        with pytest.raises(yolotiny.YolotinyError, match="no argument 'colour'"):
            function(colour=1)
    with pytest.raises(TypeError, match="The nearest is 'score'"):
        predictor(IMAGES[0], scores=0.5)
    with pytest.raises(yolotiny.YolotinyError, match=r"missing.*'data'"):
        yolotiny.evaluate("bundle")


@pytest.mark.parametrize(
    "wrong",
    [
        {"score": "0.5"},
        {"score": float("nan")},
        {"max_boxes": 2.5},
        {"agnostic": "no"},
        {"classes": [None]},
        {"classes": [0.5]},
        {"class_score": {"circle": "high"}},
        {"class_score": [0.5]},
    ],
)
def test_a_wrong_value_in_a_call_is_our_error(predictor, wrong):
    with pytest.raises(yolotiny.YolotinyError):
        predictor(IMAGES[0], **wrong)


def test_numpy_values_are_as_good_as_pythons(predictor):
    found = predictor(IMAGES[0], np.float32(0.5), np.array(0.45), np.int64(9), classes=np.arange(3), agnostic=np.False_)
    assert found.to_json() == predictor(IMAGES[0], 0.5, 0.45, 9.0).to_json()


def test_a_whole_float_counts_as_an_int(predictor):
    assert (
        yolotiny.evaluate(predictor, COCO, max_boxes=1.0).ap == yolotiny.evaluate(predictor, COCO, max_boxes=1).ap < 0.8
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: yolotiny.boxes.iou("a", "b"),
        lambda: yolotiny.boxes.nms([[0, 0, 1, 1]], [1], "high"),
        lambda: yolotiny.grids.image_grid(None),
        lambda: yolotiny.grids.channel_grid(np.zeros((1, 2, 2)), side="wide"),
        lambda: yolotiny.train(COCO, size=[[1], [1, 2]]),
    ],
)
def test_the_helpers_refuse_wrong_arguments_too(call):
    with pytest.raises(yolotiny.YolotinyError):
        call()
