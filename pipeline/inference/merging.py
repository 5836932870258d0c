"""One image's detections from those of its tiles."""

from typing import NamedTuple

import numpy as np

from pipeline.imaging import boxes

EDGE_SHARE = 0.01  # of a tile: a box that ends this close to its edge may go on beyond it
_OUTWARD = np.array([-1, -1, 1, 1])


class Found(NamedTuple):
    corners: np.ndarray  # (N, 4) in the pixels of the original
    scores: np.ndarray
    classes: np.ndarray


def merge_tiles(found: list[Found], tiles: np.ndarray, iou: float, max_detections: int) -> Found:
    """`tiles` (T, 4) are the regions that were searched, in the pixels of the original. The result is best first.

    Boxes from two tiles are one object if they agree where both tiles can see. The better box stays, and any side of
    it that its tile had cut off is taken from the other.
    """
    corners, scores, classes = (np.concatenate(column) for column in zip(*found, strict=True))
    seen = tiles.repeat([len(part.scores) for part in found], axis=0)
    whole_image = np.append(tiles[:, :2].min(axis=0), tiles[:, 2:].max(axis=0))
    margin = EDGE_SHARE * boxes.sizes(tiles).max()

    def cut_sides(index: int | slice) -> np.ndarray:
        return (abs(corners[index] - seen[index]) < margin) & (abs(seen[index] - whole_image) > margin)

    waiting = np.argsort(-scores, kind="stable")
    waiting = waiting[~_is_scrap(corners, cut_sides(slice(None)), tiles, margin)[waiting]]
    kept: list[int] = []
    while len(waiting) and len(kept) < max_detections:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        while (same := _same_object(best, waiting, corners, classes, seen, iou)).any():
            twins, waiting = waiting[same], waiting[~same]
            furthest = twins[(seen[twins] * _OUTWARD).argmax(axis=0)], np.arange(4)  # for each side
            grows = cut_sides(best) & ((seen[furthest] - seen[best]) * _OUTWARD > 0)
            corners[best, grows], seen[best, grows] = corners[furthest][grows], seen[furthest][grows]
    return Found(corners[kept], scores[kept], classes[kept])


def _is_scrap(corners: np.ndarray, cut_sides: np.ndarray, tiles: np.ndarray, margin: float) -> np.ndarray:
    """The cut end of an object, which lies wholly inside another tile that sees more of it."""
    scrap = np.zeros(len(corners), bool)
    for index in np.flatnonzero(cut_sides.any(axis=1)):
        room = (tiles - corners[index]) * _OUTWARD
        scrap[index] = (room >= np.where(cut_sides[index], 2 * margin, -margin / 2)).all(axis=1).any()
    return scrap


def _same_object(
    best: int, others: np.ndarray, corners: np.ndarray, classes: np.ndarray, seen: np.ndarray, iou: float
) -> np.ndarray:
    shared_view = _intersection(seen[best], seen[others])
    ours, theirs = _intersection(corners[best], shared_view), _intersection(corners[others], shared_view)
    common = _area(_intersection(ours, theirs))
    return (classes[others] == classes[best]) & (common > iou * (_area(ours) + _area(theirs) - common))


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first * _OUTWARD, second * _OUTWARD) * _OUTWARD


def _area(corners: np.ndarray) -> np.ndarray:
    return boxes.sizes(corners).clip(min=0).prod(axis=1)
