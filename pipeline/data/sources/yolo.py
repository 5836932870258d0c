"""YOLO text labels, described by an ultralytics or Roboflow data.yaml, or by Darknet's .data file."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from pipeline.data.records import Split
from pipeline.data.sources import layout
from pipeline.data.sources.layout import MAX_LIST_BYTES, SPLIT_WORDS
from pipeline.data.sources.yolo_folders import is_label_file
from pipeline.data.sources.yolo_paths import PathFinder
from pipeline.data.sources.yolo_rows import RowReader
from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines, read_text
from pipeline.imaging.images import SUFFIXES

DESCRIPTION_SUFFIXES = (".yaml", ".yml", ".data")
# ultralytics saves its arguments as YAML too, with `val: true` among them.
_NAMES_A_SPLIT = rb"(?im)^\W*(train|val|valid)[\"']?[ \t]*[:=](?![ \t]*(true|false)\b)"
_NOTHING = ("", "null", "~", "none")
_MOST_UNNAMED = 100_000


def descriptions(folder: Path) -> list[Path]:
    """The files in a folder that name a split, as other YAML files do not."""
    found = [path for path in layout.files_under(folder, DESCRIPTION_SUFFIXES, depth=0) if path.stat().st_size < 2**20]
    return [path for path in found if re.search(_NAMES_A_SPLIT, path.read_bytes())]


def read_splits(description: Path) -> list[Split]:
    keys = _read_data_file(description) if description.suffix.lower() == ".data" else _read_yaml(description)
    texts = {SPLIT_WORDS[key]: _texts(value, description) for key, value in keys.items() if key in SPLIT_WORDS}
    listed = {name: texts[name] for name in layout.SPLITS if texts.get(name)}
    if listed.keys() <= {"test"}:
        raise UserError(f"{description} names no training images. Add a line such as train: images/train.")
    dataset, places, notes = _Dataset(description, keys, next(iter(listed.values()))[0]), {}, []
    for name, written in listed.items():
        # ultralytics needs a val key, so a dataset with one split names it twice.
        if next(other for other in listed if listed[other] == written) != name:
            notes.append(f"{description.name} names the same images for {name}, so there is no {name} split")
        else:
            places[name] = dataset.places(name, written)
    for name in ("val", "test") if "train" in places else ():
        if not places.get(name) and (found := dataset.unlisted(name, places)):
            places[name] = found
            notes.append(f"{description.name} does not name the {name} split that lies beside it, which is read too")
    dataset.refuse_overlap(places)
    splits = dataset.read({name: places[name] for name in layout.SPLITS if places.get(name)})
    splits[0].labels.notes += notes
    return splits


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


class _Dataset:
    def __init__(self, description: Path, keys: dict[str, Any], first_path: str) -> None:
        self.description, self.keys, self.root = description, keys, description.parent
        self.paths, self.bases = PathFinder(description), [self.root]
        for text in _texts(keys.get("path", ""), description):
            # A dataset that has moved still names its old place, and then has its images beside the description.
            if (stated := self.paths.find(text, [self.root])) and self.paths.find(first_path, [stated]):
                self.bases = [stated, self.root]
        self.names = self._names()

    def places(self, split: str, listed: list[str]) -> list[Path]:
        # Only a list of images may lie beside the description when `path` is elsewhere. A folder there is another one.
        bases = [self.bases if text.lower().endswith(".txt") else self.bases[:1] for text in listed]
        found = list(map(self.paths.find_distinct, listed, bases))
        # Exports name a test split whether or not it was made.
        if None in found and split != "test":
            raise UserError(
                f"{self.description}: the {split} images, {listed[found.index(None)]}, are not in {self.bases[0]}. "
                "Correct the path, or fetch them: a download script is never run."
            )
        return list(filter(None, found))

    def unlisted(self, split: str, taken: dict[str, list[Path]]) -> list[Path]:
        """As train/images gives test/images, images/train gives images/test, and train.txt gives test.txt."""
        train, words = taken["train"][0], [word for word, name in SPLIT_WORDS.items() if name == split]
        twins = [
            twin
            for word in words
            for twin in (
                train.parent.parent / word / train.name,
                train.parent / f"{word}{train.suffix * train.is_file()}",
            )
        ]
        for twin in filter(None, map(self.paths.files.find, twins)):
            is_own = any(twin.is_relative_to(base) for base in self.bases) and twin.is_dir() == train.is_dir()
            if is_own and not any(twin in places for places in taken.values()):
                images = layout.files_under(twin, SUFFIXES) if twin.is_dir() else self._listed(twin, self.paths.find)
                if any(split == "test" or self._label_file(image) for image in images):
                    return [twin]
        return []

    def refuse_overlap(self, places: dict[str, list[Path]]) -> None:
        named = [(name, path.resolve()) for name, paths in places.items() for path in paths]
        for (name, path), (other, outer) in itertools.permutations(named, 2):
            if name != other and path.is_relative_to(outer):
                raise UserError(
                    f"{self.description}: the {name} images, in {path}, are among the {other} images too. "
                    "Give each split a folder or a list of its own."
                )

    def read(self, places: dict[str, list[Path]]) -> list[Split]:
        images = {name: self._images(name, found) for name, found in places.items()}
        label_files = {name: list(map(self._label_file, paths)) for name, paths in images.items()}
        if "kpt_shape" in self.keys:
            reader = RowReader(self.names, has_landmarks=bool(self.keys["kpt_shape"]))
        else:
            reader = RowReader.fitting(self.names, next(iter(label_files.values())))
        splits = []
        for name, paths in images.items():
            remedy = "Put them beside the images, or in labels/ for images/"
            layout.require_labels(any(label_files[name]), places[name][0], name, remedy)
            labels = reader.label_set(
                self.description, [os.path.relpath(path, self.root) for path in paths], label_files[name]
            )
            if all(place.is_dir() for place in places[name]):
                labels.bad_labels += _orphans(set(filter(None, label_files[name])))
            splits.append(Split(name, labels, self.root))
        return splits

    def _names(self) -> dict[int, str]:
        names, count = self.keys.get("names"), self.keys.get("nc", self.keys.get("classes"))
        if names and isinstance(names, str):
            names = [line for _, line in read_lines(self.paths.find(names, self.bases) or self.root / names)]
        try:
            names = names or map(str, range(int(count) if 0 < int(count) <= _MOST_UNNAMED else 0))  # type: ignore[arg-type]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            by_index = dict(sorted((int(index), name.strip()) for index, name in pairs))
            counts_agree = count is None or float(count) == len(by_index)
        except (ValueError, TypeError, AttributeError):
            by_index = {}
        if not by_index:
            raise UserError(f"{self.description} has no readable class names. Give names as a list, or by index.")
        if not counts_agree:
            raise UserError(f"{self.description} counts {count} classes and has {len(by_index)} names. Correct one.")
        return by_index

    def _images(self, split: str, places: list[Path]) -> list[Path]:
        found = (
            layout.files_under(place, SUFFIXES) if place.is_dir() else self._listed(place, self.paths.find_distinct)
            for place in places
        )
        if not (paths := list(dict.fromkeys(itertools.chain.from_iterable(found)))) and split != "test":
            raise UserError(f"{places[0]} has no images for the {split} split. Correct {self.description}.")
        return paths

    def _listed(self, place: Path, find: Callable[[str, list[Path]], Path | None]) -> Iterator[Path]:
        bases = list(dict.fromkeys([place.parent, *self.bases]))
        lines = (line.strip('"') for _, line in read_lines(place, MAX_LIST_BYTES) if not line.startswith("#"))
        return (find(line, bases) or self.root / line for line in lines)  # Vetting names a missing one.

    def _label_file(self, image: Path) -> Path | None:
        beside = image.with_suffix(".txt")
        parts = beside.parts
        twins = [
            Path(*parts[:index], "labels", *parts[index + 1 :])
            for index in reversed(range(len(parts) - 1))
            if parts[index].lower() in ("images", "jpegimages")
        ]
        return next(filter(None, map(self.paths.files.find, [*twins[:1], beside])), None)


def _orphans(used: set[Path]) -> list[str]:
    folders = sorted({path.parent for path in used})
    present = (path for folder in folders for path in layout.files_under(folder, [".txt"], depth=0))
    return [f"{path}: has no image" for path in present if path not in used and is_label_file(path)]
