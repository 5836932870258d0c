"""Training on large images: a crop of the size of a tile stands in for the image."""

import numpy as np

from pipeline.data.augment import LabelledPicture, place
from pipeline.data.records import CROWD
from pipeline.imaging.images import PADDING, Picture, Size
from pipeline.imaging.tiling import Tiling

_SHARE_AT_OBJECTS = 0.75  # Small objects are often rare. The other crops teach the background.


def random_crop(source: LabelledPicture, tiling: Tiling, tile: Size, rng: np.random.Generator) -> LabelledPicture:
    scaled, objects = tiling.scaled(source.picture.size), source.corners[source.classes != CROWD]
    spare = np.subtract(scaled, tile).clip(min=0)
    if len(objects) and rng.random() < _SHARE_AT_OBJECTS:
        centre = rng.choice(objects).reshape(2, 2).mean(axis=0) * tiling.scale
        corner = (centre - rng.uniform(0.1, 0.9, 2) * tile).clip(0, spare)
    else:
        corner = rng.random(2) * spare
    left, top = corner.round().astype(int).tolist()
    canvas = np.full((tile[1], tile[0], 3), PADDING, np.uint8)
    return LabelledPicture(Picture(canvas, tile), *place(source, canvas, (-left, -top), scaled, (0, 0, *tile)))
