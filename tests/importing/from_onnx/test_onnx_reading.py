"""Each family, post-processing and spelling imports to the function that ONNX Runtime computes."""

from dataclasses import replace

import numpy as np
import pytest

import yolotiny
from tests.helpers import DATA, IMAGES, LABELS, PICODET, matched_share, python, without
from tests.importing.from_onnx.families import (
    BLOCKS,
    NAMES,
    PLAIN,
    ULTRALYTICS,
    build,
    nanodet,
    picodet,
    ultralytics,
    yolov5,
    yolox,
)
from tests.importing.from_onnx.spellings import Builder, Grid, Spelling, run, save
from tests.importing.test_postprocessing import assert_same_boxes, imported_and_checked
from yolotiny import YolotinyError
from yolotiny.images.drawn import seeded_images
from yolotiny.importing.choices import Choices
from yolotiny.importing.loading import load_model
from yolotiny.network.layers import Upsample
from yolotiny.spec.preprocessing import NORMALIZATIONS
from yolotiny.spec.spec import Origin

ATTENTIVE = {"blocks": [Builder.attention]}
V5_ANCHORS = {"anchors": "4,6,8,5,9,12,14,20,24,15,30,34", "masks": "3,4,5;0,1,2"}
# The family, how it is built, its post-processing, and the oldest opset that can say it.
FORMS = [
    ("YOLOv8", ultralytics, {}, "decoded", 9),
    ("YOLOv8", ultralytics, {}, "raw", 9),
    ("YOLOv8", ultralytics, {}, "rockchip", 9),
    ("YOLOv8", ultralytics, {}, "nms", 11),
    ("YOLO11", ultralytics, ATTENTIVE, "decoded", 9),
    ("YOLOv10", ultralytics, ATTENTIVE, "top-k", 11),
    ("YOLO26", ultralytics, {**ATTENTIVE, "bins": 1}, "top-k", 11),
    ("YOLO26", ultralytics, {**ATTENTIVE, "bins": 1}, "decoded", 9),
    ("YOLO26", ultralytics, {**ATTENTIVE, "bins": 1}, "raw", 9),
    ("YOLOv5", yolov5, {}, "decoded", 9),
    ("YOLOv5", yolov5, {}, "undecoded", 9),
    ("YOLOv5", yolov5, {}, "raw", 9),
    ("YOLOv5", yolov5, {}, "nms", 11),
    ("YOLOX", yolox, {}, "undecoded", 10),
    ("YOLOX", yolox, {}, "decoded", 10),
    ("YOLOX", yolox, {}, "nms", 11),
    ("NanoDet", nanodet, {}, "undecoded", 11),
    ("PicoDet", picodet, {}, "undecoded", 9),
    ("PicoDet", picodet, {}, "nms", 11),
]


def read(tmp_path, model, spelling=PLAIN, **choices):
    return imported_and_checked(save(model, tmp_path / "my model.onnx", spelling.external), **choices)


def assert_same_function(model, family, seed=0, **options):
    image = model.spec.preprocessing.to_input(seeded_images(1, *model.spec.size))
    boxes, scores = run(build(family, seed=seed, **{**options, "postprocessing": "truth"}), image)
    assert scores.std() > 0.02
    assert_same_boxes(model, image, boxes[0], scores[0])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form[0]} {form[3]}")
def test_each_family_and_postprocessing_gives_the_same_boxes(tmp_path, form, seed):
    name, family, options, postprocessing, oldest = form
    spelling = Spelling.random(100 * FORMS.index(form) + seed, oldest)
    is_decoded = postprocessing in ("decoded", "top-k", "nms")
    anchors = V5_ANCHORS if family is yolov5 and not is_decoded else {}
    source = build(family, spelling, postprocessing=postprocessing, **options)
    model, detail = read(tmp_path, source, spelling, size="96x64", **anchors)
    assert_same_function(model, family, **options)
    assert model.spec.family == name
    assert ("formula" in model.spec.assumed) != is_decoded
    assert ("every box and score equals yolotiny's" in detail) == is_decoded


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_imports_to_one_function_in_any_spelling(tmp_path, seed):
    blocks = np.random.default_rng(seed).choice(BLOCKS, 3).tolist()
    for number in range(3):
        spelling = Spelling.random(10 * seed + number)
        model, _ = read(tmp_path, build(ultralytics, spelling, seed, ULTRALYTICS, blocks=blocks), spelling)
        assert_same_function(model, ultralytics, seed, blocks=blocks)


@pytest.mark.parametrize("half", [False, True])
def test_an_attention_scale_that_float16_rounded_is_kept_as_it_is(tmp_path, half):
    blocks = [lambda b, x: b.attention(x, key_width=2)]
    model, _ = read(tmp_path, build(ultralytics, replace(PLAIN, half=half), blocks=blocks))
    (scale,) = [layer.scale for layer in model.network.layers if layer.kind() == "attention"]
    assert scale == pytest.approx(1448 / 2048 if half else 0.5**0.5, abs=1e-9)


@pytest.mark.parametrize(
    ("family", "options", "defaults"),
    [
        (ultralytics, {}, "unit rgb letterbox 0.7 114 no"),
        (yolov5, {}, "unit rgb letterbox 0.45 114 no"),
        (yolox, {}, "none bgr top-left 0.45 114 no"),
        (nanodet, {}, "imagenet bgr letterbox 0.5 0 yes"),
        (picodet, {}, "imagenet rgb stretch 0.6 128 yes"),
    ],
)
def test_a_familys_defaults_come_with_it_as_assumed(tmp_path, family, options, defaults):
    spec = read(tmp_path, build(family, **options))[0].spec
    names = ("normalize", "channels", "resize", "nms", "padding", "multilabel")
    assert [spec.spelled(every=True)[name] for name in names] == defaults.split()
    assert {"labels", *names[:4]} <= set(spec.assumed)


@pytest.mark.parametrize(
    ("options", "stated"),
    [
        ({"postprocessing": "top-k"}, {"nms": 1, "max_boxes": 30, "multilabel": True}),
        ({"postprocessing": "nms"}, {"nms": 0.5, "score": 0.2, "multilabel": True}),
        ({"postprocessing": "nms", "best_only": True}, {"nms": 0.5, "score": 0.2, "multilabel": False}),
    ],
)
def test_a_selection_states_its_settings_and_gives_the_predictors_detections(tmp_path, options, stated):
    source = build(ultralytics, metadata=ULTRALYTICS, bins=1, **options)
    yolotiny.freeze(save(source, tmp_path / "m.onnx"), tmp_path / "bundle", onnx_only=True)
    predictor = yolotiny.Predictor(tmp_path / "bundle", backend="onnxruntime")
    spec = read(tmp_path, source)[0].spec
    assert {name: (getattr(spec, name), spec.origins[name]) for name in stated} == {
        name: (value, Origin.READ) for name, value in stated.items()
    }
    pixels = seeded_images(1, 96, 64)
    (output,) = run(source, spec.preprocessing.to_input(pixels))
    theirs = np.sort(output[0, :, 4] if options["postprocessing"] == "top-k" else output[:, 6])[::-1][:15]
    assert len(theirs) == 15
    assert predictor(pixels[0], score=0.2).scores[:15] == pytest.approx(theirs, abs=1e-4)


def test_one_class_for_each_box_is_seen_even_where_every_box_is_larger_than_the_image(tmp_path):
    assert not read(tmp_path, build(ultralytics, postprocessing="nms", best_only=True))[0].spec.multilabel


def test_an_nms_across_classes_is_kept(tmp_path):
    assert read(tmp_path, build(ultralytics, bins=1, postprocessing="nms", agnostic=True))[0].spec.rule.agnostic


@pytest.mark.parametrize(
    "options", [{"postprocessing": "top-k", "wrong_classes": True}, {"postprocessing": "nms", "shift": 1.0}]
)
def test_a_selection_that_changes_its_detections_is_not_taken_for_ours(tmp_path, options):
    path = save(build(ultralytics, bins=1, **options), tmp_path / "m.onnx")
    # A formula asks for a network, so the graph cannot be kept as it is.
    with pytest.raises(YolotinyError, match=r"after its top-k or NMS \d+ detections differ"):
        load_model(path, Choices(formula="distances"))


@pytest.mark.parametrize(
    ("opset", "placing"), [(9, ""), (10, ""), (11, "asymmetric"), (13, "half_pixel"), (19, "align_corners")]
)
def test_each_kind_of_bilinear_resizing_passes_the_source_check(tmp_path, opset, placing):
    blocks = [lambda b, x: b.conv(b.bilinear(x, 4, placing), x.width, 5, 4)]
    assert "every box" in read(tmp_path, build(ultralytics, Spelling(opset=opset), blocks=blocks))[1]


def test_another_offset_is_reproduced(tmp_path):
    model, _ = read(tmp_path, build(ultralytics, offset=0.25))
    assert_same_function(model, ultralytics, offset=0.25)


def test_scores_that_are_slightly_off_are_refused(tmp_path):
    b = Builder(PLAIN)
    boxes, scores = ultralytics(b, "truth")
    with pytest.raises(YolotinyError, match=r"the boxes agree, but the scores in \w+, at stride \d+, differ by up to"):
        read(tmp_path, b.model([boxes, b.op("Mul", scores, b.constant(0.99))]))


def test_a_layer_that_was_misread_fails_the_source_check(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "yolotiny.importing.onnx.window_operators.Bilinear", lambda _, factor, **__: Upsample((), factor)
    )
    with pytest.raises(YolotinyError, match="It was not read as ONNX Runtime runs it"):
        yolotiny.freeze(save(build(nanodet), tmp_path / "m.onnx"), tmp_path / "bundle", onnx_only=True)
    assert not (tmp_path / "bundle").exists()


def test_a_graph_that_normalises_its_own_input_is_fed_pixels(tmp_path):
    class Normalising(Builder):
        def image(self):
            centred = self.op("Sub", "images", self.constant(np.reshape([120, 110, 100], (1, 3, 1, 1))))
            return Grid(self.op("Div", centred, self.constant(np.reshape([58, 57, 56], (3, 1, 1)))), 3, 1)

    b = Normalising(PLAIN)
    model, _ = read(tmp_path, b.model(ultralytics(b)))
    assert model.spec.preprocessing.normalize == NORMALIZATIONS["none"]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (NAMES["names"], LABELS),
        ("['circle', \"it's\", '三角']", ("circle", "it's", "三角")),
        ('{"2": "triangle", "0": "circle", "1": "square"}', LABELS),
        ("{0: 'circle', 1: '', 2: 'a, b'}", ("circle", "1", "a, b")),
        ("__import__('os').abort()", ("0", "1", "2")),
    ],
)
def test_labels_are_read_from_the_metadata(tmp_path, caplog, names, labels):
    assert read(tmp_path, build(ultralytics, metadata={"names": names}))[0].spec.labels == labels
    assert ("`names` in its metadata cannot be read" in caplog.text) == (labels[0] == "0")


def test_labels_of_another_count_are_refused_until_given(tmp_path):
    source = build(ultralytics, metadata={"names": "['a', 'b']"})
    with pytest.raises(YolotinyError, match=r"my model\.onnx has 2 labels, but .* 3 classes"):
        read(tmp_path, source)
    assert read(tmp_path, source, labels=LABELS)[0].spec.labels == LABELS


def test_a_missing_licence_is_pointed_out(tmp_path, caplog):
    read(tmp_path, build(ultralytics, metadata=ULTRALYTICS))
    assert "licence" not in caplog.text
    assert read(tmp_path, build(yolov5))[0].spec.license is None
    assert "states no licence. YOLOv5 is published under AGPL-3.0" in caplog.text


def test_paddle2onnxs_picodet_gives_paddledetections_own_detections(tmp_path):
    yolotiny.freeze(DATA / "picodet-xs.onnx", tmp_path / "b", labels=LABELS, interpolation="cubic", onnx_only=True)
    predictor = yolotiny.Predictor(tmp_path / "b")

    def detect(path):
        return predictor(path, score=0.3).to_json()["detections"]

    assert matched_share(detect, PICODET / "expected-detections.json") == 1


def test_it_freezes_without_paddle_and_names_what_a_bare_install_lacks(tmp_path):
    source = save(build(ultralytics, metadata=ULTRALYTICS, **ATTENTIVE), tmp_path / "m.onnx")
    command = ("freeze", "--weights", source, "--onnx-only", "--out", tmp_path / "b")
    bare = python("-c", without("paddle", "openvino", "onnxruntime"), *command)
    assert bare.returncode == 2
    assert 'pip install "yolotiny[runtime]"' in bare.stderr
    done = python("-c", without("paddle", "openvino"), *command)
    assert done.returncode == 0
    assert "pass    source graph" in done.stdout
    assert len(yolotiny.Predictor(tmp_path / "b")(IMAGES[0]))
