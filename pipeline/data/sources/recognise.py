"""Telling a dataset's format from its folder or its label file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pipeline.data.records import Split
from pipeline.data.sources import coco, layout, voc, yolo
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
            f"{source} can be read in {len(readings)} ways. Name the label file of the one you mean:{choices}"
        )
    if not readings:
        raise UserError(
            f"{source} holds no labels that we know. Name a COCO .json, a YOLO data.yaml, a Darknet .data "
            "or a Pascal VOC .xml file, or the folder that has one."
        )
    return [split for split in next(iter(readings.values()))() if split.labels.images or split.name != "test"]


def _of_file(path: Path, image_dir: Path | None) -> _Readings:
    suffix = path.suffix.lower()
    if suffix in yolo.DESCRIPTION_SUFFIXES:
        if image_dir:
            raise UserError(f"{path} says where its images are, so --images has no effect. Correct its paths instead.")
        return {path: partial(yolo.read_splits, path)}
    if suffix == ".xml":
        return {path: partial(voc.read_splits, voc.root_of(path), image_dir)}
    return {path: partial(coco.read_splits, [path], image_dir)} if suffix == ".json" else {}


def _in_folder(folder: Path, image_dir: Path | None, wrappers: int) -> _Readings:
    readings: _Readings = {}
    if label_files := coco.label_files(folder):
        readings[label_files[0]] = partial(coco.read_splits, label_files, image_dir)
    for description in yolo.descriptions(folder):
        readings |= _of_file(description, image_dir)
    if xml := voc.first_label_file(folder):
        readings[xml] = partial(
            voc.read_splits, voc.root_of(folder) if voc.is_label_folder(folder) else folder, image_dir
        )
    if readings or not wrappers:
        return readings
    inner = (_in_folder(path, image_dir, wrappers - 1) for path in layout.entries(folder) if path.is_dir())
    return {path: read for found in inner for path, read in found.items()}
