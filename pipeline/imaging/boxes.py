"""Boxes as (N, 4) arrays of pixels. Corners are x1, y1, x2, y2; COCO's form is x, y, width, height."""

import numpy as np
from numpy.typing import ArrayLike


def corners_from_coco(boxes: ArrayLike) -> np.ndarray:
    coco = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.hstack([coco[:, :2], coco[:, :2] + coco[:, 2:]])


def coco_from_corners(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], sizes(corners)])


def sizes(corners: np.ndarray) -> np.ndarray:
    """Widths and heights, (N, 2)."""
    return corners[:, 2:] - corners[:, :2]


def clip(corners: np.ndarray, region: tuple[int, int, int, int]) -> np.ndarray:
    left, top, right, bottom = region
    return corners.clip((left, top, left, top), (right, bottom, right, bottom))


def mirror(corners: np.ndarray, width: float) -> np.ndarray:
    """The same boxes in an image that is flipped left to right."""
    return corners[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)


def transformed(corners: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The upright boxes round these after an affine map (2, 3)."""
    points = corners[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2) @ matrix[:, :2].T + matrix[:, 2]
    return np.hstack([points.min(axis=1), points.max(axis=1)])


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each of the first boxes with each of the second, (N, M)."""
    shared = intersections(first, second)
    return shared / (sizes(first).prod(axis=1)[:, None] + sizes(second).prod(axis=1) - shared).clip(1e-12)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(axis=2)
