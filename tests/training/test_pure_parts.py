import colorsys
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yolotiny.spec.preprocessing import Preprocessing
from yolotiny.training import augment
from yolotiny.training.loading import Sharding
from yolotiny.training.schedule import Schedule

seeds = st.integers(0, 10_000)
inputs = st.builds(
    Preprocessing, st.sampled_from([96, 160]), st.sampled_from([64, 160]), st.sampled_from(["letterbox", "stretch"])
)
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]


def scene(rng, class_id):
    width, height = rng.integers(120, 260, 2)
    w, h = rng.integers(40, 100, 2)
    x, y = rng.integers(width - w), rng.integers(height - h)
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[y : y + h, x : x + w] = COLOURS[class_id]
    return augment.BoxedImage(pixels, np.array([[x, y, x + w, y + h]], float), np.array([class_id]), np.ones(1))


def assert_boxes_cover_their_objects(result):
    assert result.boxes.dtype.kind == "f"
    for class_id, colour in enumerate(COLOURS):
        rows, columns = np.nonzero((np.abs(result.pixels.astype(int) - colour) < 100).all(2))
        boxes = result.boxes[result.class_ids == class_id]
        if len(boxes):
            np.testing.assert_allclose(
                boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.1
            )
            assert (boxes[0, 2:] - boxes[0, :2]).min() >= 5
        elif len(rows):
            assert min(np.ptp(rows), np.ptp(columns)) < 5


@given(seeds, inputs, st.sampled_from(["letterbox", "jitter", "mosaic"]), st.sampled_from([0, 1]))
def test_boxes_cover_their_objects_after_every_augmentation(seed, steps, kind, mirror):
    def make():
        rng = np.random.default_rng(seed)
        scenes = [scene(rng, class_id) for class_id in range(4)]
        placed = {
            "letterbox": lambda: augment.letterbox(scenes[0], steps),
            "jitter": lambda: augment.jitter(scenes[0], steps, rng),
            "mosaic": lambda: augment.mosaic(scenes, steps, rng),
        }[kind]()
        return augment.flip(augment.flip(placed, rng, mirror), rng, vertical=True)

    result = make()
    assert result.size == (steps.width, steps.height)
    assert_boxes_cover_their_objects(result)
    assert np.array_equal(result.pixels, make().pixels)


@given(st.floats(0, 1), st.floats(-1, 1))
def test_hue_wraps_around_the_whole_circle(hue, turn):
    def bgr(h):
        return np.array(colorsys.hsv_to_rgb(h % 1, 1, 1)[::-1]) * 255

    np.testing.assert_allclose(
        augment.shift_hsv(bgr(hue).round().astype(np.uint8).reshape(1, 1, 3), turn, 1, 1).ravel(),
        bgr(hue + turn),
        atol=10,
    )


def test_padding_keeps_the_largest_and_counts_the_lost():
    three = augment.BoxedImage(None, np.array([[0, 0, side, side] for side in (2.0, 9, 5)]), np.arange(3), np.ones(3))
    assert [
        augment.pad_boxes(three, 2)[1].tolist(),
        augment.pad_boxes(three, 2)[2],
        augment.pad_boxes(three, 4)[0][3].tolist(),
    ] == [[1, 2], 1, [0] * 4]


@given(seeds)
def test_classification_crops(seed):
    rng, flat = np.random.default_rng(seed), np.full((30, 200, 3), 100, np.uint8)
    assert augment.random_resized_crop(flat, (64, 32), rng).shape == (32, 64, 3)
    assert 60 <= augment.colour_jitter(flat, rng).min() <= 140
    flat[:, 85:115] = 7
    assert (augment.centre_crop(flat, (32, 32)) == 7).all()


def test_schedule_by_arithmetic():
    rate = Schedule(101, 1.0, warmup=0.1, hold=0.2, floor=0.1)
    assert [rate(step) for step in (0, 4, 9, 30, 65, 100, 500)] == pytest.approx([0.1, 0.5, 1, 1, 0.55, 0.1, 0.1])


def test_restarts_return_to_the_peak():
    rate = Schedule(200, 1.0, warmup=0, restarts=(0.05, 0.15, 0.3, 0.5))
    assert [step for step in range(1, 300) if rate(step) > rate(step - 1)] == [10, 30, 60, 100]


@given(st.integers(1, 40), st.floats(0, 1), st.floats(0, 1), st.lists(st.floats(0, 1), max_size=4))
def test_any_schedule_stays_in_range_and_never_rises_past_its_end(steps, warmup, hold, restarts):
    rates = [Schedule(steps, 1.0, warmup, hold, 0.01, tuple(restarts))(step) for step in range(steps + 20)]
    assert all(0 < rate <= 1 for rate in rates)
    assert max(rates) == 1
    assert all(after <= before for before, after in itertools.pairwise(rates[steps - 1 :]))


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 4), st.sampled_from(["keep", "drop", "pad"]))
def test_shards_are_disjoint_with_a_true_length(count, batch, ranks, rule):
    sharding = Sharding(count, batch, 0, rule, ranks)
    shards = [sharding.batches(0, rank) for rank in range(ranks)]
    seen = [index for shard in shards for step in shard for index in step]
    assert {len(shard) for shard in shards} == {len(sharding)}
    assert len(seen) == (count if rule == "keep" else len(sharding) * batch * ranks)
    assert len(set(seen)) == (count - count % (batch * ranks) if rule == "drop" else count)


def test_the_shuffle_follows_the_seed_and_the_epoch():
    assert (
        Sharding(50, 8, 1).batches(0)
        == Sharding(50, 8, 1).batches(0)
        != Sharding(50, 8, 1).batches(1)
        != Sharding(50, 8, 2).batches(1)
    )
