"""YOLO text labels, described by an ultralytics or Roboflow data.yaml, or by Darknet's .data file."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from pipeline.data.records import Annotation, ImageLabels, LabelSet, Split
from pipeline.data.sources import layout
from pipeline.data.sources.layout import MAX_LABEL_BYTES, MAX_LIST_BYTES, SPLIT_WORDS, AnyCase
from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines, read_text
from pipeline.imaging.images import SUFFIXES

DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")
_LARGEST_RELATIVE = 1.5  # A box may hang over the edge, but a larger value is in pixels.
_NOTHING = ("", "null", "~", "none")


def descriptions(folder: Path) -> list[Path]:
    """The files in a folder that name a training split, as other YAML files do not."""
    found = [path for path in layout.files_under(folder, DESCRIPTION_SUFFIXES, depth=0) if path.stat().st_size < 2**20]
    return [path for path in found if re.search(rb"(?im)^\W*train[\"']?[ \t]*[:=]", path.read_bytes())]


def read_splits(description: Path) -> list[Split]:
    keys = _read_data_file(description) if description.suffix.lower() == ".data" else _read_yaml(description)
    dataset = _Dataset(description, keys)
    listed = {
        SPLIT_WORDS[key]: value for key, value in keys.items() if key in SPLIT_WORDS and _texts(value, description)
    }
    if "train" not in listed:
        raise UserError(f"{description} names no training images. Add a line such as train: images/train.")
    places = {name: dataset.places(name, _texts(value, description)) for name, value in listed.items()}
    if not places.get("test"):
        places["test"] = dataset.unlisted_test(places["train"][0])
    return [dataset.read_split(name, found) for name, found in places.items() if found]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # The base loader builds nothing but text, so a class named `no` or `007` keeps its name and nothing is run.
        keys = yaml.load(read_text(path).expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    return {key.lower(): value for key, value in keys.items()} if isinstance(keys, dict) else {}


def _read_data_file(path: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for _, line in read_lines(path) if not line.startswith(("#", ";")))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _texts(value: Any, description: Path) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise UserError(f"{description} has a nested value where a path belongs. Give a path or a list of paths.")
    return [item for item in values if item.lower() not in _NOTHING]


@dataclass
class _Dataset:
    description: Path
    keys: dict[str, Any]
    files: AnyCase = field(default_factory=AnyCase)

    def __post_init__(self) -> None:
        self.root = self.description.parent
        stated = [self._locate(path, [self.root]) for path in _texts(self.keys.get("path", ""), self.description)]
        # The description's own folder comes first: `path` often still names the original of a copied dataset.
        self.bases = [self.root, *filter(None, stated)]
        self.names = self._names()

    def places(self, split: str, listed: list[str]) -> list[Path]:
        found = [self._locate(text, self.bases) for text in listed]
        # Exports name a test split whether or not it was made.
        if None in found and split != "test":
            raise UserError(
                f"{self.description}: the {split} images, {listed[found.index(None)]}, are not in {self.root}. "
                "Correct the path, or fetch them: a download script is never run."
            )
        return list(filter(None, found))

    def unlisted_test(self, train: Path) -> list[Path]:
        """As train/images gives test/images, and images/train gives images/test."""
        twins = [train.parent.parent / "test" / train.name, train.parent / "test"] if train.is_dir() else []
        found = filter(None, map(self.files.find, twins))
        return [twin for twin in found if twin.is_relative_to(self.root) and any(layout.files_under(twin, SUFFIXES))][
            :1
        ]

    def read_split(self, name: str, places: list[Path]) -> Split:
        paths = list(dict.fromkeys(path for place in places for path in self._images(place)))
        if not paths and name != "test":
            raise UserError(f"{places[0]} has no images for the {name} split. Correct {self.description}.")
        file_names = [os.path.relpath(path, self.root) for path in paths]
        labels = LabelSet(self.description, list(self.names.values()), list(self.names), [], sizes="relative")
        label_files = [self._label_file(path) for path in paths]
        layout.require_labels(
            any(label_files), places[0], name, "Put them beside the images, or in labels/ for images/"
        )
        for image_id, file_name, label_file in zip(layout.image_ids(file_names), file_names, label_files, strict=True):
            annotations = self._annotations(label_file, labels.bad_labels) if label_file else []
            labels.images.append(ImageLabels(image_id, file_name, 0, 0, annotations))
        if all(place.is_dir() for place in places):
            labels.bad_labels += _orphans(set(filter(None, label_files)))
        return Split(name, labels, self.root)

    def _locate(self, text: str, bases: list[Path]) -> Path | None:
        """Paths are often written for another place, as Roboflow's ../train and CVAT's data/ are.

        So leading folders are dropped until the rest is found.
        """
        path = PurePosixPath(text.replace("\\", "/"))
        inner = [part for part in path.parts if part not in ("/", "..")]
        tails = [inner[start:] for start in range(len(inner)) if not start or inner[start:] != ["images"]]
        nearby = [base.joinpath(*tail) for tail in tails for base in bases]
        as_written = [base / path for base in bases]
        candidates = as_written + nearby if path.is_absolute() else nearby[: len(bases)] + as_written + nearby
        return next(filter(None, map(self.files.find, candidates)), None)

    def _names(self) -> dict[int, str]:
        names, count = self.keys.get("names"), self.keys.get("nc", self.keys.get("classes"))
        if isinstance(names, str):
            names = [line for _, line in read_lines(self._locate(names, self.bases) or self.root / names)]
        try:
            pairs = names.items() if isinstance(names, dict) else enumerate(names or ())
            by_index = dict(sorted((int(index), name.strip()) for index, name in pairs))
            counts_agree = count is None or float(count) == len(by_index)
        except (ValueError, TypeError, AttributeError):
            by_index = {}
        if not by_index:
            raise UserError(f"{self.description} has no readable class names. Give names as a list, or by index.")
        if not counts_agree:
            raise UserError(f"{self.description} counts {count} classes and has {len(by_index)} names. Correct one.")
        return by_index

    def _images(self, place: Path) -> list[Path]:
        if place.is_dir():
            return list(layout.files_under(place, SUFFIXES))
        bases = list(dict.fromkeys([place.parent, *self.bases]))
        lines = (line.strip('"') for _, line in read_lines(place, MAX_LIST_BYTES) if not line.startswith("#"))
        return [self._locate(line, bases) or self.root / line for line in lines]  # Vetting names a missing one.

    def _label_file(self, image: Path) -> Path | None:
        beside = image.with_suffix(".txt")
        parts = beside.parts
        twins = [
            Path(*parts[:index], "labels", *parts[index + 1 :])
            for index in reversed(range(len(parts) - 1))
            if parts[index].lower() in ("images", "jpegimages")
        ]
        return next(filter(None, map(self.files.find, [*twins[:1], beside])), None)

    def _annotations(self, label_file: Path, faults: list[str]) -> list[Annotation]:
        annotations = []
        for line_number, line in read_lines(label_file, MAX_LABEL_BYTES):
            try:
                annotations += [] if line.startswith("#") else [self._annotation(line)]
            except ValueError as error:
                faults.append(f"{label_file}, line {line_number}: {error}")
        return annotations

    def _annotation(self, line: str) -> Annotation:
        fields = re.split(r",?\s+|\s*;\s*" if re.search(r"[\s;]", line) else ",", line.rstrip(",;"))
        try:
            index, *values = map(layout.number, filter(None, fields))
        except ValueError:
            raise ValueError(f"'{line[:60]}' is not a row of numbers") from None
        if "kpt_shape" in self.keys:
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise ValueError(f"{len(values) + 1} numbers are neither class, x, y, width, height nor a polygon")
        if index not in self.names:
            raise ValueError(
                f"class {index:g} is not among the {len(self.names)} names, which count from {min(self.names)}"
            )
        if max(map(abs, values)) > _LARGEST_RELATIVE:
            raise ValueError(f"{max(values, key=abs):g} looks like pixels; divide by the image's width and height")
        if len(values) == 4:
            x, y, width, height = values
            left, top = x - width / 2, y - height / 2
        else:
            left, top = min(values[::2]), min(values[1::2])
            width, height = max(values[::2]) - left, max(values[1::2]) - top
        if min(width, height) < 0:
            raise ValueError("its width or height is negative")
        return Annotation(None, int(index), (left, top, width, height), width * height, 0)


def _orphans(used: set[Path]) -> list[str]:
    folders = sorted({path.parent for path in used})
    present = (path for folder in folders for path in layout.files_under(folder, [".txt"], depth=0))
    notes = ("classes", "readme", "train", "val", "test")
    return [f"{path}: has no image" for path in present if path not in used and not path.name.lower().startswith(notes)]
