"""Detections as rows of a results file."""

from collections.abc import Iterator

import numpy as np

from pipeline.imaging import boxes
from pipeline.inference.detector import Detections


def coco_rows(found: Detections) -> Iterator[tuple[int, tuple[float, float, float, float], float]]:
    """Class index, COCO bbox and score, rounded far below what could change a match or an order."""
    bboxes = boxes.coco_from_corners(found.boxes.astype(np.float64)).round(3).tolist()
    scores = found.scores.astype(np.float64).round(7).tolist()
    return zip(found.class_ids.tolist(), map(tuple, bboxes), scores, strict=True)
