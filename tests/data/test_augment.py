import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.schema import AugmentConfig
from pipeline.data.anchors import fit_anchors, sizes_in_input
from pipeline.data.augment import Augmenter, LabelledPicture
from pipeline.data.classes import paired_classes
from pipeline.imaging.images import fit, load_picture

NO_COLOUR = {"hue": 0, "saturation": 1, "brightness": 1}
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]


def source(index, size):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    corners = np.array([[size[0] // 5, size[1] // 4, size[0] * 3 // 4, size[1] * 4 // 5]])
    pixels[corners[0, 1] : corners[0, 3], corners[0, 0] : corners[0, 2]] = COLOURS[index]
    return LabelledPicture(load_picture(pixels, (160, 128)), corners.astype(float), np.array([index]))


@given(st.integers(0, 999), st.sampled_from([1, 4]), st.tuples(*[st.integers(150, 500)] * 2), st.booleans())
def test_boxes_stay_on_their_pixels(seed, count, size, turned):
    canvas = np.empty((128, 160, 3), np.uint8)
    augmenter = Augmenter(
        AugmentConfig(scale=0.5, shift=0.3, vertical_flip=turned / 2, quarter_turn=turned / 2, **NO_COLOUR), "letterbox"
    )
    corners, classes = augmenter.draw(canvas, [source(i, size) for i in range(count)], np.random.default_rng(seed))
    for box, index in zip(corners, classes, strict=True):
        rows, columns = np.nonzero((np.abs(canvas.astype(int) - COLOURS[index]) < 127).all(axis=2))
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.1)


@given(st.integers(0, 999))
def test_a_rotated_box_is_the_upright_one_round_its_pixels(seed):
    canvas = np.empty((256, 256, 3), np.uint8)
    augmenter = Augmenter(AugmentConfig(scale=0, shift=0, rotation=20, **NO_COLOUR), "letterbox")
    (box,), _ = augmenter.draw(canvas, [source(0, (160, 128))], np.random.default_rng(seed))
    rows, columns = np.nonzero((np.abs(canvas.astype(int) - COLOURS[0]) < 127).all(axis=2))
    assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5)


def test_flips_and_quarter_turns_give_all_eight_orientations_exactly():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    picture, seen = LabelledPicture(load_picture(pixels), np.zeros((0, 4)), np.zeros(0, int)), set()
    augmenter = Augmenter(
        AugmentConfig(scale=0, shift=0, vertical_flip=0.5, quarter_turn=0.5, **NO_COLOUR), "letterbox"
    )
    for seed in range(60):
        augmenter.draw(canvas := np.empty_like(pixels), [picture], np.random.default_rng(seed))
        seen.add(canvas.tobytes())
    assert seen == {np.rot90(side, turns).tobytes() for side in (pixels, pixels[::-1]) for turns in range(4)}


def test_mixup_blends_in_a_fifth_image_with_its_boxes():
    sources = [source(index, (200, 160)) for index in (0, 0, 0, 0, 2)]
    canvas, augmenter = np.empty((128, 160, 3), np.uint8), Augmenter(AugmentConfig(mixup=1, **NO_COLOUR), "letterbox")
    corners, classes = augmenter.draw(canvas, sources, np.random.default_rng(0))
    left, top, right, bottom = corners[-1].round().astype(int)
    assert classes[-1] == 2 and 127 <= canvas[top + 2 : bottom - 2, left + 2 : right - 2, 2].min() <= 128


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_without_augmentation_training_sees_what_evaluation_sees(resize):
    canvas, picture = np.empty((128, 160, 3), np.uint8), source(0, (300, 170))
    augmenter = Augmenter(AugmentConfig(scale=0, shift=0, flip=0, **NO_COLOUR), resize)
    corners, _ = augmenter.draw(canvas, [picture], np.random.default_rng(0))
    expected, placement = fit(picture.picture, (160, 128), resize)
    assert np.array_equal(canvas, expected) and np.array_equal(corners, placement.to_canvas(picture.corners))


def test_anchors_find_the_clusters_in_input_pixels():
    sizes = np.array([[640, 480, *size] for size in [(200, 100), (20, 40), (400, 440)] * 30], np.float32)
    assert fit_anchors(sizes_in_input(sizes, (320, 320), "letterbox"), 3) == [(10, 20), (100, 50), (200, 220)]
    assert len(fit_anchors(sizes_in_input(sizes[:1], (320, 320), "stretch"), 9)) == 9


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("cat,sofa,potted plant", {0: 0, 1: 1, 2: 2}),
        ("pottedplant,Cat,couch", {0: 2, 1: 0, 2: 1}),
        ("0,1,2", {0: 0, 1: 1, 2: 2}),
        ("cat,sofa,car", {0: 0, 1: 1}),
        ("x,y,z", {}),
        ("cat,sofa", {0: 0, 1: 1}),
    ],
)
def test_classes_match_by_name_or_by_order_if_they_have_none(dataset, expected):
    assert paired_classes(["cat", "sofa", "potted plant"], dataset.split(",")) == expected


@given(st.integers(0, 999))
def test_a_mosaic_on_objects_shows_a_small_one_from_each_image_whole(seed):
    rng, pixels = np.random.default_rng(seed), np.zeros((128, 160, 3), np.uint8)
    places = rng.uniform(0, 1, (4, 1, 2)) * (148, 116)
    sources = [
        LabelledPicture(load_picture(pixels), np.hstack([at, at + 12]), np.array([n])) for n, at in enumerate(places)
    ]
    augmenter = Augmenter(AugmentConfig(mosaic_on_objects=True, scale=0), "letterbox")
    corners, classes = augmenter.draw(np.empty_like(pixels), sources, rng)
    assert list(classes) == [0, 1, 2, 3] and corners[:, 2:] - corners[:, :2] == pytest.approx(12, abs=1.5)
