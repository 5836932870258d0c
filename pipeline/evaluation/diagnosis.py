"""Where a model goes wrong, at IoU 0.5: its curves, its best confidence, its confusions and its worst images."""

from typing import Any

import msgspec
import numpy as np
from PIL import Image

from pipeline.data.shard_reader import Sample, ShardSet
from pipeline.evaluation.matching import comparison, matched
from pipeline.evaluation.scene import Scene
from pipeline.evaluation.scoring import distinct_names
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import atomic_write, read_json, write_bytes
from pipeline.imaging import boxes
from pipeline.imaging.images import fit, fitted_size, load_picture
from pipeline.imaging.tones import AS_STORED, Tones
from pipeline.store.results import DIAGNOSIS

LEVELS = np.linspace(0, 1, 101)  # of recall in the curves, and of confidence for F1
_IOU, _WORST_IMAGES, _PICTURE_SIZE = 0.5, 6, (512, 512)


class Box(msgspec.Struct):
    corners: list[float]  # in the saved picture's pixels
    class_index: int
    score: float | None = None
    is_matched: bool | None = None  # Release 0.1.0 did not record it.


class WorstImage(msgspec.Struct):
    file_name: str
    picture: str  # a small copy, beside the result
    false_alarms: int
    misses: int
    truth: list[Box]
    predicted: list[Box]


class ClassRates(msgspec.Struct):
    """At the confidence that gives the class its best F1."""

    boxes: int
    conf: float
    precision: float
    recall: float


class Diagnosis(msgspec.Struct):
    classes: list[str]
    precisions: dict[str, list[float]]  # at each level of recall, for the classes that have boxes
    f1: list[float]  # at each level of confidence, as a mean over those classes
    best_conf: float
    confusions: list[tuple[int, int, int]]  # labelled class, predicted class and count; one past the last is none
    worst: list[WorstImage]
    rates: dict[str, ClassRates] = {}


def read_diagnosis(folder: Place) -> Diagnosis:
    return read_json(folder / DIAGNOSIS, Diagnosis, "a diagnosis")


def write_diagnosis(scene: Scene, shards: ShardSet, limit: int, folder: Place, tones: Tones = AS_STORED) -> None:
    rows, names = scene.rows, distinct_names(scene.truth)
    counted, correct = _judged(scene, limit)
    objects = (
        (number, scene.class_numbers[label.category_id])
        for number, image in enumerate(scene.images, 1)
        for label in image.annotations
        if not label.iscrowd
    )
    label_images, label_classes = np.fromiter(objects, np.dtype((int, 2))).T
    best_first = np.lexsort((rows[:, 0], -rows[:, 5]))  # Ties fall as in COCO's AP.
    best_first = best_first[counted[best_first]]
    found_classes = rows[best_first, 6]

    precisions, rates, f1_by_class = {}, {}, []
    for number, count in zip(*np.unique(label_classes, return_counts=True), strict=True):
        of_class = best_first[found_classes == number]
        precision, f1 = _class_curves(rows[of_class, 5], correct[of_class], int(count))
        precisions[names[number - 1]] = precision.round(4).tolist()
        f1_by_class.append(f1)
        kept = correct[of_class[rows[of_class, 5] >= (conf := _best_conf(f1))]]
        shares = (round(float(kept.sum() / total), 4) for total in (max(1, len(kept)), count))
        rates[names[number - 1]] = ClassRates(int(count), conf, *shares)
    f1 = np.mean(f1_by_class or [0 * LEVELS], axis=0)
    best_conf = _best_conf(f1)

    shown = counted & (rows[:, 5] >= best_conf)
    matrix = np.zeros((len(names) + 1,) * 2, np.uint64)
    for dataset, indices in scene.chunks():
        matrix += comparison(dataset, rows[indices[shown[indices]]]).confusion_matrix(_IOU, limit)["matrix"]
    confusions = [(row, column, int(matrix[row, column])) for row, column in np.argwhere(matrix).tolist()]

    def per_image(numbers: np.ndarray) -> np.ndarray:
        return np.bincount(numbers.astype(int), minlength=len(scene.images) + 1)[1:]

    false_alarms = per_image(rows[shown & ~correct, 0])
    misses = per_image(label_images) - per_image(rows[shown & correct, 0])
    worst: list[WorstImage] = []
    for index in np.argsort(-(false_alarms + misses), kind="stable")[:_WORST_IMAGES]:
        if false_alarms[index] or misses[index]:
            (sample,), path = shards.read(scene.positions[index], 1), folder / f"worst-{len(worst)}.jpg"
            own = shown & (rows[:, 0] == index + 1)
            found = _found_labels(scene.dataset([int(index)]), rows[own], limit)
            drawn = _save_picture(sample, found, rows[own], correct[own], scene, tones, path)
            worst.append(
                WorstImage(sample.labels.file_name, path.name, int(false_alarms[index]), int(misses[index]), *drawn)
            )
    diagnosis = Diagnosis(names, precisions, f1.round(4).tolist(), best_conf, confusions, worst, rates)
    write_bytes(folder / DIAGNOSIS, msgspec.json.encode(diagnosis))


def _judged(scene: Scene, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, whether it counts and whether it is correct. Those on a crowd do not count."""
    counted, correct = np.zeros((2, len(scene.rows)), bool)
    for dataset, indices in scene.chunks():
        verdicts = matched(dataset, scene.rows[indices], limit, _IOU).image_diagnostics(_IOU, score_thr=1)["dt_status"]
        judged = indices[np.fromiter(verdicts, int) - 1]  # Ids follow the rows, from 1.
        counted[judged], correct[judged] = True, [verdict == "tp" for verdict in verdicts.values()]
    return counted, correct


def _found_labels(dataset: dict[str, Any], rows: np.ndarray, limit: int) -> set[int]:
    """The positions, from 0, of one image's labels that a detection matches."""
    entries = filter(None, matched(dataset, rows, limit, _IOU).eval_imgs)
    return {int(label) - 1 for entry in entries for label in entry["dtMatches"][0] if label}


def _best_conf(f1: np.ndarray) -> float:
    return round(float(LEVELS[len(LEVELS) - 1 - f1[::-1].argmax()]), 2)


def _class_curves(scores: np.ndarray, correct: np.ndarray, labelled: int) -> tuple[np.ndarray, np.ndarray]:
    """The best precision at each recall or above, as COCO takes it, and F1 at each confidence."""
    hits = np.cumsum(correct)
    envelope = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
    kept = np.searchsorted(-scores, -LEVELS, side="right")
    f1 = 2 * np.append(0, hits)[kept] / (kept + labelled)
    return np.append(envelope, 0)[np.searchsorted(hits / labelled, LEVELS)], f1


def _save_picture(
    sample: Sample, found: set[int], rows: np.ndarray, correct: np.ndarray, scene: Scene, tones: Tones, path: Place
) -> tuple[list[Box], list[Box]]:
    """Gives the labelled and the predicted boxes on it."""
    picture = load_picture(sample.image, _PICTURE_SIZE, tones=tones)
    canvas, placement = fit(picture, fitted_size(picture.size, _PICTURE_SIZE, "letterbox"), "stretch")
    with atomic_write(path) as draft:
        Image.fromarray(canvas).save(draft, quality=88)

    def placed(bbox: Any) -> list[float]:
        return (
            placement.to_canvas(boxes.clip(boxes.corners_from_coco(bbox), (0, 0, *picture.size)))[0].round(1).tolist()
        )

    labels = [(number, label) for number, label in enumerate(sample.labels.annotations) if not label.iscrowd]
    return (
        [
            Box(placed(label.bbox), scene.class_numbers[label.category_id] - 1, None, number in found)
            for number, label in labels
        ],
        [
            Box(placed(row[1:5]), int(row[6]) - 1, row[5], right)
            for row, right in zip(rows.tolist(), correct.tolist(), strict=True)
        ],
    )
