"""Labels and detections as the scoring libraries take them: numbered from 1, and a few images at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pipeline.config.schema import MAX_DETECTIONS
from pipeline.data.records import ImageId, LabelSet
from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import atomic_write

_COCO_LIMIT = 100
_CHUNK_BOXES, _CHUNK_PAIRS = 50_000, 4_000_000  # A library holds an IoU for each pair of boxes in an image.


class Detection(msgspec.Struct, gc=False):
    """A row of a COCO results file."""

    image_id: ImageId
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


class Chunk(NamedTuple):
    dataset: dict[str, Any]  # in COCO's layout
    rows: np.ndarray  # indices into `Scene.rows`


def detection_limit(box_counts: np.ndarray) -> int:
    """COCO's 100, unless that is less than the fullest image needs, or than twice what one image in a hundred has."""
    needed = max(box_counts.max(), 2 * np.quantile(box_counts, 0.99)) if len(box_counts) else 0
    return min(MAX_DETECTIONS, _COCO_LIMIT * max(1, math.ceil(needed / _COCO_LIMIT)))


class Scene:
    """One library refuses text ids, and the other misses an annotation whose id is 0. So all is numbered anew."""

    def __init__(self, truth: LabelSet, rows: np.ndarray) -> None:
        """`rows` are image, x, y, width, height, score and class, by index in `truth`. They are renumbered in place."""
        self.truth, self.rows = truth, rows
        ids = [(isinstance(image.image_id, str), image.image_id) for image in truth.images]
        # The order of the ids is kept, because it breaks ties between equal scores.
        self.positions = sorted(range(len(ids)), key=ids.__getitem__)  # in `truth`, of each numbered image
        self.images = [truth.images[position] for position in self.positions]
        self.class_numbers = {category: number for number, category in enumerate(truth.category_ids, 1)}
        self.categories = [{"id": number, "name": str(number)} for number in self.class_numbers.values()]
        rows[:, 0] = np.argsort(self.positions)[rows[:, 0].astype(int)] + 1
        rows[:, 6] += 1

    @classmethod
    def of(cls, truth: LabelSet, detections: Sequence[Detection]) -> "Scene":
        """Every image must be in `truth`. A class that it lacks is not scored."""
        by_name = {str(image.image_id): position for position, image in enumerate(truth.images)}
        positions = {image: by_name[str(image)] for image in {found.image_id for found in detections}}
        classes = {category: index for index, category in enumerate(truth.category_ids)}
        values = (
            (positions[found.image_id], *found.bbox, found.score, classes.get(found.category_id, -1))
            for found in detections
        )
        rows: np.ndarray = np.fromiter(values, np.dtype((np.float64, 7)), len(detections))
        for position in np.flatnonzero(~np.isfinite(rows).all(axis=1))[:1]:
            raise UserError(
                f"Detection {position + 1} has a bbox or score that is not a finite number. Write it again."
            )
        return cls(truth, rows[rows[:, 6] >= 0])

    def chunks(self, only: np.ndarray | None = None) -> Iterator[Chunk]:
        """Whole images, so few at a time that matching them takes little memory. `only` are indices, in order."""
        images = np.arange(len(self.images)) if only is None else only
        rows = self.rows_by_image()
        found = np.array([len(rows[index]) for index in images])
        labelled = np.array([len(self.images[index].annotations) for index in images])
        cost = (found + labelled) / _CHUNK_BOXES + found * labelled / _CHUNK_PAIRS
        for part in np.split(images, np.flatnonzero(np.diff(np.cumsum(cost).astype(int))) + 1) if len(images) else ():
            yield Chunk(self.dataset(part.tolist()), np.concatenate([rows[index] for index in part]))

    def rows_by_image(self) -> list[np.ndarray]:
        """For each of `images`, indices into `rows`."""
        found = np.bincount(self.rows[:, 0].astype(int), minlength=len(self.images) + 1)
        return np.split(np.argsort(self.rows[:, 0], kind="stable"), np.cumsum(found)[1:-1])

    def dataset(self, images: Sequence[int]) -> dict[str, Any]:
        labelled = ((index + 1, label) for index in images for label in self.images[index].annotations)
        return {
            "info": {},
            "images": [{"id": index + 1} for index in images],
            "categories": self.categories,
            "annotations": [
                {"id": position, "image_id": number, "category_id": self.class_numbers[label.category_id]}
                | {"bbox": list(label.bbox), "area": label.area, "iscrowd": label.iscrowd}
                for position, (number, label) in enumerate(labelled, 1)
            ],
        }

    def write_results(self, path: Place) -> None:
        """A COCO results file, with the dataset's own ids."""
        categories = self.truth.category_ids
        with atomic_write(path) as draft, draft.open("wb") as file:
            file.write(b"[")
            for start in range(0, len(self.rows), _CHUNK_BOXES):
                detections = [
                    Detection(self.images[int(image) - 1].image_id, categories[int(kind) - 1], (x, y, w, h), score)
                    for image, x, y, w, h, score, kind in self.rows[start : start + _CHUNK_BOXES].tolist()
                ]
                file.write(b"," * bool(start) + msgspec.json.encode(detections)[1:-1])
            file.write(b"]")
