"""What all sources share: the names of splits, and finding files however their names were typed."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from pipeline.data.records import ImageId
from pipeline.errors import UserError

MAX_LABEL_BYTES = 16 * 2**20  # for the labels of one image
MAX_LIST_BYTES = 2**30
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_named_in(name: str) -> str | None:
    """As in instances_val2017 or valid."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def entries(folder: Path) -> list[Path]:
    """All but hidden files, such as the ._ twins that macOS puts in archives."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208  # Text sorts far faster than paths.
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def files_under(folder: Path, suffixes: Sequence[str], depth: int = 16) -> Iterator[Path]:
    """Links to folders are followed, so the depth is bounded."""
    for path in entries(folder):
        if path.suffix.lower() in suffixes and not path.is_dir():
            yield path
        elif depth and path.is_dir():
            yield from files_under(path, suffixes, depth - 1)


def by_unique_key(paths: Iterable[Path], key: Callable[[Path], str]) -> dict[str, Path]:
    """A key that several paths share names none of them."""
    found: dict[str, Path | None] = {}
    for path in paths:
        name = folded(key(path))
        found[name] = None if name in found else path
    return {name: path for name, path in found.items() if path}


def image_ids(names: Sequence[str]) -> list[ImageId]:
    """For sources without ids: each file's stem, as a number where it is one, unless two are alike."""
    names = [printable(name) for name in names]
    stems = [Path(name).stem for name in names]
    ids: list[ImageId] = [int(stem) if re.fullmatch("[0-9]{1,18}", stem) else stem for stem in stems]
    return ids if len(set(ids)) == len(ids) else list(names)


def printable(text: str) -> str:
    """A file name need not be UTF-8, but JSON must."""
    return text.encode(errors="backslashreplace").decode()


def number(text: str) -> float:
    """Within one field a comma can only be a decimal one."""
    value = float(text.replace(",", "."))
    if value - value:
        raise ValueError(f"{text} is not finite")
    return value


def require_labels(found: bool, where: Path, split: str, remedy: str) -> None:
    """Only a test split may be wholly unlabelled. Elsewhere it means that we looked in the wrong place."""
    if not found and split != "test":
        raise UserError(f"{where}: no image of the {split} split has a label file. {remedy}.")


class AnyCase:
    """Finds a path whose letter case or Unicode form is not as written, as Windows and macOS would."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, path: Path) -> Path | None:
        if os.path.exists(path):  # noqa: PTH110  # Unlike Path.exists, it takes an overlong name for a missing one.
            return path
        folder = self.find(path.parent) if path.parent != path else None
        if folder is None:
            return None
        if folder not in self._listings:
            self._listings[folder] = {folded(entry.name): entry for entry in entries(folder)}
        return self._listings[folder].get(folded(path.name))


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
