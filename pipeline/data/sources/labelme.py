"""labelme's JSON, one file for each image. A shape becomes the box round it."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from pipeline.data.records import LabelSet, Split
from pipeline.data.sources.named_boxes import NamedBox, note_other_shape, read_pairs
from pipeline.data.sources.pairing import paired_splits, usual_files
from pipeline.filesystem.files import parse_json, read_text
from pipeline.imaging.images import SUFFIXES, Size

_MAX_BYTES = 2**30  # It may hold the image too.
_OPEN_SHAPES = ("point", "points", "line", "linestrip")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_width: int | None = None
    image_height: int | None = None


def is_label_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2**14)
    return b'"shapes"' in start or b'"imageData"' in start


def label_files(root: Path) -> Iterator[Path]:
    return filter(is_label_file, usual_files(root, (".json",)))


def read_splits(root: Path, image_dir: Path | None = None) -> list[Split]:
    # Once the format is known, a file that is named as an image is its label file, even if it is damaged.
    stems = {path.stem for path in usual_files(image_dir or root, SUFFIXES)}
    files = (path for path in usual_files(root, (".json",)) if path.stem in stems or is_label_file(path))
    return read_pairs(root, paired_splits(root, files, image_dir), _read)


def _read(path: Path, labels: LabelSet) -> tuple[Size, list[NamedBox]]:
    content = parse_json(read_text(path, _MAX_BYTES), _File, path, "a labelme file")
    objects: dict[tuple, list[tuple[float, float]]] = {}
    for position, shape in enumerate(content.shapes, 1):
        points = shape.points
        if shape.shape_type in _OPEN_SHAPES:
            note_other_shape(shape.shape_type, labels)
        elif len(points) < 2 or not math.isfinite(sum(map(sum, points))):
            labels.bad_labels.append(f"{path}, shape {position}: its points {points[:4]} enclose nothing")
        else:
            if shape.shape_type == "circle":  # its centre, and a point on it
                (x, y), radius = points[0], math.dist(*points[:2])
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            # Polygons of one class and group are the visible parts of one object.
            is_part = shape.group_id is not None and shape.shape_type in (None, "polygon")
            objects.setdefault((str(shape.label), is_part, shape.group_id if is_part else position), []).extend(points)
    size = content.image_width or 0, content.image_height or 0
    return size, [NamedBox.around(name, points) for (name, *_), points in objects.items()]
