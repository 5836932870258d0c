"""Telling a dataset's format from its folder or its label file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pipeline.data.classes import clean_classes
from pipeline.data.records import Split
from pipeline.data.sources import coco, cvat, labelme, layout, overview, pairing, voc, yolo, yolo_folders
from pipeline.errors import UserError

_WRAPPERS = 2  # as in download/VOCdevkit/VOC2007

_Readings = dict[Path, Callable[[], list[Split]]]  # by the label file that would choose each


def read_splits(source: Path, image_dir: Path | None = None) -> list[Split]:
    for path in (source, image_dir):
        if path is not None and not path.exists():
            raise UserError(f"{path}: no such file or folder. Check the path.")
    readings = _in_folder(source, image_dir, _WRAPPERS) if source.is_dir() else _of_file(source, image_dir)
    if len(readings) > 1:
        choices = "".join(f"\n  {path}" for path in list(readings)[:10])
        raise UserError(
            f"{source} can be read in {len(readings)} ways. Name the label file of the one you mean, "
            f"or train on several with data.source=[FIRST,SECOND]:{choices}"
        )
    if not readings:
        raise UserError(
            f"{source} holds no labels that we know. Name a COCO or labelme .json, a Pascal VOC or CVAT .xml, or "
            "YOLO's data.yaml, .data or classes.txt, or the folder that has one."
        )
    splits = [split for split in next(iter(readings.values()))() if split.labels.images or split.name != "test"]
    for split in splits:
        clean_classes(split.labels)
        split.labels.notes[:0] = [overview.whereabouts(split)] if split.labels.images else []
    if splits and (source.is_dir() or source.suffix.lower() in yolo.DESCRIPTION_SUFFIXES):
        splits[0].labels.unread = overview.left_over(source if source.is_dir() else source.parent, splits)
    return splits


def _of_file(path: Path, image_dir: Path | None) -> _Readings:
    suffix, root = path.suffix.lower(), pairing.root_of(path)
    if suffix in yolo.DESCRIPTION_SUFFIXES:
        if image_dir:
            raise UserError(f"{path} says where its images are, so --images has no effect. Correct its paths instead.")
        return {path: partial(yolo.read_splits, path)}
    if suffix == ".xml" and cvat.is_label_file(path):
        return {path: partial(cvat.read_splits, path, image_dir)}
    if suffix == ".xml":
        return {path: partial(voc.read_splits, root, image_dir)}
    if suffix == ".json" and labelme.is_label_file(path):
        return {path: partial(labelme.read_splits, root, image_dir)}
    if suffix == ".json":
        return {path: partial(coco.read_splits, [path], image_dir)}
    return {path: partial(yolo_folders.read_splits, root, [path], image_dir)} if yolo_folders.is_name_list(path) else {}


def _in_folder(folder: Path, image_dir: Path | None, wrappers: int) -> _Readings:
    readings: _Readings = {}
    root = pairing.root_of(folder) if pairing.is_label_folder(folder) else folder
    if label_files := coco.label_files(folder):
        readings[label_files[0]] = partial(coco.read_splits, label_files, image_dir)
    descriptions = yolo.descriptions(folder)
    for path in (*descriptions, *filter(cvat.is_label_file, layout.files_under(folder, [".xml"], depth=0))):
        readings |= _of_file(path, image_dir)
    if xml := next(voc.label_files(folder), None):
        readings[xml] = partial(voc.read_splits, root, image_dir)
    if readings:  # What follows is often left beside a dataset that was converted from it.
        return readings
    if first := next(labelme.label_files(folder), None):
        readings[first] = partial(labelme.read_splits, root, image_dir)
    if lists := yolo_folders.name_lists(folder):
        readings[lists[0]] = partial(yolo_folders.read_splits, root, lists, image_dir)
    inner: _Readings = {}
    for path in (path for path in layout.entries(folder) if wrappers and not readings and path.is_dir()):
        inner |= _in_folder(path, image_dir, wrappers - 1)
    return readings or inner
