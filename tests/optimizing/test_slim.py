"""The parts of pruning: channels, refitting, distillation and validation."""

from dataclasses import replace

import numpy as np
import onnx
import paddle
import pytest

import yolotiny
from benchmarks.damages import class_shifted
from tests.helpers import (
    EVERYTHING,
    NEWER_LAYERS,
    SHAPES,
    network_of,
    random_arrays,
    save_darknet,
)
from tests.importing.from_onnx import families
from tests.importing.from_onnx.spellings import Spelling
from yolotiny.bundle.bundle import open_bundle
from yolotiny.measuring.image_sets import ImageSet
from yolotiny.network.blocks import Part
from yolotiny.network.composites.channel_shuffle import ChannelShuffle
from yolotiny.network.layers import Slice
from yolotiny.network.paddle_ops import PaddleOperations
from yolotiny.network.walk import walk
from yolotiny.optimizing.pruning.channels import find_spaces
from yolotiny.optimizing.pruning.distilling import Course, distil, distillation_loss
from yolotiny.optimizing.pruning.lessons import Lessons
from yolotiny.optimizing.pruning.material import image_sets
from yolotiny.optimizing.pruning.ranking import Need, rank, rank_channels
from yolotiny.optimizing.pruning.refitting import Refitter
from yolotiny.optimizing.pruning.shrinking import fitted_pixels
from yolotiny.optimizing.pruning.unshuffling import without_shuffles
from yolotiny.optimizing.pruning.validation import Validator
from yolotiny.optimizing.pruning.widths import ladder
from yolotiny.predicting.opening import unsaved_engine, unsaved_session
from yolotiny.training.training_ops import TrainingOperations
from yolotiny.verifying.accuracy_gate import Gate, Limits

COCO = SHAPES / "instances.json"
# A shortcut, a depthwise layer, squeeze-excite and a concat, all on channels that may go.
JOINED = """
[net]|width=32|height=32
[convolutional]|batch_normalize=1|filters=16|size=3|stride=2|pad=1|activation=leaky
[convolutional]|batch_normalize=1|filters=16|size=3|pad=1|activation=relu
[shortcut]|from=0|activation=linear
[convolutional]|batch_normalize=1|filters=16|groups=16|size=3|pad=1|activation=relu
[avgpool]
[convolutional]|filters=12|activation=relu
[convolutional]|filters=16|activation=logistic
[scale_channels]|from=3
[convolutional]|batch_normalize=1|filters=24|size=3|pad=1|activation=leaky
[route]|layers=-1,-2
[convolutional]|filters=7|activation=linear
[yolo]|classes=2|num=1|anchors=4,5|mask=0
""".replace("|", "\n")


def model_of(cfg, folder):
    yolotiny.freeze(save_darknet(folder, cfg), folder / "b", onnx_only=True)
    return open_bundle(folder / "b").read_model()


def noise(model, count=32):
    width, height = model.spec.size
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def heads(model, pixels):
    return np.concatenate(
        [one.ravel() for one in unsaved_session(model).run(model.spec.preprocessing.to_input(pixels)).values()]
    )


def course_of(tutor, seed=0, *, trust=1.0):
    samples = ImageSet.read(tutor.spec.labels, COCO, SHAPES / "images", None, "").samples
    return Course(Lessons(samples, [np.ones(len(sample.boxes)) for sample in samples], seed=seed), tutor, trust)


def spaces_in(spaces, layer):
    return [space for space, _ in spaces.places[layer]]


def test_joined_channels_go_together():
    spaces = find_spaces(network_of(JOINED))
    (joined,), (squeezed,), (last,) = (spaces_in(spaces, layer) for layer in (0, 5, 8))
    assert spaces.free == (joined, squeezed, last)
    assert [spaces_in(spaces, layer) for layer in (1, 3, 6, 9)] == [[joined]] * 3 + [[joined, last]]
    assert spaces.staying(9, {joined: np.array([1, 3]), last: np.array([23])}).tolist() == [23, 25, 27]


def family_model(family, folder, **options):
    onnx.save(
        families.build(family, Spelling(opset=13), metadata=families.ULTRALYTICS, **options), folder / "model.onnx"
    )
    yolotiny.freeze(folder / "model.onnx", folder / "b", onnx_only=True)
    return open_bundle(folder / "b").read_model()


FAMILIES = {
    "yolov8": (families.ultralytics, {}),
    "yolo11": (families.ultralytics, {"blocks": (families.c2f, families.Builder.attention)}),
    "yolo26": (families.ultralytics, {"bins": 1}),
    "yolox": (families.yolox, {}),
    "nanodet": (families.nanodet, {}),
    "picodet": (families.picodet, {}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_channels_that_nothing_reads_go_from_splits_and_shuffles_without_a_change(name, tmp_path):
    family, options = FAMILIES[name]
    original = family_model(family, tmp_path, **options)
    model = without_shuffles(original)
    pixels = noise(model, 4)
    np.testing.assert_allclose(heads(model, pixels), heads(original, pixels), atol=1e-4)
    assert not any(isinstance(layer, ChannelShuffle) for layer in model.network.layers)
    spaces = find_spaces(model.network)
    kept = {space: np.arange(spaces.widths[space])[::-2][::-1] for space in spaces.free}
    weights = dict(model.weights)
    for block in (block for block in model.network.live_blocks if block.conv.groups == 1):
        stays = np.isin(np.arange(block.inputs), spaces.staying(block.conv.sources[0], kept))
        weights[block.kernel] = weights[block.kernel] * stays[:, None, None]
    model = replace(model, weights=weights)
    narrow = Refitter(model, spaces, pixels).narrowed(kept)
    np.testing.assert_allclose(heads(narrow, pixels), heads(model, pixels), atol=1e-3)
    splits = [
        (old, new)
        for old, new in zip(model.network.layers, narrow.network.layers, strict=True)
        if isinstance(old, Slice)
    ]
    assert any(new.stop - new.start < old.stop - old.start for old, new in splits)
    assert set(rank_channels(model, spaces, pixels)) == set(spaces.free)


@pytest.mark.parametrize("name", ["yolov8", "yolo26", "yolox"])
def test_distillation_mends_the_boxes_and_the_scores_of_each_kind_of_head(name, tmp_path, monkeypatch):
    monkeypatch.setattr("yolotiny.optimizing.pruning.distilling._WARM_UP_STEPS", 5)
    family, options = FAMILIES[name]
    model = family_model(family, tmp_path, **options)
    # The tutor alone is to decide.
    course = course_of(model, trust=1e4)
    hurt = {block.kernel: 0.6 * model.weights[block.kernel] for block in model.network.head_blocks}
    hurt = replace(model, weights={**model.weights, **hurt})
    mended = distil(hurt, course, range(60))
    inputs = model.spec.preprocessing.to_input(fitted_pixels(model, course.lessons))
    wanted, before, after = (unsaved_session(one).run(inputs).popitem()[1] for one in (model, hurt, mended))
    for part, (start, stop) in model.network.first_head.channels.items():
        errors = [np.abs(one - wanted)[:, start:stop].mean() for one in (before, after)]
        assert errors[1] < 0.8 * errors[0], part


def test_a_copy_of_a_channel_is_needed_last_and_costs_nothing():
    values = np.random.default_rng(0).normal(size=(500, 3)) * [1, 3, 2]
    ranking = rank([Need(np.cov(values[:, [0, 1, 2, 1]].T), np.eye(4))])
    assert ranking.order.tolist() == [1, 2, 0, 3]
    np.testing.assert_allclose(ranking.losses[2:], [values[:, 0].var(), 0, 0], atol=0.02)


def test_copied_channels_are_removed_without_changing_the_function(tmp_path):
    model = model_of(JOINED, tmp_path)
    weights = {name: values.copy() for name, values in model.weights.items()}
    spaces = find_spaces(model.network)
    (joined,) = spaces_in(spaces, 0)
    for block in model.network.blocks:
        if spaces_in(spaces, block.index) == [joined]:
            for name in block.names.values():
                weights[name][8:] = weights[name][:8]
    model = replace(model, weights=weights)
    pixels = noise(model)
    kept = {joined: np.sort(rank_channels(model, spaces, pixels)[joined].order[:8])}
    narrow = Refitter(model, spaces, pixels).narrowed(kept)
    assert sorted(kept[joined] % 8) == list(range(8))
    assert [block.conv.filters for block in narrow.network.blocks] == [8, 8, 8, 12, 8, 24, 7]
    expected = heads(model, pixels)
    assert np.std(heads(narrow, pixels) - expected) < 0.05 * expected.std()


@pytest.mark.parametrize("cfg", [EVERYTHING, NEWER_LAYERS, JOINED], ids=["everything", "newer", "joined"])
def test_every_plan_is_a_network_that_runs(cfg, tmp_path):
    model = model_of(cfg, tmp_path)
    spaces = find_spaces(model.network)
    pixels = noise(model, 8)
    refitter = Refitter(model, spaces, pixels)
    plans = ladder(spaces, rank_channels(model, spaces, pixels), model.spec.size)
    np.testing.assert_allclose(heads(refitter.narrowed(plans[0]), pixels), heads(model, pixels), atol=0.01)
    narrowest = refitter.narrowed({space: np.arange(2) for space in spaces.free})
    assert heads(narrowest, pixels).shape == heads(model, pixels).shape
    assert all(len(kept) % 8 == 0 or len(kept) == spaces.widths[space] for space, kept in plans[-1].items())


def test_the_curvature_is_the_losses_second_derivative():
    head = network_of(JOINED).first_head
    target = np.random.default_rng(0).normal(size=(1, 7, 1, 1))

    def loss(values):
        return float(distillation_loss(PaddleOperations({}), paddle.to_tensor(values), target, head))

    steps = 1e-3 * np.eye(7).reshape(7, 1, 7, 1, 1)
    second = [(loss(target + step) + loss(target - step) - 2 * loss(target)) / 1e-6 for step in steps]
    np.testing.assert_allclose(head.curvature(target).ravel(), second, rtol=1e-3)


@pytest.mark.parametrize("window", ["size=3\npad=1", "size=5\npad=1\nstride=2", "size=3\nstride=2\npad_before=0"])
def test_the_fast_depthwise_convolution_has_paddles_gradients(window):
    network = network_of(JOINED.replace("groups=16\nsize=3\npad=1", f"groups=16\n{window}"))
    arrays = random_arrays(network)
    learned = [block.kernel for block in network.live_blocks] + [network.head_blocks[0].names[Part.BIAS]]
    image = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    gradients = []
    for kind in (PaddleOperations, TrainingOperations):
        tensors = {name: paddle.to_tensor(one, stop_gradient=name not in learned) for name, one in arrays.items()}
        walk(network, kind(tensors), paddle.to_tensor(image))[0].square().mean().backward()
        gradients.append(np.concatenate([tensors[name].grad.numpy().ravel() for name in learned]))
    np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_student_learns_at_a_small_size_what_plain_shrinking_loses(bundle):
    model = open_bundle(bundle).read_model().folded()
    small = model.at_size((96, 96))
    validator = validator_of(model, Limits(0.01))
    before, after = (validator(one).loss.ap50 for one in (small, distil(small, course_of(model, trust=0), range(300))))
    assert after < 0.5 * before


def test_the_same_seed_distils_the_same_weights_and_another_does_not(bundle):
    model = open_bundle(bundle).read_model().folded().at_size((96, 96))
    last = model.network.head_blocks[-1].kernel
    first, again, other = (distil(model, course_of(model, seed), range(4)).weights[last] for seed in (0, 0, 1))
    assert (np.array_equal(first, again), np.array_equal(first, other)) == (True, False)


def validator_of(model, limits, images=None):
    images = images or ImageSet.read(model.spec.labels, COCO, SHAPES / "images", None, "")
    return Validator(model, Gate.on(unsaved_engine(model), images, limits, "it"))


def test_a_lost_class_fails_whatever_the_mean_allows(bundle):
    model = open_bundle(bundle).read_model()
    weights = {name: values.copy() for name, values in model.weights.items()}
    for block in model.network.head_blocks:
        weights[block.names[Part.BIAS]][5::8] = -1000
    trial = validator_of(model, Limits(0.4))(replace(model, weights=weights))
    assert (trial.drop < 0.4, list(trial.loss.classes), trial.passed) == (True, ["circle"], False)


def test_a_model_that_is_unlike_the_original_fails_though_a_few_labels_show_no_loss(bundle):
    model = open_bundle(bundle).read_model()
    smaller_boxes = model.network.with_anchors(tuple((0.85 * w, 0.85 * h) for w, h in model.network.layout.anchors))
    images = ImageSet.read(model.spec.labels, COCO, SHAPES / "images", None, "").part(range(6))
    validator = validator_of(model, Limits(0.01, given_ap_drop=1), images)
    trial = validator(model.with_network(smaller_boxes))
    assert (trial.loss.ap50 <= 0.01, trial.passed, validator.original.passed) == (True, False, True)
    assert validator.images_to_tell(validator.original) > 100


def test_a_class_with_one_box_does_not_block_a_model_that_agrees_on_the_rest(bundle):
    model = open_bundle(bundle).read_model()
    images = ImageSet.read(model.spec.labels, COCO, SHAPES / "images", None, "")
    without = [sample for sample in images.samples if 0 not in sample.class_ids]
    with_one = next(sample for sample in images.samples if (sample.class_ids == 0).sum() == 1)
    validator = validator_of(model, Limits(0.01, given_ap_drop=1), replace(images, samples=[*without, with_one]))
    trial = validator(class_shifted(model.folded(), 0, -30))
    assert (trial.loss.ap50 > 0.3, trial.passed, trial.objections) == (True, True, [])


def test_fitting_searching_and_reporting_share_no_image(bundle):
    sets = image_sets(ImageSet.read(open_bundle(bundle).spec.labels, None, SHAPES / "images", None, ""))
    assert sorted(path for one in sets for path in one.paths) == sorted((SHAPES / "images").iterdir())
    assert [len(one.paths) for one in sets] == [12, 6, 6]
