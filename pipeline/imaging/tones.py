"""How 16-bit values and transparency become the 8-bit RGB that a network takes."""

from typing import Annotated

import msgspec
import numpy as np

FULL_RANGE = (0, 65535)
_STRAY_SHARE = 1e-4  # of an image's pixels at each end of its range, such as a sensor's dead ones


class Tones(msgspec.Struct, frozen=True):
    """The defaults are those of models that record none."""

    pixel_range: tuple[int, int] | None = FULL_RANGE  # black and white; None for each image's own
    background: Annotated[int, msgspec.Meta(ge=-1, le=255)] = -1  # a grey, or -1 for the colours as they are stored

    @classmethod
    def of(cls, pixel_range: list[int] | None, background: int | None) -> "Tones":
        """From the settings of those names."""
        ends = FULL_RANGE if pixel_range is None else (pixel_range[0], pixel_range[1]) if pixel_range else None
        return cls(ends, -1 if background is None else background)

    def to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        """From (height, width, channels) of uint8 or uint16. A second or fourth channel is alpha."""
        colours = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
        if pixels.dtype.itemsize == 2:
            black, white = self.pixel_range or value_range(colours)
            colours = (
                ((colours.astype(np.int32) - black) * 256 // max(1, white - black + 1)).clip(0, 255).astype(np.uint8)
            )
        if self.background >= 0 and pixels.shape[2] in (2, 4):
            opacity = pixels[..., -1:] / np.float32(np.iinfo(pixels.dtype).max)
            colours = (colours * opacity + self.background * (1 - opacity)).round().astype(np.uint8)
        return np.ascontiguousarray(colours if colours.shape[2] == 3 else colours.repeat(3, axis=2))


def value_range(pixels: np.ndarray) -> tuple[int, int]:
    at_most = np.bincount(pixels.ravel()).cumsum()
    low, high = np.searchsorted(at_most, [_STRAY_SHARE * pixels.size, (1 - _STRAY_SHARE) * pixels.size])
    return int(low), int(high)


AS_STORED = Tones()
