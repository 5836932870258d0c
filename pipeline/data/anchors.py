"""Anchors that fit a dataset's boxes."""

import numpy as np

from pipeline.images import Resize, Size, fitted_size

_ROUNDS = 30


def fit_anchors(box_sizes: np.ndarray, count: int, canvas: Size, resize: Resize) -> list[tuple[float, float]]:
    """K-means over box sizes in input pixels, smallest first. `box_sizes` is as `ShardSet.box_sizes` gives it.

    It runs on logarithms, because the network predicts a size as a factor of its anchor.
    """
    fitted = np.array([fitted_size((width, height), canvas, resize) for width, height in box_sizes[:, :2].tolist()])
    points = np.log(np.maximum(box_sizes[:, 2:] * fitted / box_sizes[:, :2], 1))
    # Starting from even quantiles of area needs no seed and spreads the anchors over the range.
    by_area = points[np.argsort(points.sum(axis=1), kind="stable")]
    centres = by_area[((np.arange(count) + 0.5) / count * len(points)).astype(int)]
    for _ in range(_ROUNDS):
        closest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        for cluster in np.unique(closest):
            centres[cluster] = points[closest == cluster].mean(axis=0)
    anchors = np.exp(centres[np.argsort(centres.sum(axis=1), kind="stable")]).round()
    return [(width, height) for width, height in anchors.tolist()]
