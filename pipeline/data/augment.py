"""Mosaic, mixup, scale and shift, flips, turns and colour. A sample is resized once, straight into the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pipeline.config.schema import AugmentConfig
from pipeline.data.records import CROWD
from pipeline.imaging import boxes
from pipeline.imaging.images import PADDING, Picture, Region, Resize, Size, fitted_size, paste

_LEAST_VISIBLE_SHARE = 0.2
LEAST_SIDE_PIXELS = 1.0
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
        config, (height, width) = self.config, canvas.shape[:2]
        # What is switched off draws no number, so it leaves the other draws as they are.
        if config.quarter_turn and rng.random() < config.quarter_turn:
            sideways = np.empty((width, height, 3), np.uint8)
            corners, classes = self._compose(sideways, sources, (width, height), rng)
            matrix = [[0, -1, width], [1, 0, 0]] if rng.random() < 0.5 else [[0, 1, 0], [-1, 0, height]]
            corners, classes = _warp(sideways, canvas, np.array(matrix, float), (corners, classes))
        else:
            corners, classes = self._compose(canvas, sources, (width, height), rng)
        if rng.random() < config.flip:
            cv2.flip(canvas, 1, dst=canvas)
            corners = boxes.mirror(corners, width)
        if config.vertical_flip and rng.random() < config.vertical_flip:
            cv2.flip(canvas, 0, dst=canvas)
            corners = boxes.transformed(corners, np.array([[1, 0, 0], [0, -1, height]]))
        if config.rotation:
            turn = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-config.rotation, config.rotation), 1)
            corners, classes = _warp(canvas.copy(), canvas, turn, (corners, classes))
        cv2.transform(canvas, self._colour_matrix(rng), dst=canvas)
        return corners, classes

    def _compose(
        self, canvas: np.ndarray, sources: Sequence[LabelledPicture], input_size: Size, rng: np.random.Generator
    ) -> Labels:
        """`input_size` sets the scale of the pictures, so that a turned canvas does not change it."""
        canvas.fill(PADDING)
        if not (len(sources) > 1 and rng.random() < self.config.mosaic):
            return self._alone(canvas, sources[0], input_size, rng)
        labels = self._mosaic(canvas, sources[:4], input_size, rng)
        if len(sources) == 5 and rng.random() < self.config.mixup:
            layer = np.full_like(canvas, PADDING)
            labels = _joined([labels, self._alone(layer, sources[4], input_size, rng)])
            cv2.addWeighted(canvas, 0.5, layer, 0.5, 0, dst=canvas)
        return labels

    def _alone(self, canvas: np.ndarray, source: LabelledPicture, input_size: Size, rng: np.random.Generator) -> Labels:
        height, width = canvas.shape[:2]
        size = self._scaled_size(source, input_size, rng)
        shift_x, shift_y = rng.uniform(-self.config.shift, self.config.shift, 2)
        origin = (width - size[0]) // 2 + round(shift_x * width), (height - size[1]) // 2 + round(shift_y * height)
        return place(source, canvas, origin, size, (0, 0, width, height))

    def _mosaic(
        self, canvas: np.ndarray, sources: Sequence[LabelledPicture], input_size: Size, rng: np.random.Generator
    ) -> Labels:
        height, width = canvas.shape[:2]
        x, y = int(rng.uniform(0.25, 0.75) * width), int(rng.uniform(0.25, 0.75) * height)
        quadrants = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        tiles = []
        for source, quadrant in zip(sources, rng.permutation(4), strict=True):
            window, size = quadrants[quadrant], self._scaled_size(source, input_size, rng)
            tiles.append(place(source, canvas, self._origin_in(window, source, size, rng), size, window))
        return _joined(tiles)

    def _origin_in(self, window: Region, source: LabelledPicture, size: Size, rng: np.random.Generator) -> Size:
        """A picture larger than its window shows a part of itself; a smaller one lies anywhere inside."""
        corners = np.reshape(window, (2, 2))
        # The two extremes of the origin, where the picture touches the window's first corner and where its last.
        first, last = ends = corners - [(0, 0), size]
        if self.config.mosaic_on_objects and len(objects := source.corners[source.classes != CROWD]):
            box = objects[rng.integers(len(objects))].reshape(2, 2) * size / source.picture.size
            first, last = (corners - box).clip(ends.min(axis=0), ends.max(axis=0))
        x, y = (first + (rng.random(2) * (last - first)).round()).astype(int).tolist()
        return x, y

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


def place(source: LabelledPicture, canvas: np.ndarray, origin: Size, size: Size, window: Region) -> Labels:
    """Paste a picture, and keep the boxes of which enough still shows."""
    whole = paste(source.picture, canvas, origin, size, window).to_canvas(source.corners)
    return _visible_labels(whole, source.classes, window)


def _warp(pixels: np.ndarray, canvas: np.ndarray, matrix: np.ndarray, labels: Labels) -> Labels:
    height, width = canvas.shape[:2]
    # Boxes count from a pixel's corner, and OpenCV from its centre.
    centred = np.column_stack([matrix[:, :2], matrix @ (0.5, 0.5, 1) - 0.5])
    cv2.warpAffine(pixels, centred, (width, height), dst=canvas, borderValue=(PADDING,) * 3)
    return _visible_labels(boxes.transformed(labels[0], matrix), labels[1], (0, 0, width, height))


def _visible_labels(whole: np.ndarray, classes: np.ndarray, window: Region) -> Labels:
    visible = boxes.clip(whole, window)
    sides = boxes.sizes(visible)
    enough = sides.prod(axis=1) >= _LEAST_VISIBLE_SHARE * boxes.sizes(whole).prod(axis=1)
    keep = (sides.min(axis=1) >= LEAST_SIDE_PIXELS) & (enough | (classes == CROWD))
    return visible[keep], classes[keep]
