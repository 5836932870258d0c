"""Saying where each split was found, and naming the labels under a dataset's folder that no split took."""

import itertools
import os
from collections import Counter
from pathlib import Path

from pipeline.data.records import Split
from pipeline.data.sources import coco, cvat, layout
from pipeline.imaging.images import SUFFIXES

_MOST_FOLDERS, _MOST_OPENED, _MOST_NAMED = 10_000, 100, 10


def whereabouts(split: Split) -> str:
    folders = {os.path.dirname(image.file_name) for image in split.labels.images}  # noqa: PTH120  # Text is quicker.
    places = [os.path.abspath(split.image_dir / folder) for folder in folders]  # noqa: PTH100
    return f"{len(split.labels.images):,} images in {os.path.commonpath(places)}, labelled by {split.labels.path}"


def left_over(root: Path, splits: list[Split]) -> list[str]:
    """An image counts as labelled if any text, XML or JSON file under the root has its name."""
    taken: dict[str, set[str]] = {}
    for split in splits:
        by_folder: dict[str, set[str]] = {}
        for folder, name in (os.path.split(image.file_name) for image in split.labels.images):
            by_folder.setdefault(folder, set()).add(layout.folded(name))
        for folder, folded_names in by_folder.items():
            taken.setdefault(layout.folded(os.path.realpath(split.image_dir / folder)), set()).update(folded_names)

    others, image_stems = [], set()
    label_files: dict[str, list[tuple[str, str]]] = {}
    for folder, inner, names in itertools.islice(os.walk(root), _MOST_FOLDERS):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        here = taken.get(layout.folded(os.path.realpath(folder)), set())
        for name in (name for name in names if not name.startswith(".")):
            stem, suffix = os.path.splitext(layout.folded(name))  # noqa: PTH122
            if suffix in SUFFIXES:
                image_stems.add(stem)
                others += [] if stem + suffix in here else [(folder, stem)]
            elif suffix in (".txt", ".xml", ".json"):
                label_files.setdefault(stem, []).append((folder, name))

    unused = Counter(folder for folder, stem in others if stem in label_files)
    notes = [
        f"{count:,} images in {folder} seem to have labels, and are in no split" for folder, count in unused.items()
    ]
    read = {os.path.realpath(str(split.labels.path)) for split in splits}
    apart = (Path(*file) for stem, files in label_files.items() if stem not in image_stems for file in files)
    for path in itertools.islice((path for path in apart if path.suffix.lower() != ".txt"), _MOST_OPENED):
        reader = coco if path.suffix.lower() == ".json" else cvat
        if os.path.realpath(path) not in read and path.is_file() and reader.is_label_file(path):
            notes.append(f"{path} seems to hold labels, and is not read")
    return notes[:_MOST_NAMED] + [f"{len(notes) - _MOST_NAMED:,} more such places are not read"] * (
        len(notes) > _MOST_NAMED
    )
