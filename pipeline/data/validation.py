"""Checks on each image and its labels before they enter a shard. Skipping one later would shift the sample order."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.data.records import Annotation, ImageLabels, LabelSet
from pipeline.data.sources.layout import printable
from pipeline.errors import UserError
from pipeline.imaging import boxes
from pipeline.imaging.images import BadImage, load_channels

MAX_BOXES_PER_IMAGE = 10_000
MAX_IMAGE_BYTES = 512 * 2**20
# More faults than both of these mean that the dataset was probably misread.
TOLERATED_SHARE, TOLERATED_COUNT = 0.1, 2


@dataclass(frozen=True)
class ValidImage:
    content: bytes
    extension: str
    labels: ImageLabels
    note: str  # what was done to make them agree


def validate_image(labels: ImageLabels, path: Path, sizes: str) -> ValidImage | str:
    """The image with labels that agree with its upright pixels, or why it is left out."""
    if len(labels.annotations) > MAX_BOXES_PER_IMAGE:
        return f"{path}: has {len(labels.annotations):,} boxes, over the limit of {MAX_BOXES_PER_IMAGE:,}"
    if not os.path.isfile(path):  # noqa: PTH113  # It also takes an overlong name for a missing one.
        return f"{path}: no such file"
    if path.stat().st_size > MAX_IMAGE_BYTES:
        return f"{path}: is over the limit of {MAX_IMAGE_BYTES:,} bytes"
    content = path.read_bytes()
    try:
        picture = load_channels(content, lambda _size: (1, 1))  # Small is quick, and still reads every byte.
    except BadImage as error:
        return f"{path}: {error}"
    stated, annotations, note = (labels.width, labels.height), labels.annotations, ""
    if sizes == "relative":
        annotations = [_in_pixels(label, picture.size) for label in annotations]
    elif all(stated) and stated != picture.size:
        mismatch = f"is {picture.size[0]}x{picture.size[1]}, but its labels say {stated[0]}x{stated[1]}"
        if stated == picture.size[::-1] and picture.orientation in (5, 6, 7, 8):
            annotations = [_turned(label, picture.orientation, picture.size) for label in annotations]
            note = "its boxes were drawn before its EXIF rotation, and are turned with it"
        elif sizes == "hinted":
            note = f"{mismatch}; the image is trusted"
        else:
            return f"{path}: {mismatch}"
    extension = "jpg" if picture.format in ("JPEG", "MPO") else str(picture.format).lower()
    file_name = printable(labels.file_name)
    return ValidImage(content, extension, ImageLabels(labels.image_id, file_name, *picture.size, annotations), note)


def _in_pixels(label: Annotation, size: tuple[int, int]) -> Annotation:
    x, y, width, height = (round(value * side, 3) for value, side in zip(label.bbox, size * 2, strict=True))
    return msgspec.structs.replace(label, bbox=(x, y, width, height), area=width * height)


def _turned(label: Annotation, orientation: int, upright: tuple[int, int]) -> Annotation:
    """A box drawn on the stored pixels of a sideways image, moved to the upright one."""
    corners = boxes.corners_from_coco(label.bbox)
    if orientation in (7, 8):
        corners = boxes.mirror(corners, upright[1])
    corners = corners[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        corners = boxes.mirror(corners, upright[0])
    return msgspec.structs.replace(label, bbox=tuple(boxes.coco_from_corners(corners)[0].tolist()))


def refuse_bad_labels(labels: LabelSet) -> None:
    total = len(labels.bad_labels) + sum(len(image.annotations) for image in labels.images)
    refuse_if_many(labels.bad_labels, total, "labels", labels.path)


def refuse_if_many(faults: list[str], total: int, kind: str, label_file: object) -> None:
    if len(faults) > max(TOLERATED_COUNT, TOLERATED_SHARE * total) or 2 * len(faults) > total:
        examples = "".join(f"\n  {fault}" for fault in faults[:5])
        raise UserError(
            f"{label_file}: at least {len(faults):,} of {total:,} {kind} are unusable, which is over the "
            f"{TOLERATED_SHARE:.0%} that may be left out. Mend or remove them. The first are:{examples}"
        )
