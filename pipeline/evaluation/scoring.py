"""COCO's twelve figures and per-class AP. A library matches the boxes, and the figures come from its curves."""

import contextlib
import io
from collections import Counter
from typing import Any

import numpy as np

from pipeline.config.schema import Scorer
from pipeline.data.records import LabelSet
from pipeline.evaluation.scene import Scene, detection_limit

_AREAS = {"small": 1, "medium": 2, "large": 3}  # positions on the libraries' area axis, after "all"
_IOU_50, _IOU_75 = 0, 5  # positions on their IoU axis


def score_scene(scene: Scene, scorer: Scorer = "hotcoco", max_detections: int | None = None) -> dict[str, Any]:
    """The figures as fractions, and `per_class` by name. One with no labelled box to measure it on is None."""
    counts = (sum(not label.iscrowd for label in image.annotations) for image in scene.images)
    limit = max_detections or detection_limit(np.fromiter(counts, int))
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = (_hotcoco if scorer == "hotcoco" else _pycocotools)(scene, [1, 10, limit])
        evaluation.accumulate()
    # Precision is by IoU, recall, class, area and limit, and recall by IoU, class, area and limit. -1 is undefined.
    curves = evaluation.eval
    precision, recall = np.asarray(curves["precision"]), np.asarray(curves["recall"])
    return _figures(precision[..., -1], recall, scene.truth, limit) | {"max_detections": limit}


def distinct_names(truth: LabelSet) -> list[str]:
    counts = Counter(truth.classes)
    named = zip(truth.classes, truth.category_ids, strict=True)
    return [name if counts[name] == 1 else f"{name} ({category})" for name, category in named]


def _hotcoco(scene: Scene, limits: list[int]) -> Any:
    from hotcoco import Params, StreamingEval

    (params := Params()).maxDets = limits
    stream = StreamingEval(scene.categories, params=params)
    for dataset, rows in scene.chunks():
        stream.update(dataset["images"], dataset["annotations"], scene.rows[rows])
    return stream.finalize()


def _pycocotools(scene: Scene, limits: list[int]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = scene.dataset(range(len(scene.images)))
    truth.createIndex()
    found = truth.loadRes(scene.rows) if len(scene.rows) else COCO()  # loadRes raises on no rows.
    evaluation = COCOeval(truth, found, "bbox")
    evaluation.params.maxDets = limits
    evaluation.evaluate()
    return evaluation


def _figures(precision: np.ndarray, recall: np.ndarray, truth: LabelSet, limit: int) -> dict[str, Any]:
    return {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[_IOU_50, ..., 0]),
        "AP75": _mean(precision[_IOU_75, ..., 0]),
        **{f"AP_{name}": _mean(precision[..., area]) for name, area in _AREAS.items()},
        **{f"AR{count}": _mean(recall[:, :, 0, position]) for position, count in enumerate((1, 10, limit))},
        **{f"AR_{name}": _mean(recall[:, :, area, -1]) for name, area in _AREAS.items()},
        "per_class": {name: _mean(precision[:, :, index, 0]) for index, name in enumerate(distinct_names(truth))},
    }


def _mean(values: np.ndarray) -> float | None:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None
