"""A rank's share of a step, as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.data.augment import Labels
from pipeline.data.records import CROWD
from pipeline.imaging.images import Size

_BLANK_BOXES = 128


class Targets(NamedTuple):
    """Each image's labels, padded to a common length. Boxes are corners in input pixels."""

    boxes: Tensor  # (images, rows, 4)
    classes: Tensor  # (images, rows)
    present: Tensor  # (images, rows), false for padding
    crowds: Tensor  # (images, crowd rows, 4), padded with empty boxes


class Batch(NamedTuple):
    images: Tensor  # (images, height, width, 3), RGB, uint8
    targets: Targets

    @property
    def size(self) -> Size:
        return self.images.shape[2], self.images.shape[1]

    def split(self, count: int) -> list["Batch"]:
        """Into micro-batches whose sizes differ by one at most, so that BatchNorm never gets a small remainder."""
        parts = zip(*(tensor.tensor_split(count) for tensor in (self.images, *self.targets)), strict=True)
        return [Batch(images, Targets(*targets)) for images, *targets in parts]


def blank_batch(images: int, size: Size, device: torch.device) -> Batch:
    """Black images with as many boxes as a busy mosaic has, for a pass whose result is not used."""
    labels = np.tile(np.array([0, 0, *size], np.float32), (_BLANK_BOXES, 1)), np.zeros(_BLANK_BOXES, np.int64)
    pixels = torch.zeros(images, size[1], size[0], 3, dtype=torch.uint8, device=device)
    return Batch(pixels, pad_targets([labels] * images, device))


def pad_targets(labels: Sequence[Labels], device: torch.device) -> Targets:
    crowd_counts = [int((classes == CROWD).sum()) for _, classes in labels]
    rows = _padded_length(max(len(classes) for _, classes in labels))
    # Padding is a real one-pixel box, so that its masked-out terms stay finite.
    corners = np.tile(np.array([0, 0, 1, 1], np.float32), (len(labels), rows, 1))
    class_indices = np.zeros((len(labels), rows), np.int64)
    present = np.zeros((len(labels), rows), bool)
    crowds = np.zeros((len(labels), _padded_length(max(crowd_counts)), 4), np.float32)
    for image, (image_corners, classes) in enumerate(labels):
        is_object = classes != CROWD
        count = len(classes) - crowd_counts[image]
        corners[image, :count], class_indices[image, :count] = image_corners[is_object], classes[is_object]
        present[image, :count] = True
        crowds[image, : crowd_counts[image]] = image_corners[~is_object]
    tensors = map(torch.from_numpy, (corners, class_indices, present, crowds))
    if device.type == "cuda":
        tensors = map(Tensor.pin_memory, tensors)
    return Targets(*(tensor.to(device, non_blocking=True) for tensor in tensors))


def _padded_length(count: int) -> int:
    """A power of two: few distinct shapes, and no box is ever cut off. The compiler would treat a length of 1 apart."""
    return 1 << max(1, count - 1).bit_length()
