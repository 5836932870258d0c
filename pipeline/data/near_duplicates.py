"""Choosing images to hold out, so that identical and near-identical ones stay on one side."""

import logging
from functools import partial

import cv2
import numpy as np

from pipeline.data.shard_reader import Sample, ShardSet
from pipeline.errors import UserError
from pipeline.imaging.images import load_picture
from pipeline.imaging.tones import Tones
from pipeline.runtime.parallel import map_ahead, usable_cores
from pipeline.runtime.terminal import with_bar

logger = logging.getLogger(__name__)

_SIDE = 16  # of a thumbnail. Sums of its squares are then exact in float32, so every machine finds the same groups.
_NEAR = 0.04  # the squared difference of two thumbnails, as a share of their variance: a correlation of 0.98
_SORTS, _NEIGHBOURS, _PLANES = 16, 6, 32


def choose_held_out(shards: ShardSet, count: int, tones: Tones) -> list[int]:
    """The positions of about `count` images. With no two alike they are the last, which sharding has shuffled."""
    thumbnails = map_ahead(partial(_thumbnail, tones=tones), shards, min(usable_cores(), 16), ahead=16)
    rows = np.stack(list(with_bar(thumbnails, "Looking for duplicates", len(shards))))
    if positions := _whole_groups(_groups(rows, _NEAR), count):
        return positions
    if positions := _whole_groups(_groups(rows, 0), count):
        logger.warning(
            "Nearly all the images look alike, so the held-out ones resemble the training ones, and AP will flatter "
            "the model. Give data.val, with images from another time or place."
        )
        return positions
    raise UserError(f"The images in {shards.folder} are nearly all identical, so none can be held out. Give data.val.")


def _thumbnail(sample: Sample, tones: Tones) -> np.ndarray:
    grey = cv2.cvtColor(load_picture(sample.image, (2 * _SIDE, 2 * _SIDE), tones=tones).pixels, cv2.COLOR_RGB2GRAY)
    small = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel()
    return small.astype(np.float32) - round(float(small.mean()))


def _groups(rows: np.ndarray, tolerance: float) -> np.ndarray:
    """A number for each image, shared along any chain of alike ones.

    Sorting by the side of random planes puts alike rows next to each other, so not all pairs need to be compared.
    """
    rng, energy = np.random.default_rng(0), np.einsum("ij,ij->i", rows, rows).astype(np.float64)
    group = np.arange(len(rows))
    for _ in range(_SORTS):
        sides = rows @ rng.choice(np.array([-1, 1], np.float32), (rows.shape[1], _PLANES)) > 0
        order = np.lexsort((energy, sides @ (1 << np.arange(_PLANES))))
        ordered = rows[order]
        for gap in range(1, _NEIGHBOURS + 1):
            first, second = order[:-gap], order[gap:]
            distance = energy[first] + energy[second] - 2 * np.einsum("ij,ij->i", ordered[:-gap], ordered[gap:])
            alike = distance <= tolerance * np.minimum(energy[first], energy[second])
            group = _joined(group, first[alike], second[alike])
    return group


def _joined(group: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A group's number is that of its first image."""
    while (group[first] != group[second]).any():
        pair = np.sort([group[first], group[second]], axis=0)
        np.minimum.at(group, pair[1], pair[0])
        while (group[group] != group).any():
            group = group[group]
    return group


def _whole_groups(group: np.ndarray, count: int) -> list[int]:
    """Empty if the groups leave too few images for one side."""
    sizes = np.bincount(group)
    from_the_end = list(dict.fromkeys(group[::-1].tolist()))
    from_the_end.remove(max(from_the_end[::-1], key=sizes.__getitem__))  # The largest is for training.
    chosen, total = set(), 0
    for number in from_the_end:
        if total < count and total + sizes[number] <= 1.5 * count:
            chosen.add(number)
            total += sizes[number]
    if 2 * total < count and (others := [number for number in from_the_end if number not in chosen]):
        chosen.add(smallest := min(others, key=sizes.__getitem__))
        total += sizes[smallest]
    return np.flatnonzero(np.isin(group, list(chosen))).tolist() if 2 * total >= count else []
