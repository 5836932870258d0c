"""Decoding an image and placing it on the network's input. Every stage does both with this code.

Sizes are (width, height). An image is always turned upright by its EXIF tag, and boxes refer to the upright image.
"""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from pipeline.errors import UserError
from pipeline.imaging.tones import AS_STORED, Tones

Size = tuple[int, int]
Region = tuple[int, int, int, int]
Resize = Literal["letterbox", "stretch"]
ImageSource = str | Path | bytes | np.ndarray | Image.Image

PADDING = 128  # Darknet's grey
MAX_PIXELS = 80_000_000
# Only these codecs see users' bytes. Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "AVIF")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, struct.error, RuntimeError, Image.DecompressionBombError)


class BadImage(UserError):
    """An image that cannot be decoded."""


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # (height, width, 3), RGB, uint8; smaller than `size` when that was enough
    size: Size  # of the upright original
    orientation: int = 1  # the EXIF tag that was applied
    format: str | None = None


@dataclass(frozen=True)
class Placement:
    """Where an original's pixels went on a canvas. Both arrays are x, y, x, y."""

    scale: np.ndarray
    offset: np.ndarray

    def to_canvas(self, corners: np.ndarray) -> np.ndarray:
        return corners * self.scale + self.offset

    def to_original(self, corners: np.ndarray) -> np.ndarray:
        return (corners - self.offset) / self.scale


def fitted_size(size: Size, canvas: Size, resize: Resize) -> Size:
    if resize == "stretch":
        return canvas
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def load_picture(
    source: ImageSource, canvas: Size | None = None, resize: Resize = "letterbox", tones: Tones = AS_STORED
) -> Picture:
    """Decode to upright RGB. Given a canvas, halve the image for as long as it still fills its place there.

    A JPEG is then decoded at a reduced size, which is faster and gives other pixels. Prediction gives no canvas.
    """
    return load_reduced(source, lambda size: size if canvas is None else fitted_size(size, canvas, resize), tones)


def load_reduced(source: ImageSource, needed: Callable[[Size], Size], tones: Tones = AS_STORED) -> Picture:
    """Decode to upright RGB, halved for as long as it keeps the size that is `needed` of the original's."""
    picture = load_channels(source, needed)
    pixels = _halved(tones.to_rgb(picture.pixels), needed(picture.size))
    return Picture(pixels, picture.size, picture.orientation, picture.format)


def resized(picture: Picture, size: Size) -> np.ndarray:
    return cv2.resize(_halved(picture.pixels, size), size)


def _halved(pixels: np.ndarray, least: Size) -> np.ndarray:
    """Bilinear resizing skips pixels beyond a factor of two, so this comes first."""
    while pixels.shape[1] >= 2 * least[0] and pixels.shape[0] >= 2 * least[1]:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return pixels


def load_channels(source: ImageSource, needed: Callable[[Size], Size]) -> Picture:
    """Upright, but with the depth and the channels that the image has: grey or RGB, and perhaps alpha."""
    if isinstance(source, np.ndarray):
        return Picture(_with_channels(source), (source.shape[1], source.shape[0]))
    try:
        if isinstance(source, Image.Image):
            return _upright(source.copy(), lambda size: size)  # A copy, since turning it would change the caller's.
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as image:
            is_deep_colour = image.mode == "RGB" and any(";16" in str(tile.args) for tile in image.tile[:1])
            picture = _upright(image, needed)
        return _in_16_bits(source, picture) if is_deep_colour and picture.format in ("PNG", "TIFF") else picture
    except _DECODING_ERRORS as error:
        name = f"{source}: " if isinstance(source, str | Path) else ""
        cause = f"not one of {', '.join(FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadImage(f"{name}cannot be read as an image ({cause})") from None


def _upright(image: Image.Image, needed: Callable[[Size], Size]) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    # Pillow's TIFF reader reports the upright size already.
    sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"
    size = image.size[::-1] if sideways else image.size
    if all(least < side for least, side in zip(needed(size), size, strict=True)):
        image.draft(None, needed(size)[::-1] if sideways else needed(size))  # A JPEG decodes faster at 1/2, 1/4 or 1/8.
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no agreed range; save it with 8 or 16 bits")
    wanted = "RGBA" if image.has_transparency_data else "RGB"
    as_is = image.mode == wanted or image.mode.startswith("I;16")  # Pillow would clip 16 bits, not scale them.
    return Picture(
        _with_channels(np.asarray(image if as_is else image.convert(wanted))), size, orientation, image.format
    )


def _in_16_bits(source: str | Path | bytes, picture: Picture) -> Picture:
    """Of 16-bit colour, Pillow keeps only the upper 8 bits."""
    content = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else np.fromfile(source, np.uint8)
    pixels = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if pixels is None or pixels.shape != picture.pixels.shape:
        return picture
    return Picture(pixels, picture.size, picture.orientation, picture.format)


def _with_channels(array: np.ndarray) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size or pixels.dtype.str[1:] not in ("u1", "u2"):
        raise BadImage(
            f"An array of shape {array.shape} and type {array.dtype} is not an image. "
            "Pass (height, width[, channels]) as uint8 or uint16 in RGB order, and several images as a list."
        )
    return pixels


def paste(picture: Picture, canvas: np.ndarray, origin: tuple[int, int], size: Size, window: Region) -> Placement:
    """Draw the picture at `size` with its top left at `origin`. Only what shows through `window` is resized."""
    left, right, crop_left, crop_right = _visible(origin[0], size[0], window[0], window[2], picture.pixels.shape[1])
    top, bottom, crop_top, crop_bottom = _visible(origin[1], size[1], window[1], window[3], picture.pixels.shape[0])
    crop = picture.pixels[crop_top:crop_bottom, crop_left:crop_right]
    cv2.resize(crop, (right - left, bottom - top), dst=canvas[top:bottom, left:right])
    # Boxes follow the crop as it was rounded, not as it was asked for.
    zoom_x, zoom_y = (right - left) / crop.shape[1], (bottom - top) / crop.shape[0]
    scale = zoom_x * picture.pixels.shape[1] / picture.size[0], zoom_y * picture.pixels.shape[0] / picture.size[1]
    offset = left - crop_left * zoom_x, top - crop_top * zoom_y
    return Placement(np.array(scale * 2), np.array(offset * 2))


def _visible(origin: int, length: int, low: int, high: int, pixels: int) -> tuple[int, int, int, int]:
    """Along one axis: the span that shows on the canvas, and the span of source pixels behind it."""
    start, stop = max(origin, low), min(origin + length, high)
    first = min(round((start - origin) * pixels / length), pixels - 1)
    return start, stop, first, max(round((stop - origin) * pixels / length), first + 1)


def fit(picture: Picture, size: Size, resize: Resize) -> tuple[np.ndarray, Placement]:
    """The whole picture on a new canvas: centred between grey bars, or stretched."""
    width, height = fitted_size(picture.size, size, resize)
    origin = (size[0] - width) // 2, (size[1] - height) // 2
    return on_canvas(resized(picture, (width, height)), picture.size, origin, size)


def on_canvas(pixels: np.ndarray, original: Size, origin: tuple[int, int], size: Size) -> tuple[np.ndarray, Placement]:
    """A new canvas with the top left of a resized image at `origin`, which may be outside it."""
    canvas, (x, y) = np.full((size[1], size[0], 3), PADDING, np.uint8), origin
    shown = pixels[max(0, -y) : size[1] - y, max(0, -x) : size[0] - x]
    canvas[max(0, y) :, max(0, x) :][: shown.shape[0], : shown.shape[1]] = shown
    scale = pixels.shape[1] / original[0], pixels.shape[0] / original[1]
    return canvas, Placement(np.array(scale * 2), np.array(origin * 2))
