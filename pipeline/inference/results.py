"""Detections as rows of a results file."""

import numpy as np

from pipeline.imaging import boxes
from pipeline.inference.detector import Detections


def coco_columns(found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """COCO bboxes and scores, rounded far below what could change a match or an order."""
    return boxes.coco_from_corners(found.boxes.astype(np.float64)).round(3), found.scores.astype(np.float64).round(7)
