"""YOLO text labels with a list of names and no description, as Label Studio, labelImg and Roboflow write them."""

import os
from pathlib import Path

from pipeline.data.records import Split
from pipeline.data.sources.layout import SPLIT_WORDS
from pipeline.data.sources.pairing import paired_splits, usual_files
from pipeline.data.sources.yolo_rows import RowReader
from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines

NAME_SUFFIXES = (".txt", ".names", ".labels")
NAME_LISTS = ("classes", "predefined_classes", "labels", "names")


def is_name_list(path: Path) -> bool:
    return path.suffix.lower() in NAME_SUFFIXES[1:] or path.stem.lower() in NAME_LISTS


def is_label_file(path: Path) -> bool:
    stem = path.stem.lower()
    return not (stem in (*NAME_LISTS, *SPLIT_WORDS, "trainval") or stem.startswith(("readme", "license")))


def name_lists(root: Path) -> list[Path]:
    """None unless there are text labels too. Other formats come with such lists as well."""
    files = list(usual_files(root, NAME_SUFFIXES))
    lists = list(filter(is_name_list, files))
    return lists if any(is_label_file(path) and not is_name_list(path) for path in files) else []


def read_splits(root: Path, lists: list[Path], image_dir: Path | None = None) -> list[Split]:
    names, *others = ([line for _, line in read_lines(path)] for path in lists)
    if not names:
        raise UserError(f"{lists[0]} has no class names. Write one on each line.")
    for path in (path for path, other in zip(lists[1:], others, strict=True) if other != names):
        raise UserError(
            f"{lists[0]} and {path} list different classes. If one is right for all labels, name that file."
        )
    members = paired_splits(root, filter(is_label_file, usual_files(root, (".txt",))), image_dir)
    reader = RowReader.fitting(
        dict(enumerate(names)), [pair.label_file for pairs in members.values() for pair in pairs]
    )
    splits = []
    for name, pairs in members.items():
        found = [(os.path.relpath(pair.image, root), pair.label_file) for pair in pairs if pair.image]
        labels = reader.label_set(lists[0], [file_name for file_name, _ in found], [path for _, path in found])
        labels.bad_labels += [f"{pair.label_file}: has no image" for pair in pairs if not pair.image]
        splits.append(Split(name, labels, root))
    return splits
