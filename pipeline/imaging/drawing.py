"""Boxes and their names, drawn at a size that suits the image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]

# These differ for colour-blind readers too.
RIGHT, MISSED, FALSE = (86, 180, 233), (240, 228, 66), (255, 96, 64)
LABELLED, SEEN = MISSED, RIGHT
_GOLDEN_TURN = 0.618034  # Steps of this round the colour wheel keep neighbouring classes apart.


def draw_boxes(pixels: np.ndarray, boxes: np.ndarray, class_ids: np.ndarray, captions: Sequence[str]) -> Image.Image:
    return draw_in_colours(pixels, boxes, list(map(_colour, class_ids)), captions)


def draw_in_colours(
    pixels: np.ndarray, boxes: np.ndarray, colours: Sequence[Colour], captions: Sequence[str] = (), line: int = 1
) -> Image.Image:
    """A box may have no caption. `line` is the least width of its outline."""
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    line, font = max(line, round(max(image.size) / 320)), ImageFont.load_default(max(11, round(max(image.size) / 45)))
    # Backwards, and captions after boxes, so that the first are on top and no line crosses a caption.
    rows = list(zip(boxes.tolist(), colours, captions or [""] * len(boxes), strict=True))[::-1]
    for corners, colour, _ in rows:
        pen.rectangle(corners, outline=colour, width=line)
    for corners, colour, text in filter(lambda row: row[2], rows):
        _, _, width, height = pen.textbbox((2 * line, line), text, font)
        left, top = max(0, min(corners[0], image.width - width)), max(0, corners[1] - height)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + line, top), text, "black", font)
    return image


def contact_sheet(tiles: Sequence[Image.Image], across: int, gap: int = 4) -> Image.Image:
    """Pictures of one size in rows."""
    width, height = tiles[0].width + gap, tiles[0].height + gap
    sheet = Image.new("RGB", (width * min(across, len(tiles)) - gap, height * -(-len(tiles) // across) - gap), "white")
    for position, tile in enumerate(tiles):
        sheet.paste(tile, (position % across * width, position // across * height))
    return sheet


def _colour(class_id: int) -> Colour:
    """Pale enough for black text."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * _GOLDEN_TURN % 1, 0.6, 1))
