import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from pipeline import Detector
from pipeline.data.augment import LabelledPicture
from pipeline.data.crops import random_crop
from pipeline.errors import UserError
from pipeline.imaging.images import load_picture
from pipeline.imaging.tiling import Tiling
from pipeline.inference.merging import Found, merge_tiles
from pipeline.store.model_card import ModelCard
from support import micro_settings, result_of

TILE = (96, 64)
sizes = st.tuples(st.integers(1, 700), st.integers(1, 700))


def seeing_white(canvases):
    """A perfect network: a box round each white patch, as far as the tile shows it."""
    corners, scores = torch.zeros(len(canvases), 64, 4), torch.zeros(len(canvases), 64, 1)
    for image, canvas in enumerate(canvases.numpy()):
        patches = cv2.connectedComponentsWithStats((canvas[..., 0] > 140).astype(np.uint8))[2][1:]
        for row, (x, y, width, height, area) in enumerate(patches.tolist()):
            corners[image, row] = torch.tensor([x, y, x + width, y + height])
            scores[image, row] = 0.5 + (area * 37 % 100) / 250  # A part may outscore the whole.
    return corners, scores


@given(sizes, st.floats(0.2, 2), st.floats(0, 0.75))
def test_tiles_cover_the_image_and_overlap(size, scale, overlap):
    tiling = Tiling(scale, overlap)
    regions = np.array(tiling.regions(size, TILE))
    for axis, (length, side) in enumerate(zip(tiling.scaled(size), TILE, strict=True)):
        starts, stops = np.unique(regions[:, axis]), np.unique(regions[:, axis + 2])
        assert starts[0] == 0 and stops[-1] == length and (stops - starts == min(side, length)).all()
        assert (stops[:-1] - starts[1:] >= overlap * side - 1).all()


@given(st.integers(0, 999), st.sampled_from([6, 40, 150]), st.sampled_from([1.0, 0.5]))
def test_each_object_is_found_once_and_whole_wherever_the_tiles_cut_it(seed, longest, scale):
    rng, pixels, truth = np.random.default_rng(seed), np.zeros((300, 420, 3), np.uint8), []
    for _ in range(12):
        width, height = 2 * rng.integers(2, longest // 2 + 1, 2)
        x, y = 2 * rng.integers(0, ((420 - width) // 2 + 1, (300 - height) // 2 + 1))
        if not pixels[max(0, y - 4) : y + height + 4, max(0, x - 4) : x + width + 4].any():
            pixels[y : y + height, x : x + width] = 255
            truth.append([x, y, x + width, y + height])
    card = ModelCard(None, ["patch"], [1], TILE, "letterbox", Tiling(scale, 0.2))
    for found in Detector(card, seeing_white, batch_size=7)([pixels, pixels]):
        assert sorted(found.boxes.tolist()) == sorted(truth)


def test_merging_keeps_classes_apart_and_the_best_first():
    box = np.array([[82.0, 10, 92, 20]])
    parts = [Found(box, np.array([score]), np.array([kind])) for score, kind in ((0.5, 0), (0.9, 1))]
    tiles = np.array([[0.0, 0, 100, 100], [70, 0, 170, 100]])
    assert merge_tiles(parts, tiles, 0.45, 10).classes.tolist() == [1, 0]
    assert merge_tiles(parts, tiles, 0.45, 1).scores.tolist() == [0.9]


@given(st.integers(0, 999), st.sampled_from([(60, 50), (900, 500)]), st.sampled_from([1.0, 0.5]))
def test_a_crop_keeps_the_scale_and_its_boxes_stay_on_their_pixels(seed, size, scale):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[20:40, 30:54] = 255
    source = LabelledPicture(load_picture(pixels), np.array([[30.0, 20, 54, 40]]), np.array([0]))
    crop = random_crop(source, Tiling(scale, 0.2), TILE, np.random.default_rng(seed))
    shown, scores = seeing_white(torch.from_numpy(crop.picture.pixels[None]))
    assert crop.picture.size == TILE and (crop.corners[:, 2] - crop.corners[:, 0] <= 24 * scale).all()
    if len(crop.corners):
        assert shown[scores[..., 0] > 0].numpy() == pytest.approx(crop.corners, abs=1)


@pytest.fixture
def aerial(dataset, edit_labels):
    """The scenes, each at half its size somewhere in a much larger frame."""

    def spread_out(labels, split):
        for image in labels["images"]:
            path, corner = dataset / split / image["file_name"], np.array([37, 23]) * image["id"] % (550, 400)
            frame = Image.new("RGB", (640, 480), (50, 50, 50))
            frame.paste(Image.open(path).reduce(2), tuple(corner))
            frame.save(path, quality=95)
            image.update(width=640, height=480)
            for label in labels["annotations"]:
                if label["image_id"] == image["id"]:
                    label.update(bbox=(np.array(label["bbox"]) / 2 + [*corner, 0, 0]).tolist(), area=label["area"] / 4)

    for split in ("train", "val"):
        edit_labels(lambda labels, split=split: spread_out(labels, split), split)
    return dataset


def test_small_objects_are_trained_on_crops_and_found_in_tiles_with_no_option(aerial, cli, refused, tmp_path):
    cli("shard", aerial, "out")
    settings = micro_settings(tmp_path / "out", "run", "train.steps=500", "optimizer.lr=0.01", "eval.every_steps=0")
    assert "too small to learn" in refused("train", "quick", *settings, "model.tile_scale=0")
    assert not (tmp_path / "run").exists()
    assert "Chose model.tile_scale=1.0" in cli("train", "quick", *settings)
    cli("eval", "run")
    assert result_of(tmp_path / "run", 500)["AP50"] > 0.5

    model, photo = "run/models/last.safetensors", aerial / "val/000001.jpg"
    labels = json.loads((aerial / "annotations/instances_val.json").read_text())["annotations"]
    truth = torch.tensor([label["bbox"] for label in labels if label["image_id"] == 1])
    truth[:, 2:] += truth[:, :2]
    for options in ({}, {"size": (128, 96), "tile_overlap": 0.4}, {"tile_scale": 0, "size": (640, 480)}):
        assert box_iou(torch.from_numpy(Detector.load(model, **options)(photo).boxes[:1]), truth).max() > 0.5
    cli("predict", model, photo, "--out", "drawn")
    assert len(json.loads((tmp_path / "drawn/detections.json").read_text())) == len(Detector.load(model)(photo))
    cli("eval", model, "--data", "out/val", "--out", "whole", "--tile-scale=0", "--size=96x64")
    whole = json.loads((tmp_path / "whole/metrics.json").read_text())
    assert whole["AP50"] < 0.1 and (whole["size"], whole["tile_scale"]) == ([96, 64], 0)
    assert "one tile" in cli("export", model, ".", "--format", "darknet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 70}, "Use 64"),
        ({"size": (64, 64, 64)}, "not a size"),
        ({"tile_scale": -1}, "from 0 to 4"),
        ({"tile_overlap": 1}, "to 0.75"),
    ],
)
def test_a_size_or_tiling_that_cannot_work_is_refused(options, message, model):
    with pytest.raises(UserError, match=message):
        Detector.load(model, **options)
