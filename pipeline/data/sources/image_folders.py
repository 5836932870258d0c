"""Finding the images that one label file names."""

import math
import os
import re
from collections import Counter
from pathlib import Path, PurePosixPath

from pipeline.data.records import LabelSet
from pipeline.data.sources import layout
from pipeline.data.sources.layout import SPLIT_WORDS, AnyCase
from pipeline.data.sources.pairing import root_of
from pipeline.errors import UserError
from pipeline.imaging.images import SUFFIXES


def find_images(label_file: Path, labels: LabelSet, split: str, given: Path | None, subset: str = "") -> Path:
    """The folder that the file names start from. If their own folders are not there, they are changed to fit."""
    if not labels.images:
        raise UserError(f"{label_file} lists no images. Export it again with its images.")
    beside, files = label_file.absolute().parent, AnyCase()
    roots = [given] if given else [beside, beside / "images", beside.parent, beside.parent / "images"]
    words = [word for word, name in SPLIT_WORDS.items() if name == split]
    own = subset or re.sub("(?i)^instances_", "", label_file.stem)
    # Splits may share file names, so this split's own folder is tried before any general one.
    folders = [own, *words, *(f"{word}2017" for word in words), ""]
    usual = (root / folder / inner for folder in folders for root in roots for inner in ("", "images", "data"))
    places = list(dict.fromkeys(filter(None, map(files.find, usual))))
    sample = labels.images[:: math.ceil(len(labels.images) / 50)]
    hits = {
        place: sum(files.find(place / image.file_name) not in (None, place) for image in sample) for place in places
    }
    if hits[best := max(hits, key=hits.__getitem__)]:
        return best

    root = given or root_of(label_file)
    own_folders = [place for place in places if place.is_relative_to(root) and place.name.lower() in folders[:-1]]
    for folder in (*own_folders, root):
        if _pair_by_base_name(labels, folder):
            return folder
    remedy = "Name the folder that has them, each under a name of its own" if given else "Name their folder"
    raise UserError(
        f"The images of {label_file}, such as '{sample[0].file_name}', are not in or near {roots[0]}. "
        f"{remedy}: yolov3 shard LABELS OUT --images DIR."
    )


def _pair_by_base_name(labels: LabelSet, folder: Path) -> bool:
    """Only a name that one image has, both in the labels and in the folder, is safe."""
    on_disk = layout.by_unique_key(layout.files_under(folder, SUFFIXES, depth=6), lambda path: path.name)
    names = [layout.folded(PurePosixPath(image.file_name).name) for image in labels.images]
    counts = Counter(names)
    paired = [
        (image, name) for image, name in zip(labels.images, names, strict=True) if counts[name] == 1 and name in on_disk
    ]
    if paired:
        labels.notes.append(
            f"its images are not where '{paired[0][0].file_name}' says, and are paired by their base names"
        )
    for image, name in paired:
        image.file_name = os.path.relpath(on_disk[name], folder)
    return bool(paired)
