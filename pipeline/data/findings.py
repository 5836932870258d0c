"""What sharding found in a split. It is kept beside the shards, and the dataset report is made from it."""

import hashlib

import msgspec
import numpy as np

from pipeline.data.records import CROWD
from pipeline.data.validation import ValidImage
from pipeline.imaging import boxes

_NOTICEABLE_PIXELS = 0.5  # Less than this past the edge is rounding.


class Findings(msgspec.Struct):
    class_images: list[int]
    class_boxes: list[int]
    ignored_boxes: int = 0  # crowds and difficult objects
    backgrounds: int = 0
    left_out: list[str] = []
    adjusted: list[str] = []
    image_hashes: dict[str, str] = {}  # to the file's name

    def add(self, image: ValidImage, classes: np.ndarray) -> None:
        """`classes` are those of the boxes that training uses."""
        labels = image.labels
        objects = classes[classes != CROWD].tolist()
        for index in objects:
            self.class_boxes[index] += 1
        for index in set(objects):
            self.class_images[index] += 1
        self.ignored_boxes += len(classes) - len(objects)
        self.backgrounds += not len(classes)
        self.image_hashes.setdefault(hashlib.sha256(image.content).hexdigest()[:20], labels.file_name)
        if image.note:
            self.adjusted.append(f"{labels.file_name}: {image.note}")

        written = boxes.corners_from_coco([label.bbox for label in labels.annotations])
        clipped = boxes.clip(written, (0, 0, labels.width, labels.height))
        dropped = boxes.sizes(clipped).min(axis=1) <= 0
        for row in np.flatnonzero(dropped | (np.abs(written - clipped).max(axis=1) >= _NOTICEABLE_PIXELS)):
            change = "has no area in the image, and is not trained on" if dropped[row] else "is clipped to the image"
            self.adjusted.append(f"{labels.file_name}: box {written[row].round(1).tolist()} {change}")
