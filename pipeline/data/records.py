"""The labels of one image, in the form that sources yield, shards store and scoring reads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from pipeline.imaging import boxes

ImageId = int | str
# What the images' own sizes must do: equal the stated ones, override them, or scale boxes that are in 0..1.
Sizes = Literal["stated", "hinted", "relative"]
CROWD = -1  # in place of a class index: a region that is neither object nor background


class Annotation(msgspec.Struct, gc=False):
    """One COCO label, unclipped, so that scoring sees what the dataset's authors wrote."""

    id: int | str | None
    category_id: int
    bbox: tuple[float, float, float, float]  # x, y, width, height in pixels
    area: float
    iscrowd: int


class ImageLabels(msgspec.Struct, gc=False):
    image_id: ImageId
    file_name: str
    width: int  # 0 when the source does not say
    height: int
    annotations: list[Annotation]

    def renumber(self, new_ids: dict[int, int]) -> None:
        """A box whose category gets no new id is dropped."""
        self.annotations = [label for label in self.annotations if label.category_id in new_ids]
        for label in self.annotations:
            label.category_id = new_ids[label.category_id]


@dataclass
class LabelSet:
    """All that a source says of one split."""

    path: object  # to name in messages
    classes: list[str]
    category_ids: list[int]
    images: list[ImageLabels]
    sizes: Sizes = "stated"
    bad_labels: list[str] = field(default_factory=list)  # why each was left out
    bad_images: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # where it was found, and whatever was not taken as written
    unread: list[str] = field(default_factory=list)  # labels near it that no split took

    def renumber(self, new_ids: dict[int, int]) -> None:
        for image in self.images:
            image.renumber(new_ids)


@dataclass
class Split:
    name: str
    labels: LabelSet
    image_dir: Path

    def origin(self, image: ImageLabels) -> tuple[Path, Sizes]:
        return self.image_dir / image.file_name, self.labels.sizes


def training_boxes(labels: ImageLabels, class_of_category: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Corners clipped to the image, (N, 4), and class indices or CROWD, (N,). A box with no area is dropped."""
    corners = boxes.corners_from_coco([label.bbox for label in labels.annotations])
    corners = boxes.clip(corners, (0, 0, labels.width, labels.height))
    classes = [CROWD if label.iscrowd else class_of_category[label.category_id] for label in labels.annotations]
    has_area = (boxes.sizes(corners) > 0).all(axis=1)
    return corners[has_area], np.array(classes, np.int64)[has_area]
