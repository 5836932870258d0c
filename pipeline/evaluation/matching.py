"""Matching a few images' detections with their labels, by the library that scores them."""

from typing import Any

import numpy as np


def comparison(dataset: dict[str, Any], rows: np.ndarray) -> Any:
    from hotcoco import COCO, COCOeval

    truth = COCO(dataset)
    return COCOeval(truth, truth.load_res(rows), "bbox")


def matched(dataset: dict[str, Any], rows: np.ndarray, limit: int, iou: float | None = None) -> Any:
    """For boxes of any area, at one IoU or at COCO's ten."""
    evaluation = comparison(dataset, rows)
    params = evaluation.params
    params.maxDets, params.iouThrs = [limit], [iou] if iou else params.iouThrs
    params.areaRng, params.areaRngLbl = params.areaRng[:1], ["all"]
    evaluation.params = params
    evaluation.evaluate()
    return evaluation
