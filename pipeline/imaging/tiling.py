"""Cutting a large image into overlapping tiles, so that small objects keep their pixels."""

import itertools
import math
from typing import Annotated

import msgspec
import numpy as np

from pipeline.config.schema import MAX_TILE_OVERLAP, MAX_TILE_SCALE
from pipeline.errors import UserError
from pipeline.imaging.images import Region, Size

MAX_TILES = 20_000


class Tiling(msgspec.Struct, frozen=True):
    scale: Annotated[float, msgspec.Meta(gt=0, le=MAX_TILE_SCALE)]  # input pixels for each pixel of the image
    overlap: Annotated[
        float, msgspec.Meta(ge=0, le=MAX_TILE_OVERLAP)
    ]  # least share of a tile that its neighbour has too

    @classmethod
    def of(cls, scale: float | None, overlap: float) -> "Tiling | None":
        """A scale of 0 means whole images."""
        return cls(scale, overlap) if scale else None

    def scaled(self, size: Size) -> Size:
        return max(1, round(size[0] * self.scale)), max(1, round(size[1] * self.scale))

    def regions(self, size: Size, tile: Size) -> list[Region]:
        """Tiles of the scaled image, evenly spread from edge to edge. They are shorter only where the image is."""
        across, down = (self._spans(length, side) for length, side in zip(self.scaled(size), tile, strict=True))
        if len(across) * len(down) > MAX_TILES:
            raise UserError(
                f"An image of {size[0]}x{size[1]} makes over {MAX_TILES:,} tiles. Use a larger size or a lower scale."
            )
        return [(left, top, right, bottom) for (top, bottom), (left, right) in itertools.product(down, across)]

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        spare = max(0, length - side)
        starts = np.linspace(0, spare, 1 + math.ceil(spare / (side * (1 - self.overlap)))).round().astype(int)
        return [(start, min(start + side, length)) for start in starts.tolist()]
