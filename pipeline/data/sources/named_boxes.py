"""Formats whose boxes carry a class's name, and which list no classes of their own."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.data.classes import clean_name
from pipeline.data.records import Annotation, ImageLabels, LabelSet, Split
from pipeline.data.sources import layout
from pipeline.data.sources.conventions import Bbox
from pipeline.data.sources.pairing import Pair
from pipeline.errors import UserError
from pipeline.imaging.images import Size


class NamedBox(NamedTuple):
    name: str
    bbox: Bbox  # as COCO's
    is_ignored: bool = False

    @classmethod
    def around(cls, name: str, points: Iterable[Sequence[float]]) -> "NamedBox":
        across, down = zip(*points, strict=True)
        return cls(name, (min(across), min(down), max(across) - min(across), max(down) - min(down)))


Reader = Callable[[Path, LabelSet], tuple[Size, list[NamedBox]]]  # It adds its faults to the label set.
Labelled = list[tuple[ImageLabels, list[NamedBox]]]


def read_pairs(root: Path, members: dict[str, list[Pair]], read: Reader) -> list[Split]:
    splits, labelled = [], []
    for name, pairs in members.items():
        labels = LabelSet(root, [], [], [], sizes="hinted")
        labels.bad_labels += [f"{pair.label_file}: has no image" for pair in pairs if not pair.image]
        files = [(os.path.relpath(pair.image, root), pair.label_file) for pair in pairs if pair.image]
        for image_id, (file_name, path) in zip(layout.image_ids([name for name, _ in files]), files, strict=True):
            try:
                size, found = read(path, labels) if path else ((0, 0), [])
            except UserError as error:
                labels.bad_images.append(str(error))  # With its objects unknown, it must not pass for background.
                continue
            labels.images.append(ImageLabels(image_id, file_name, *size, []))
            labelled.append((labels.images[-1], found))
        splits.append(Split(name, labels, root))
    return with_boxes(splits, labelled)


def with_boxes(splits: list[Split], labelled: Labelled, listed: Sequence[str] = ()) -> list[Split]:
    """Classes are numbered from 1: those that are listed, and then the others by name."""
    meant = _usual_spellings(Counter(box.name for _, found in labelled for box in found), listed)
    names = list(dict.fromkeys([*map(clean_name, listed), *sorted(meant.values())]))
    ids = {name: number for number, name in enumerate(names, 1)}
    for image, found in labelled:
        image.annotations += [
            Annotation(None, ids[meant[name]], box, box[2] * box[3], int(skip)) for name, box, skip in found
        ]
    for typed, name in meant.items():
        splits[0].labels.notes += [f"the class '{typed}' is taken for '{name}'"] * (clean_name(typed) != name)
    for split in splits:
        split.labels.classes, split.labels.category_ids = names, list(ids.values())
    return splits


def _usual_spellings(counts: Counter[str], listed: Sequence[str]) -> dict[str, str]:
    """These names are typed box by box, so their letter case slips. But the letters a and A may be two classes."""
    usual: dict[str, str] = {}
    meant = {}
    for typed, _ in counts.most_common():
        name = clean_name(typed)
        key = name if len(name) == 1 or typed in listed else unicodedata.normalize("NFKC", name).casefold()
        meant[typed] = usual.setdefault(key, name)
    return meant


def note_other_shape(kind: str, labels: LabelSet) -> None:
    if (note := f"shapes of the kind '{kind}' enclose nothing, and are passed over") not in labels.notes:
        labels.notes.append(note)
