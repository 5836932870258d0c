"""Checks on each image and its labels before they enter a shard. Skipping one later would shift the sample order."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline import boxes
from pipeline.data.records import Annotation, ImageLabels, LabelSet
from pipeline.errors import UserError
from pipeline.images import BadImage, load_picture

MAX_BOXES_PER_IMAGE = 10_000
MAX_IMAGE_BYTES = 512 * 2**20
# More faults than both of these mean that the dataset was probably misread.
TOLERATED_SHARE, TOLERATED_COUNT = 0.1, 2


@dataclass(frozen=True)
class VettedImage:
    content: bytes
    extension: str
    labels: ImageLabels


def vet_image(labels: ImageLabels, image_dir: Path) -> VettedImage | str:
    """The image with labels that agree with its upright pixels, or why it is left out."""
    path = image_dir / labels.file_name
    if len(labels.annotations) > MAX_BOXES_PER_IMAGE:
        return f"{path}: has {len(labels.annotations):,} boxes, over the limit of {MAX_BOXES_PER_IMAGE:,}"
    if not path.is_file():
        return f"{path}: no such file"
    if path.stat().st_size > MAX_IMAGE_BYTES:
        return f"{path}: is over the limit of {MAX_IMAGE_BYTES:,} bytes"
    content = path.read_bytes()
    try:
        picture = load_picture(content, (32, 32))  # Small is quick, and still reads every byte.
    except BadImage as error:
        return f"{path}: {error}"
    stated, annotations = (labels.width, labels.height), labels.annotations
    if all(stated) and stated != picture.size:
        if stated != picture.size[::-1] or picture.orientation not in (5, 6, 7, 8):
            return f"{path}: is {picture.size[0]}x{picture.size[1]}, but its labels are for {stated[0]}x{stated[1]}"
        annotations = [_turned(label, picture.orientation, picture.size) for label in annotations]
    extension = "jpg" if picture.format in ("JPEG", "MPO") else str(picture.format).lower()
    return VettedImage(content, extension, ImageLabels(labels.image_id, labels.file_name, *picture.size, annotations))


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


def refuse_if_many(faults: list[str], total: int, kind: str, label_file: Path) -> None:
    if len(faults) > max(TOLERATED_COUNT, TOLERATED_SHARE * total) or 2 * len(faults) > total:
        examples = "".join(f"\n  {fault}" for fault in faults[:5])
        raise UserError(
            f"{label_file}: at least {len(faults):,} of {total:,} {kind} are unusable, which is over the "
            f"{TOLERATED_SHARE:.0%} that may be left out. Mend or remove them. The first are:{examples}"
        )
