"""COCO's twelve figures and per-class AP. A library matches the boxes, and the figures come from its curves."""

import contextlib
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pipeline.config.schema import Scorer
from pipeline.data.records import ImageId, ImageLabels, LabelSet
from pipeline.errors import UserError

_AREAS = {"small": 1, "medium": 2, "large": 3}  # positions on the libraries' area axis, after "all"
_IOU_50, _IOU_75 = 0, 5  # positions on their IoU axis


class Detection(msgspec.Struct, gc=False):
    """A row of a COCO results file."""

    image_id: ImageId
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


class Numbered(NamedTuple):
    """Labels and detections as the libraries take them. Images and classes count from 1."""

    dataset: dict[str, Any]
    rows: np.ndarray  # image, x, y, width, height, score and class
    images: list[ImageLabels]  # in the order of their numbers


def score_detections(
    truth: LabelSet, detections: Sequence[Detection], scorer: Scorer = "hotcoco", max_detections: int = 100
) -> dict[str, Any]:
    """The figures as fractions, and `per_class` by name. One with no labelled box to measure it on is None."""
    dataset, rows, _ = numbered(truth, detections)
    precision, recall = _curves(dataset, rows, scorer, max_detections)
    return _figures(precision[..., -1], recall, truth, max_detections)


def distinct_names(truth: LabelSet) -> list[str]:
    counts = Counter(truth.classes)
    named = zip(truth.classes, truth.category_ids, strict=True)
    return [name if counts[name] == 1 else f"{name} ({category})" for name, category in named]


def numbered(truth: LabelSet, detections: Sequence[Detection]) -> Numbered:
    # Both libraries get small integers: one refuses text ids, and the other misses an annotation whose id is 0.
    # The order stays that of the ids, because it breaks ties between equal scores.
    images = sorted(truth.images, key=lambda image: (isinstance(image.image_id, str), image.image_id))
    image_numbers = {str(image.image_id): number for number, image in enumerate(images, 1)}
    class_numbers = {category: number for number, category in enumerate(truth.category_ids, 1)}
    labelled = ((number, label) for number, image in enumerate(images, 1) for label in image.annotations)
    dataset = {
        "info": {},
        "images": [{"id": number} for number in image_numbers.values()],
        "categories": [{"id": number, "name": str(number)} for number in class_numbers.values()],
        "annotations": [
            {"id": position, "image_id": number, "category_id": class_numbers[label.category_id]}
            | {"bbox": list(label.bbox), "area": label.area, "iscrowd": label.iscrowd}
            for position, (number, label) in enumerate(labelled, 1)
        ],
    }
    return Numbered(dataset, _result_rows(detections, image_numbers, class_numbers, truth), images)


def _result_rows(
    detections: Sequence[Detection], image_numbers: dict[str, int], class_numbers: dict[int, int], truth: LabelSet
) -> np.ndarray:
    """A class that the labels lack is not scored."""
    numbers = {image: image_numbers.get(str(image)) for image in {found.image_id for found in detections}}
    if unknown := sorted(str(image) for image, number in numbers.items() if number is None):
        raise UserError(
            f"The detections name {len(unknown):,} images that {truth.path} lacks, such as image_id {unknown[0]}. "
            "Score them against the labels of the images that they were made on."
        )
    values = (
        (numbers[found.image_id], *found.bbox, found.score, class_numbers.get(found.category_id, 0))
        for found in detections
    )
    rows: np.ndarray = np.fromiter(values, np.dtype((np.float64, 7)), len(detections))
    for position in np.flatnonzero(~np.isfinite(rows).all(axis=1))[:1]:
        raise UserError(f"Detection {position + 1} has a bbox or score that is not a finite number. Remove it.")
    return rows[rows[:, 6] > 0]


def _curves(dataset: dict[str, Any], rows: np.ndarray, scorer: Scorer, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Precision (IoU, recall, class, area, limit) and recall (IoU, class, area, limit), with -1 where undefined."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = hotcoco_evaluation(dataset, rows) if scorer == "hotcoco" else _pycocotools(dataset, rows)
        params = evaluation.params
        params.maxDets = [1, 10, limit]
        evaluation.params = params
        evaluation.evaluate()
        evaluation.accumulate()
    curves = evaluation.eval
    return np.asarray(curves["precision"]), np.asarray(curves["recall"])


def hotcoco_evaluation(dataset: dict[str, Any], rows: np.ndarray) -> Any:
    from hotcoco import COCO, COCOeval

    truth = COCO(dataset)
    return COCOeval(truth, truth.load_res(rows), "bbox")


def _pycocotools(dataset: dict[str, Any], rows: np.ndarray) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = dataset
    truth.createIndex()
    return COCOeval(truth, truth.loadRes(rows) if len(rows) else COCO(), "bbox")  # loadRes raises on no rows.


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
