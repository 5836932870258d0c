import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms, box_iou

from pipeline import Detector
from pipeline.inference.media import VideoFrame
from pipeline.inference.postprocess import select_detections


@pytest.fixture(scope="module")
def detector(model):
    return Detector.load(model, device="cpu", precision="fp32", batch_size=3)


@pytest.fixture
def photo(scenes):
    return scenes / "val/000001.jpg"


def assert_same(first, second):
    assert first.names == second.names and len(first)
    np.testing.assert_allclose(first.boxes, second.boxes, atol=1e-3)


def test_every_kind_of_input_gives_the_same_boxes(detector, photo, tmp_path):
    Image.open(photo).resize((4000, 3001)).save(photo := tmp_path / "photo.jpg")
    image, expected = Image.open(photo), detector(photo)
    kinds = [
        str(photo),
        photo.read_bytes(),
        image,
        np.asarray(image),
        image.convert("RGBA"),
        np.asarray(image.convert("RGBA")),
    ]
    for found in [*map(detector, kinds), *detector(kinds), *detector(np.stack([np.asarray(image)] * 2))]:
        assert_same(found, expected)
    assert_same(detector(image.convert("L")), detector(np.asarray(image.convert("L").convert("RGB"))))
    assert_same(next(detector.stream([VideoFrame(np.asarray(image), photo, 0)])), expected)
    assert detector([]) == []


def test_boxes_are_in_the_pixels_of_the_upright_original(detector, photo, scenes, tmp_path):
    labels = json.loads((scenes / "annotations/instances_val.json").read_text())["annotations"]
    truth = torch.tensor([label["bbox"] for label in labels if label["image_id"] == 1]) * 8.0
    truth[:, 2:] += truth[:, :2]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photo).resize((1280, 1024)).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "big.jpg", exif=exif)
    assert box_iou(torch.from_numpy(detector(tmp_path / "big.jpg").boxes[:1]), truth).max() > 0.6


def test_streaming_does_not_read_far_ahead(detector, photo):
    taken = []
    next(detector.stream(taken.append(1) or photo for _ in range(1000)))
    assert len(taken) <= 2 * detector.batch_size


@given(st.integers(0, 99), st.sampled_from([1, 5, 100]), st.sampled_from([0.0, 0.5, 1.0]))
def test_selection_equals_plain_nms_over_every_candidate(seed, limit, conf):
    torch.manual_seed(seed)
    corners, scores = torch.rand(300, 2).repeat(1, 2) * 30 + torch.tensor([-9, -9, 20, 20]), torch.rand(300, 3)
    predictions, classes = (scores > conf).nonzero(as_tuple=True)
    kept = batched_nms(corners[predictions], scores[predictions, classes], classes, 0.45)[:limit]
    expected = corners[predictions[kept]], scores[predictions, classes][kept], classes[kept]
    batch = torch.stack([corners, corners]), torch.stack([scores * 0, scores])
    nothing, found = select_detections(*batch, conf, 0.45, limit)
    torch.testing.assert_close(found, expected)
    assert not len(nothing[0])


def test_the_fast_precision_finds_the_same_best_box(model, detector, photo):
    # With NMS off, since rounding may change which of two near-equal boxes it keeps.
    fast, exact = Detector.load(model, device="cpu", iou=1)(photo), detector(photo)
    assert box_iou(torch.from_numpy(fast.boxes), torch.from_numpy(exact.boxes[:1])).max() > 0.95
