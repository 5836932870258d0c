"""Anchors that fit a dataset's boxes."""

import numpy as np

from pipeline.imaging.images import Resize, Size, fitted_size
from pipeline.imaging.tiling import Tiling

_ROUNDS = 30


def sizes_in_input(box_sizes: np.ndarray, canvas: Size, resize: Resize, tiling: Tiling | None = None) -> np.ndarray:
    """From rows as `ShardSet.box_sizes` gives them to widths and heights in input pixels, at least 1."""
    if tiling:
        return np.maximum(box_sizes[:, 2:] * tiling.scale, 1)
    fitted = np.array([fitted_size((width, height), canvas, resize) for width, height in box_sizes[:, :2].tolist()])
    return np.maximum(box_sizes[:, 2:] * fitted / box_sizes[:, :2], 1)


def anchor_coverage(sizes: np.ndarray, anchors: list[tuple[float, float]]) -> tuple[float, float]:
    """The mean IoU of a box with its best anchor, and the share of boxes within four times an anchor's sides."""
    shared = np.minimum(sizes[:, None], anchors).prod(axis=2)
    overlaps = shared / (sizes.prod(axis=1)[:, None] + np.prod(anchors, axis=1) - shared)
    misfit = np.abs(np.log(sizes[:, None] / anchors)).max(axis=2)
    return overlaps.max(axis=1).mean(), (misfit.min(axis=1) < np.log(4)).mean()


def fit_anchors(sizes: np.ndarray, count: int) -> list[tuple[float, float]]:
    """K-means, smallest first. It runs on logarithms, because the network predicts a size as a factor of its anchor."""
    points = np.log(sizes)
    # Starting from even quantiles of area needs no seed and spreads the anchors over the range.
    by_area = points[np.argsort(points.sum(axis=1), kind="stable")]
    centres = by_area[((np.arange(count) + 0.5) / count * len(points)).astype(int)]
    for _ in range(_ROUNDS):
        closest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        for cluster in np.unique(closest):
            centres[cluster] = points[closest == cluster].mean(axis=0)
    anchors = np.exp(centres[np.argsort(centres.sum(axis=1), kind="stable")]).round()
    return [(width, height) for width, height in anchors.tolist()]
