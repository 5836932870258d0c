"""Choosing from a sample of a dataset's images how their 16-bit values and their transparency are shown."""

import numpy as np

from pipeline.data.shard_reader import ShardSet
from pipeline.imaging.images import load_channels
from pipeline.imaging.tones import FULL_RANGE, Tones, value_range

WHITE = 255
_JPEG = b"\xff\xd8"
_SAMPLE, _SAMPLE_BYTES = 64, 64 * 2**20
_LEAST_SHARE = 1 / 8  # of the dataset's range, below which a typical image would keep too few grey levels


def fit_tones(shards: ShardSet) -> Tones:
    ranges, opaque_greys, read = [], [], 0
    for sample in shards.part(slice(_SAMPLE)):
        if sample.image.startswith(_JPEG):  # It has 8 bits, and no transparency.
            continue
        pixels = load_channels(sample.image, lambda size: size).pixels
        if pixels.dtype.itemsize == 2:
            ranges.append(value_range(pixels))
        elif pixels.shape[2] == 4 and (is_opaque := pixels[..., 3] > 127).any() and not is_opaque.all():
            opaque_greys.append(pixels[is_opaque, :3].mean())
        if (read := read + len(sample.image)) > _SAMPLE_BYTES:
            break
    background = 0 if opaque_greys and np.mean(opaque_greys) > WHITE / 2 else WHITE
    return Tones(_common_range(np.array(ranges)) if ranges else FULL_RANGE, background)


def _common_range(ranges: np.ndarray) -> tuple[int, int] | None:
    """None when the images lie far apart, as those of a thermal camera do over the seasons."""
    black, white = int(ranges.min()), int(ranges.max())
    if np.median(ranges[:, 1] - ranges[:, 0]) < _LEAST_SHARE * (white - black):
        return None
    return FULL_RANGE if white - black > FULL_RANGE[1] / 2 or white == black else (black, white)
