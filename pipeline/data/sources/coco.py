"""COCO JSON: finding a dataset's label files, and reading the labels."""

import json
import math
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from pipeline.data.records import Annotation, ImageId, ImageLabels, LabelSet, Split
from pipeline.data.sources import labelme, layout
from pipeline.data.sources.conventions import Form, convert_boxes, turned
from pipeline.data.sources.image_folders import find_images
from pipeline.data.sources.layout import SPLIT_WORDS
from pipeline.errors import UserError
from pipeline.filesystem.files import read_json

# The official archive has these beside its boxes.
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff", "panoptic")
_SNIFFED_BYTES = 2**20


class _Image(msgspec.Struct, gc=False):
    id: ImageId
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Attributes(msgspec.Struct, gc=False):
    rotation: float | bool | str | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: ImageId | None
    category_id: int | None = None
    bbox: list[float | None] | None = None
    id: int | str | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    attributes: _Attributes | list | str | None = None


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: Any = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def label_files(folder: Path) -> list[Path]:
    places = [folder, *(path for path in layout.entries(folder) if path.name.lower() in ("annotations", *SPLIT_WORDS))]
    return [path for place in places for path in layout.files_under(place, [".json"], depth=0) if is_label_file(path)]


def read_splits(paths: list[Path], image_dir: Path | None = None) -> list[Split]:
    by_split: dict[str, Path] = {}
    for path in paths:
        name = layout.split_named_in(path.stem) or SPLIT_WORDS.get(path.absolute().parent.name.lower(), "train")
        if by_split.setdefault(name, path) != path:
            raise UserError(
                f"Both {by_split[name]} and {path} could be the {name} split. Name the label file you mean, "
                "or train on both with data.source=[FIRST,SECOND]."
            )
    splits, placeholders = [], set()
    forms: list[Form] = []
    for name in [name for name in layout.SPLITS if name in by_split]:
        labels, form, groups = _read(by_split[name], *forms[:1])
        forms.append(form)
        placeholders |= groups
        _refuse_crowds(labels)
        splits.append(Split(name, labels, find_images(by_split[name], labels, name, image_dir)))
    placeholders -= {
        label.category_id for split in splits for image in split.labels.images for label in image.annotations
    }
    for labels in (split.labels for split in splits):
        kept = [pair for pair in zip(labels.classes, labels.category_ids, strict=True) if pair[1] not in placeholders]
        labels.classes, labels.category_ids = [name for name, _ in kept], [category for _, category in kept]
    return splits


def read_labels(path: Path) -> LabelSet:
    return _read(path)[0]


def _read(path: Path, *likely: Form) -> tuple[LabelSet, Form, set[int]]:
    """Also gives the form that the boxes had, and the categories that only head others, as Roboflow's first does."""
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
    labels, turns = LabelSet(path, list(names.values()), list(names), list(images.values())), []
    for position, label in enumerate(content.annotations):
        image = images.get(str(label.image_id))
        bbox = [value for value in label.bbox or () if value is not None and math.isfinite(value)]
        if image is None:
            fault = f"its image_id {label.image_id!r} is not among the images"
        elif label.category_id not in names:
            fault = f"its category_id {json.dumps(label.category_id)} is not among the categories"
        elif len(bbox) != 4 or min(bbox[2:]) < 0:
            fault = f"its bbox {label.bbox} is not x, y, width, height"
        else:
            x, y, width, height = bbox
            box = Annotation(
                label.id, label.category_id, (x, y, width, height), label.area or 0, int(bool(label.iscrowd))
            )
            image.annotations.append(box)
            if (
                isinstance(label.attributes, _Attributes)
                and isinstance(degrees := label.attributes.rotation, float)
                and degrees
            ):
                turns.append((box, degrees))
            continue
        labels.bad_labels.append(
            f"{path}, annotation {label.id if label.id is not None else f'number {position + 1}'}: {fault}"
        )
    for box, degrees in turns:
        box.bbox = turned(box.bbox, degrees)
    labels.notes += [f"{len(turns):,} boxes have a rotation, and become the upright boxes round them"] * bool(turns)
    form = convert_boxes(labels, *likely)
    for box in (box for image in labels.images for box in image.annotations if not box.area):
        box.area = box.bbox[2] * box.bbox[3]
    parents = {category.supercategory for category in content.categories if isinstance(category.supercategory, str)}
    heads = {kind.id for kind in content.categories if kind.supercategory == "none" and kind.name in parents}
    return labels, form, heads


def _refuse_crowds(labels: LabelSet) -> None:
    flags = [label.iscrowd for image in labels.images for label in image.annotations]
    if 2 * sum(flags) > len(flags):
        raise UserError(
            f"{labels.path}: {sum(flags):,} of its {len(flags):,} annotations have iscrowd=1, and a crowd is never "
            "trained on. CVAT marks every mask so. If they are single objects, clear the mark:\n"
            f"""  sed -i.bak -E 's/"iscrowd": *(1|true)/"iscrowd": 0/g' {shlex.quote(str(labels.path))}"""
        )


def _refuse_repeats(path: Path, kind: str, ids: list[str]) -> None:
    for repeated, count in Counter(ids).most_common(1):
        if count > 1:
            raise UserError(f"{path}: {kind} id {repeated} is used {count} times. Give each {kind} its own id.")


def is_label_file(path: Path) -> bool:
    """By its name or its first keys, so that a damaged label file is reported and other JSON is passed over."""
    if path.name.lower().startswith(_OTHER_TASKS) or labelme.is_label_file(path):
        return False
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    # Label Studio puts a short file of categories alone beside its YOLO labels.
    keys = rb"images|annotations" + rb"|categories" * (len(start) == _SNIFFED_BYTES)
    has_coco_keys = re.search(rb'"(%b)"\s*:\s*\[' % keys, start)
    return bool(has_coco_keys or re.search("instances|annotation|^(train|val|valid|test|labels)$", path.stem.lower()))
