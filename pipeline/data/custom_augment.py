"""The user's own augmentation, `augment.custom`: seeded for each sample, and with its result checked."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pipeline.config.plugins import blaming, import_object
from pipeline.data.augment import LEAST_SIDE_PIXELS, Labels
from pipeline.data.records import CROWD
from pipeline.errors import UserError
from pipeline.imaging import boxes

_KEY = "augment.custom"
_SIGNATURE = "It must take (image, boxes, classes, rng) and return (image, boxes, classes)."


class CustomAugmentation:
    def __init__(self, path: str, class_count: int) -> None:
        self._path, self._function, self._class_count = path, import_object(path, _KEY), class_count

    def apply(self, canvas: np.ndarray, labels: Labels, rng: np.random.Generator) -> Labels:
        """Change `canvas` in place, and give its new labels."""
        _seed_global_generators(int(rng.integers(2**32)))
        with blaming(f"{_KEY}: {self._path} failed", _SIGNATURE):
            image, corners, classes = self._function(canvas, *labels, rng)
            image, corners, classes = (
                np.asarray(image),
                np.asarray(corners, np.float64),
                np.asarray(classes, np.float64),
            )
        corners = corners if corners.size else corners.reshape(0, 4)
        if fault := self._fault(canvas, image, corners, classes):
            raise UserError(f"{_KEY}: {self._path} returned {fault}.")
        canvas[:] = image
        corners = boxes.clip(corners, (0, 0, canvas.shape[1], canvas.shape[0]))
        visible = boxes.sizes(corners).min(axis=1) >= LEAST_SIDE_PIXELS
        return corners[visible], classes[visible].astype(np.int64)

    def _fault(self, canvas: np.ndarray, image: np.ndarray, corners: np.ndarray, classes: np.ndarray) -> str | None:
        if (image.shape, image.dtype) != (canvas.shape, canvas.dtype):
            return f"a {image.dtype} image of shape {image.shape}. Keep it uint8, of shape {canvas.shape}"
        if classes.ndim != 1 or corners.shape != (len(classes), 4):
            return f"boxes of shape {corners.shape} and classes of shape {classes.shape}. Give (N, 4) and (N,)"
        if not (np.isfinite(corners).all() and (boxes.sizes(corners) >= 0).all()):
            return "a box whose corners are not finite or not in order. Give x1, y1, x2, y2 with x1 <= x2 and y1 <= y2"
        if not np.isin(classes, [CROWD, *range(self._class_count)]).all():
            return f"a class that the dataset lacks. Give 0 to {self._class_count - 1}, or {CROWD} for a crowd"
        return None


def _seed_global_generators(seed: int) -> None:
    """Most libraries draw from one of these, so they resume exactly with no care from the user."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """For trying an augmentation in the caller's own process."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
