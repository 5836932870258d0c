"""Mosaic, mixup, scale and shift, flip and colour. Each pixel of a sample is resized once, straight into the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pipeline import boxes
from pipeline.config.schema import AugmentConfig
from pipeline.data.records import CROWD
from pipeline.images import PADDING, Picture, Region, Resize, Size, fitted_size, paste

_LEAST_VISIBLE_SHARE = 0.2
_LEAST_SIDE_PIXELS = 1.0
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)

Labels = tuple[np.ndarray, np.ndarray]  # corners (N, 4), and class indices or CROWD (N,)


@dataclass(frozen=True)
class LabelledPicture:
    picture: Picture
    corners: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class Augmenter:
    config: AugmentConfig
    resize: Resize

    def draw(self, canvas: np.ndarray, sources: Sequence[LabelledPicture], rng: np.random.Generator) -> Labels:
        """Fill `canvas` (height, width, 3) from one picture, or from four as a mosaic with a fifth blended in."""
        canvas.fill(PADDING)
        mosaic = len(sources) > 1 and rng.random() < self.config.mosaic
        corners, classes = self._mosaic(canvas, sources[:4], rng) if mosaic else self._alone(canvas, sources[0], rng)
        if mosaic and len(sources) == 5 and rng.random() < self.config.mixup:
            layer = np.full_like(canvas, PADDING)
            corners, classes = _joined([(corners, classes), self._alone(layer, sources[4], rng)])
            cv2.addWeighted(canvas, 0.5, layer, 0.5, 0, dst=canvas)
        if rng.random() < self.config.flip:
            cv2.flip(canvas, 1, dst=canvas)
            corners = boxes.mirror(corners, canvas.shape[1])
        cv2.transform(canvas, self._colour_matrix(rng), dst=canvas)
        return corners, classes

    def _alone(self, canvas: np.ndarray, source: LabelledPicture, rng: np.random.Generator) -> Labels:
        height, width = canvas.shape[:2]
        size = self._scaled_size(source, (width, height), rng)
        shift_x, shift_y = rng.uniform(-self.config.shift, self.config.shift, 2)
        origin = (width - size[0]) // 2 + round(shift_x * width), (height - size[1]) // 2 + round(shift_y * height)
        return _place(source, canvas, origin, size, (0, 0, width, height))

    def _mosaic(self, canvas: np.ndarray, sources: Sequence[LabelledPicture], rng: np.random.Generator) -> Labels:
        height, width = canvas.shape[:2]
        x, y = int(rng.uniform(0.25, 0.75) * width), int(rng.uniform(0.25, 0.75) * height)
        quadrants = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        tiles = []
        for source, quadrant in zip(sources, rng.permutation(4), strict=True):
            left, top, right, bottom = window = quadrants[quadrant]
            size = self._scaled_size(source, (width, height), rng)
            # A picture larger than its quadrant shows a random part; a smaller one lies anywhere inside.
            origin = (
                left + round(rng.random() * (right - left - size[0])),
                top + round(rng.random() * (bottom - top - size[1])),
            )
            tiles.append(_place(source, canvas, origin, size, window))
        return _joined(tiles)

    def _scaled_size(self, source: LabelledPicture, canvas: Size, rng: np.random.Generator) -> Size:
        width, height = fitted_size(source.picture.size, canvas, self.resize)
        scale = rng.uniform(1 - self.config.scale, 1 + self.config.scale)
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _colour_matrix(self, rng: np.random.Generator) -> np.ndarray:
        """Hue, saturation and brightness as one 3x3 matrix: in YIQ, hue is an angle and saturation a radius."""
        hue, saturation, brightness = rng.uniform(-1, 1, 3)
        angle, radius = 2 * math.pi * self.config.hue * hue, self.config.saturation**saturation
        cos, sin = radius * math.cos(angle), radius * math.sin(angle)
        in_yiq = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) * self.config.brightness**brightness
        return _FROM_YIQ @ in_yiq @ _TO_YIQ


def _joined(parts: list[Labels]) -> Labels:
    return np.concatenate([corners for corners, _ in parts]), np.concatenate([classes for _, classes in parts])


def _place(source: LabelledPicture, canvas: np.ndarray, origin: Size, size: Size, window: Region) -> Labels:
    """Paste a picture, and keep the boxes of which enough still shows."""
    whole = paste(source.picture, canvas, origin, size, window).to_canvas(source.corners)
    visible = boxes.clip(whole, window)
    sides = boxes.sizes(visible)
    enough = sides.prod(axis=1) >= _LEAST_VISIBLE_SHARE * boxes.sizes(whole).prod(axis=1)
    keep = (sides.min(axis=1) >= _LEAST_SIDE_PIXELS) & (enough | (source.classes == CROWD))
    return visible[keep], source.classes[keep]
