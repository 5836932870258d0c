"""COCO JSON: finding a dataset's label files and images, and reading the labels."""

import math
import re
from collections import Counter
from pathlib import Path

import msgspec

from pipeline.data.records import Annotation, ImageId, ImageLabels, LabelSet, Split
from pipeline.errors import UserError
from pipeline.files import read_json

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# The official archive has these beside its boxes.
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff", "panoptic", ".")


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


def read_splits(source: Path, image_dir: Path | None = None) -> list[Split]:
    """The splits of a dataset folder, or the one split of a label file."""
    for path in (source, image_dir):
        if path is not None and not path.exists():
            raise UserError(f"{path}: no such file or folder. Check the path.")
    label_files = _label_files(source) if source.is_dir() else {_split_name(source) or "train": source}
    splits = []
    for name, path in label_files.items():
        labels = read_labels(path)
        splits.append(Split(name, labels, _find_images(labels, name, image_dir)))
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
        bad_labels.append(f"annotation {label.id if label.id is not None else f'number {position + 1}'}: {fault}")
    return LabelSet(path, list(names.values()), list(names), list(images.values()), bad_labels)


def _refuse_repeats(path: Path, kind: str, ids: list[str]) -> None:
    for repeated, count in Counter(ids).most_common(1):
        if count > 1:
            raise UserError(f"{path}: {kind} id {repeated} is used {count} times. Give each {kind} its own id.")


def _split_name(label_file: Path) -> str | None:
    """From a word in the file's name, as in instances_val2017.json, or from its folder, as in valid/labels.json."""
    words = [*reversed(re.findall("[a-z]+", label_file.stem.lower())), label_file.parent.name.lower()]
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def _label_files(folder: Path) -> dict[str, Path]:
    places = [folder, *(path for path in folder.iterdir() if path.name.lower() in ("annotations", *_SPLIT_WORDS))]
    found = sorted(
        path
        for place in places
        for path in place.glob("*.[jJ][sS][oO][nN]")
        if not path.name.lower().startswith(_OTHER_TASKS)
    )
    if not found:
        raise UserError(
            f"{folder} has no COCO label file. Put one such as annotations/instances_train.json there, "
            "or name the label file itself."
        )
    named = [(name, path) for path in found if (name := _split_name(path))]
    # Beside a training file, an unnamed one is some note; without one, it is the training set.
    if not any(name == "train" for name, _ in named):
        named += [("train", path) for path in found if not _split_name(path)]
    label_files: dict[str, Path] = {}
    for name, path in named:
        if name in label_files:
            raise UserError(f"Both {label_files[name]} and {path} could be the {name} split. Name the label file.")
        label_files[name] = path
    return label_files


def _find_images(labels: LabelSet, split: str, given: Path | None) -> Path:
    """The usual place that holds most of a sample of the images."""
    if not labels.images:
        raise UserError(f"{labels.path} lists no images. Export it again with its images.")
    beside = labels.path.absolute().parent
    roots = [given] if given else [beside, beside / "images", beside.parent, beside.parent / "images"]
    words = [word for word, name in _SPLIT_WORDS.items() if name == split]
    folders = [labels.path.stem.removeprefix("instances_"), *words, ""]
    # Splits may share file names, so this split's own folder is tried before any general one.
    candidates = [root / folder / inner for folder in folders for root in roots for inner in ("", "images")]
    sample = labels.images[:: math.ceil(len(labels.images) / 50)]
    hits = {place: sum((place / image.file_name).is_file() for image in sample) for place in candidates}
    best = max(hits, key=lambda place: hits[place])
    if not hits[best]:
        raise UserError(
            f"The images of {labels.path}, such as '{sample[0].file_name}', are not in or near {roots[0]}. "
            "Name their folder: yolov3 shard LABELS OUT --images DIR."
        )
    return best
