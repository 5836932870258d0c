"""Results files as detectors write them: COCO's rows, rows that name a file or a class, or a whole COCO object."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from pipeline.data.classes import clean_name, describe_classes, is_unnamed, paired_classes
from pipeline.data.records import ImageId, LabelSet
from pipeline.data.sources.layout import folded
from pipeline.errors import UserError
from pipeline.evaluation.scene import Detection
from pipeline.filesystem.files import read_json

logger = logging.getLogger(__name__)


class _Row(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    score: float
    image_id: ImageId | None = None
    category_id: int | None = None
    file_name: str | None = None
    file: str | None = None
    name: str | None = None


class _Image(msgspec.Struct, gc=False):
    id: ImageId
    file_name: str | None = None


class _Category(msgspec.Struct):
    id: int
    name: str


class _Whole(msgspec.Struct):
    annotations: list[_Row]
    images: list[_Image] = []
    categories: list[_Category] = []


def read_results(path: Path, truth: LabelSet) -> list[Detection]:
    content = read_json(path, list[_Row] | _Whole, "a COCO results file")  # type: ignore[arg-type]
    rows = content.annotations if isinstance(content, _Whole) else content
    if isinstance(content, _Whole):
        files, names = (
            {str(image.id): image.file_name for image in content.images},
            {kind.id: kind.name for kind in content.categories},
        )
        for row in rows:
            row.file_name, row.name = files.get(str(row.image_id), row.file_name), names.get(row.category_id, row.name)  # type: ignore[arg-type]
    pairs = zip(rows, _image_ids(rows, truth, path), _category_ids(rows, truth, path), strict=True)
    return [Detection(image, category, row.bbox, row.score) for row, image, category in pairs if category is not None]


def _image_ids(rows: list[_Row], truth: LabelSet, path: Path) -> list[ImageId]:
    """One way for all rows. A file's name comes first, since a stem such as 0003 can pass for another image's id."""
    files, ids = [row.file_name or row.file for row in rows], [row.image_id for row in rows]
    by_file, known = _FileIndex(truth), {str(image.image_id) for image in truth.images}
    if None not in files and (found := by_file.find_all(files)) is not None:
        return found
    if None not in ids and set(map(str, set(ids))) <= known:
        return ids  # type: ignore[return-value]
    if None not in ids and (found := by_file.find_all(ids)) is not None:
        return found
    kind, names = ("file", set(map(str, files))) if None in ids else ("image_id", set(map(str, ids)) - known)
    unknown = sorted(name for name in names if by_file.find(name) is None) or sorted(names)
    raise UserError(
        f"{path} names {len(unknown):,} images that {truth.path} lacks or cannot tell apart, such as {kind} "
        f"{unknown[0]}. Score it against the labels of the images that it was made on."
    )


class _FileIndex:
    """Finds an image by a path that ends as its own does, or by its stem."""

    def __init__(self, truth: LabelSet) -> None:
        self._by_ending: dict[tuple[str, ...], ImageId | None] = {}
        self._whole = {_parts(image.file_name): image.image_id for image in truth.images}
        for image in truth.images:
            parts = _parts(image.file_name)
            stem = PurePosixPath(*parts).stem
            for key in {*(parts[start:] for start in range(len(parts))), (stem,), (stem.lstrip("0") or "0",)}:
                self._by_ending[key] = None if key in self._by_ending else image.image_id

    def find(self, name: object) -> ImageId | None:
        parts = _parts(str(name))
        ending = next((parts[start:] for start in range(len(parts)) if parts[start:] in self._by_ending), ())
        return self._whole.get(ending, self._by_ending.get(ending))

    def find_all(self, names: Sequence[object]) -> list[ImageId] | None:
        """None unless each name finds an image of its own."""
        found = {name: self.find(name) for name in set(names)}
        is_one_to_one = None not in found.values() and len(set(found.values())) == len(found)
        return [found[name] for name in names] if is_one_to_one else None  # type: ignore[misc]


def _parts(file_name: str) -> tuple[str, ...]:
    return PurePosixPath(folded(file_name).replace("\\", "/")).parts


def _category_ids(rows: list[_Row], truth: LabelSet, path: Path) -> list[int | None]:
    """By name if the rows have the labels' names, since a model's ids are those of its own training data."""
    kinds = list({(row.name, row.category_id) for row in rows})
    names = [clean_name(name or "") for name, _ in kinds]
    if all(names) and not all(map(str.isdecimal, names)) and not is_unnamed(truth.classes):
        paired = paired_classes(
            list(map(clean_name, truth.classes)), names, truth.category_ids, [number or 0 for _, number in kinds]
        )
        if rows and not paired:
            raise UserError(
                f"{path} has {describe_classes(sorted(names))}, and {truth.path} has none. Name them alike."
            )
        if unknown_names := sorted(name for index, name in enumerate(names) if index not in paired):
            logger.warning(f"{truth.path} lacks {describe_classes(unknown_names)} of {path}. They are not scored.")
        category_of = {kinds[index]: truth.category_ids[known] for index, known in paired.items()}
        return [category_of.get((row.name, row.category_id)) for row in rows]

    named = {number for _, number in kinds}
    if None in named:
        raise UserError(f"{path} has detections with no category_id and no class name. Write one of them in each.")
    if unknown := sorted(named.difference(truth.category_ids)):  # type: ignore[type-var]
        problem = f"{path} has category ids that {truth.path} lacks: {unknown[:10]}"
        if any(named <= set(range(first, first + len(truth.classes))) for first in (0, 1)):
            raise UserError(f"{problem}. They look like class indices. Write the labels' own category ids.")
        logger.warning(f"{problem}. They are not scored.")
    return [row.category_id for row in rows]
