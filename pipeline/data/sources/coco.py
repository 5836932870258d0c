"""COCO JSON: finding a dataset's label files and images, and reading the labels."""

import math
import re
from collections import Counter
from pathlib import Path

import msgspec

from pipeline.data.records import Annotation, ImageId, ImageLabels, LabelSet, Split
from pipeline.data.sources import layout
from pipeline.data.sources.layout import SPLIT_WORDS, AnyCase
from pipeline.errors import UserError
from pipeline.filesystem.files import read_json

# The official archive has these beside its boxes.
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff", "panoptic")


class _Image(msgspec.Struct, gc=False):
    id: ImageId
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: ImageId
    category_id: int
    bbox: list[float | None] | None = None
    id: int | str | None = None
    area: float | None = None
    iscrowd: bool | None = None


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def label_files(folder: Path) -> list[Path]:
    places = [folder, *(path for path in layout.entries(folder) if path.name.lower() in ("annotations", *SPLIT_WORDS))]
    found = (path for place in places for path in layout.files_under(place, [".json"], depth=0))
    return [path for path in found if not path.name.lower().startswith(_OTHER_TASKS) and _is_labels(path)]


def read_splits(paths: list[Path], image_dir: Path | None = None) -> list[Split]:
    by_split: dict[str, Path] = {}
    for path in paths:
        name = layout.split_named_in(path.stem) or SPLIT_WORDS.get(path.absolute().parent.name.lower(), "train")
        if by_split.setdefault(name, path) != path:
            raise UserError(
                f"Both {by_split[name]} and {path} could be the {name} split. Name the label file you mean."
            )
    splits = []
    for name in [name for name in ("train", "val", "test") if name in by_split]:
        labels = read_labels(by_split[name])
        splits.append(Split(name, labels, _find_images(by_split[name], labels, name, image_dir)))
    return splits


def read_labels(path: Path) -> LabelSet:
    content = read_json(path, _File, "a COCO label file")
    _refuse_repeats(path, "image", [str(image.id) for image in content.images])
    _refuse_repeats(path, "category", [str(category.id) for category in content.categories])
    if not content.categories:
        raise UserError(f"{path} has no categories. Export it again with its classes.")
    names = {category.id: str(category.name) for category in sorted(content.categories, key=lambda c: c.id)}
    # Keyed by text, since exporters write one id as 7 here and "7" there.
    images = {
        str(image.id): ImageLabels(
            image.id, image.file_name.replace("\\", "/"), round(image.width or 0), round(image.height or 0), []
        )
        for image in content.images
    }
    bad_labels = []
    for position, label in enumerate(content.annotations):
        image = images.get(str(label.image_id))
        bbox = [value for value in label.bbox or () if value is not None and math.isfinite(value)]
        if image is None:
            fault = f"its image_id {label.image_id!r} is not among the images"
        elif label.category_id not in names:
            fault = f"its category_id {label.category_id} is not among the categories"
        elif len(bbox) != 4 or min(bbox[2:]) < 0:
            fault = f"its bbox {label.bbox} is not x, y, width, height"
        else:
            x, y, width, height = bbox
            area = label.area or width * height
            crowd = int(bool(label.iscrowd))
            image.annotations.append(Annotation(label.id, label.category_id, (x, y, width, height), area, crowd))
            continue
        bad_labels.append(
            f"{path}, annotation {label.id if label.id is not None else f'number {position + 1}'}: {fault}"
        )
    return LabelSet(path, list(names.values()), list(names), list(images.values()), bad_labels=bad_labels)


def _refuse_repeats(path: Path, kind: str, ids: list[str]) -> None:
    for repeated, count in Counter(ids).most_common(1):
        if count > 1:
            raise UserError(f"{path}: {kind} id {repeated} is used {count} times. Give each {kind} its own id.")


def _is_labels(path: Path) -> bool:
    """By its name or its first keys, so that a damaged label file is reported and other JSON is passed over."""
    with path.open("rb") as file:
        has_coco_keys = re.search(rb'"(images|annotations|categories)"\s*:\s*\[', file.read(2**20))
    return bool(has_coco_keys or re.search("instances|annotation|^(train|val|valid|test|labels)$", path.stem.lower()))


def _find_images(label_file: Path, labels: LabelSet, split: str, given: Path | None) -> Path:
    """The usual place that holds most of a sample of the images."""
    if not labels.images:
        raise UserError(f"{label_file} lists no images. Export it again with its images.")
    beside, files = label_file.absolute().parent, AnyCase()
    roots = [given] if given else [beside, beside / "images", beside.parent, beside.parent / "images"]
    words = [word for word, name in SPLIT_WORDS.items() if name == split]
    folders = [re.sub("(?i)^instances_", "", label_file.stem), *words, *(f"{word}2017" for word in words), ""]
    # Splits may share file names, so this split's own folder is tried before any general one.
    usual = (root / folder / inner for folder in folders for root in roots for inner in ("", "images", "data"))
    sample = labels.images[:: math.ceil(len(labels.images) / 50)]
    hits = {
        place: sum(files.find(place / image.file_name) not in (None, place) for image in sample)
        for place in filter(None, map(files.find, usual))
    }
    best = max(hits, key=lambda place: hits[place])
    if not hits[best]:
        raise UserError(
            f"The images of {label_file}, such as '{sample[0].file_name}', are not in or near {roots[0]}. "
            "Name their folder: yolov3 shard LABELS OUT --images DIR."
        )
    return best
