"""Datasets with a label file for each image, and no description: which file is whose, and in which split.

Files are paired by their own names, since the name that a label file gives for its image is often wrong.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.data.sources import layout
from pipeline.data.sources.layout import MAX_LIST_BYTES, SPLIT_WORDS, SPLITS, AnyCase
from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines
from pipeline.imaging.images import SUFFIXES

_LABEL_FOLDERS = ("annotations", "annotation", "annots", "ann", "xml", "xmls", "json", "jsons", "labels")
_IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "pngimages", "data")

_Key = tuple[str, ...]  # a file's place, without the folders that only tell labels from images


@dataclass
class Pair:
    image: Path | None = None
    label_file: Path | None = None


def usual_files(folder: Path, suffixes: tuple[str, ...], depth: int = 2) -> Iterator[Path]:
    """Those in the folder, in its split folders, and anywhere in its label and image folders."""
    for path in layout.entries(folder):
        if path.suffix.lower() in suffixes and not path.is_dir():
            yield path
        elif path.name.lower() in (*_LABEL_FOLDERS, *_IMAGE_FOLDERS):
            yield from layout.files_under(path, suffixes)
        elif depth and path.name.lower() in SPLIT_WORDS:
            yield from usual_files(path, suffixes, depth - 1)


def root_of(path: Path) -> Path:
    """The dataset that a label file or a folder of them belongs to."""
    folder = Path(os.path.abspath(path if path.is_dir() else path.parent))  # noqa: PTH100  # Links stay links.
    while folder.name.lower() in (*_LABEL_FOLDERS, *SPLIT_WORDS):
        folder = folder.parent
    return folder


def is_label_folder(folder: Path) -> bool:
    return folder.name.lower() in _LABEL_FOLDERS


def paired_splits(root: Path, label_files: Iterable[Path], image_dir: Path | None) -> dict[str, list[Pair]]:
    pairs = {_key(path, root): Pair(label_file=path) for path in label_files}
    for image in layout.files_under(image_dir, SUFFIXES) if image_dir else usual_files(root, SUFFIXES):
        pair = pairs.setdefault(_key(image, image_dir or root), Pair())
        if pair.image:
            raise UserError(f"{pair.image} and {image} would share one label file. Rename or remove one.")
        pair.image = image
    _pair_by_stem(pairs, image_dir or root)
    members = _listed_members(root, pairs) or _members_by_folder(pairs)
    for name, chosen in members.items():
        remedy = "Give each the name of its image" + ", or name the images' folder with --images DIR" * (not image_dir)
        layout.require_labels(any(pair.label_file and pair.image for pair in chosen), root, name, remedy)
    return members


def _key(path: Path, root: Path) -> _Key:
    *folders, name = (layout.folded(part) for part in path.relative_to(root).with_suffix("").parts)
    return *(folder for folder in folders if folder not in (*_LABEL_FOLDERS, *_IMAGE_FOLDERS)), name


def _pair_by_stem(pairs: dict[_Key, Pair], image_root: Path) -> None:
    """If the labels' folders have no twins, each label file takes the only image of its name, wherever that is."""
    if any(pair.image and pair.label_file for pair in pairs.values()):
        return
    images = layout.by_unique_key(layout.files_under(image_root, SUFFIXES), lambda path: path.stem)
    labelled = Counter(key[-1] for key, pair in pairs.items() if pair.label_file)
    for key, pair in list(pairs.items()):
        if labelled[key[-1]] == 1 and key[-1] in images:
            if pair.label_file:
                pair.image = images[key[-1]]
            else:
                del pairs[key]


def _listed_members(root: Path, pairs: dict[_Key, Pair]) -> dict[str, list[Pair]]:
    """The splits that are listed in ImageSets, or else at the top."""
    folder = AnyCase().find(root / "ImageSets" / "Main") or AnyCase().find(root / "ImageSets") or root
    key_of = _listed_keys(pairs)
    keys = {
        SPLIT_WORDS.get(name, name): {key_of(line): line for _, line in read_lines(path, MAX_LIST_BYTES)}
        for path in layout.files_under(folder, [".txt"], depth=0)
        if (name := path.stem.lower()) in (*SPLIT_WORDS, "trainval", "default")
    }
    everything = keys.pop("trainval", {}) | keys.pop("default", {})
    if not (everything or keys.get("train")) and keys.get("val"):
        everything = {key: "" for key in pairs if key not in keys.get("test", ())} if folder == root else {}
    keys["train"] = keys.get("train") or {
        key: line for key, line in everything.items() if key not in keys.get("val", ())
    }
    # A name with no file becomes a missing image, which vetting reports.
    return {
        name: [pairs.get(key) or Pair(root / line) for key, line in keys[name].items()]
        for name in SPLITS
        if keys.get(name)
    }


def _listed_keys(pairs: dict[_Key, Pair]) -> Callable[[str], _Key]:
    """A line is a bare name, which may hold dots; or a file's name or path; or that and the label file's."""
    stems = Counter(key[-1] for key in pairs)
    by_stem = {key[-1]: key for key in pairs if stems[key[-1]] == 1}

    def key_of(line: str) -> _Key:
        paths = [Path(text.replace("\\", "/").lstrip("./") or "_") for text in (line, line.split()[0])]
        keys = [
            _key(form, Path())
            for path in paths
            for form in (path.with_name(f"{path.name or '_'}.x"), path)
            if form.name
        ]
        by_name = (by_stem[key[-1]] for key in keys if key[-1] in by_stem)
        return next((key for key in keys if key in pairs), None) or next(by_name, keys[0])

    return key_of


def _members_by_folder(pairs: dict[_Key, Pair]) -> dict[str, list[Pair]]:
    members: dict[str, list[Pair]] = {}
    for (*folders, _), pair in pairs.items():
        members.setdefault(next(filter(None, map(SPLIT_WORDS.get, folders)), "train"), []).append(pair)
    return {name: members[name] for name in SPLITS if name in members}
