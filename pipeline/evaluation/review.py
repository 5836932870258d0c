"""Labels that are likely wrong: those that a model disagrees with, most surely first.

A model learns what most labels have in common. So it disagrees with a rare fault even if it was trained on that fault.
"""

from typing import Literal, NamedTuple

import numpy as np

from pipeline.evaluation.scene import Scene
from pipeline.imaging import boxes

Fault = Literal["missing", "misnamed", "misplaced"]

_LEAST_SCORE, _LEAST_SUSPICION = 0.05, 0.3
_SAME_OBJECT, _WELL_PLACED, _NEARBY = 0.5, 0.7, 0.1  # IoUs
_LEAST_TYPICAL_SCORE = 0.3


class Suspect(NamedTuple):
    suspicion: float
    fault: Fault
    image: int  # an index into `Scene.images`
    label: int | None  # an index into that image's annotations
    detection: int  # an index into `Scene.rows`


class _Image(NamedTuple):
    rows: np.ndarray  # of the detections, best first
    found: np.ndarray  # corners
    scores: np.ndarray
    found_classes: np.ndarray
    positions: np.ndarray  # of the labels that are no crowds
    labelled: np.ndarray  # corners
    classes: np.ndarray
    crowds: np.ndarray  # corners


def find_suspects(scene: Scene) -> list[Suspect]:
    by_image = scene.rows_by_image()
    typical = _typical_scores(scene, by_image)
    suspects = []
    for index, rows in enumerate(by_image):
        image = _image(scene, index, rows)
        suspects += _in_image(index, image._replace(scores=image.scores / typical[image.found_classes]))
    return sorted(
        (suspect for suspect in suspects if suspect.suspicion >= _LEAST_SUSPICION), key=lambda s: -s.suspicion
    )


def _image(scene: Scene, index: int, rows: np.ndarray) -> _Image:
    rows = rows[scene.rows[rows, 5] >= _LEAST_SCORE]
    rows = rows[np.argsort(-scene.rows[rows, 5], kind="stable")]
    labels, values = scene.images[index], scene.rows[rows]
    corners = boxes.corners_from_coco([label.bbox for label in labels.annotations])
    corners = boxes.clip(corners, (0, 0, labels.width, labels.height))
    classes = np.array([scene.class_numbers[label.category_id] for label in labels.annotations], int)
    is_crowd = np.array([label.iscrowd for label in labels.annotations], bool)
    found = boxes.corners_from_coco(values[:, 1:5]), values[:, 5], values[:, 6].astype(int)
    return _Image(rows, *found, np.flatnonzero(~is_crowd), corners[~is_crowd], classes[~is_crowd], corners[is_crowd])


def _typical_scores(scene: Scene, by_image: list[np.ndarray]) -> np.ndarray:
    """By class, the score of a label that the model finds. A score counts by how it compares with that."""
    totals, counts = np.zeros((2, len(scene.categories) + 1))
    for index, rows in enumerate(by_image):
        image = _image(scene, index, rows)
        support = _support(image, boxes.overlaps(image.found, image.labelled), _SAME_OBJECT)
        np.add.at(totals, image.classes, support)
        np.add.at(counts, image.classes, support > 0)
    return (totals / counts.clip(1)).clip(_LEAST_TYPICAL_SCORE)


def _support(image: _Image, overlaps: np.ndarray, least_iou: float) -> np.ndarray:
    """For each label, the best score of its class at its place."""
    agrees = (overlaps >= least_iou) & (image.found_classes[:, None] == image.classes)
    return (agrees * image.scores[:, None]).max(axis=0, initial=0)


def _in_image(index: int, image: _Image) -> list[Suspect]:
    """Each object that the model sees takes a label, or makes a suspect. One label makes one suspect at most."""
    overlaps = boxes.overlaps(image.found, image.labelled)
    same_class = image.found_classes[:, None] == image.classes
    in_crowd = (
        boxes.intersections(image.found, image.crowds) > boxes.sizes(image.found).prod(axis=1)[:, None] / 2
    ).any(axis=1)
    support, is_free = _support(image, overlaps, _SAME_OBJECT), np.ones(len(image.classes), bool)
    # A label belongs to the object that fits it best, and not to a neighbour with a higher score.
    best_fit = (overlaps * same_class * image.scores[:, None] ** 0.5).max(axis=0, initial=0)
    suspects: list[Suspect] = []
    seen: list[int] = []
    for row in np.flatnonzero(~in_crowd).tolist():
        repeats = boxes.overlaps(image.found[[row]], image.found[seen]).max(initial=0)
        if repeats >= _SAME_OBJECT:
            continue
        seen.append(row)
        score, fits = image.scores[row], overlaps[row] * is_free
        own = fits * same_class[row] * (fits * score**0.5 >= 0.8 * best_fit)
        fault: Fault
        if own.max(initial=0) >= _WELL_PLACED:
            is_free[own.argmax()] = False
            continue
        if (other := fits * ~same_class[row]).max(initial=0) >= max(_SAME_OBJECT, own.max(initial=0)):
            fault, label = "misnamed", other.argmax()
            suspicion = score - support[label] / 2
        elif own.max(initial=0) >= _NEARBY:
            fault, label = "misplaced", own.argmax()
            suspicion = score * min(1, (_WELL_PLACED - own[label]) / (_WELL_PLACED - _SAME_OBJECT))
        else:
            fault, label, suspicion = "missing", None, score * (1 - max(repeats, overlaps[row].max(initial=0)))
        if label is not None:
            is_free[label] = False
        position = None if label is None else int(image.positions[label])
        suspects.append(Suspect(float(suspicion), fault, index, position, int(image.rows[row])))
    return suspects
