"""The rows of YOLO's text files. After the class comes a box or a polygon, and a box may have more numbers after it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.data.records import Annotation, ImageLabels, LabelSet
from pipeline.data.sources import layout
from pipeline.data.sources.conventions import LARGEST_FRACTION
from pipeline.data.sources.layout import MAX_LABEL_BYTES
from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines

_SAMPLED_FILES, _SAMPLED_ROWS = 200, 2000
_MARGIN = 0.6  # of a box's size, within which of its centre a landmark lies
_SURELY_LANDMARKS, _SURELY_POLYGONS = 0.8, 0.3  # shares of the rows that look like landmarks


@dataclass(frozen=True)
class RowReader:
    names: dict[int, str]
    has_landmarks: bool

    @classmethod
    def fitting(cls, names: dict[int, str], label_files: Sequence[Path | None]) -> "RowReader":
        """One row cannot tell a polygon from a box with landmarks, but a dataset's rows together can."""
        files, rows = list(filter(None, label_files)), []
        for path in files[:: max(1, len(files) // _SAMPLED_FILES)]:
            for _, line in read_lines(path, MAX_LABEL_BYTES)[: _SAMPLED_ROWS // min(len(files), _SAMPLED_FILES)]:
                with suppress(ValueError):
                    rows += [values] if len(values := _numbers(line)[1:]) > 5 else []
        share = np.mean(list(map(_looks_like_landmarks, rows))) if len({len(row) for row in rows}) == 1 else 0
        if _SURELY_POLYGONS < share < _SURELY_LANDMARKS:
            raise UserError(
                f"{files[0].parent}: its rows of {len(rows[0]) + 1} numbers may be polygons, or boxes followed by "
                "landmarks. In data.yaml, add kpt_shape: [points, 2] for landmarks, or kpt_shape: [] for polygons."
            )
        return cls(names, bool(share >= _SURELY_LANDMARKS))

    def label_set(self, origin: Path, file_names: list[str], label_files: Sequence[Path | None]) -> LabelSet:
        labels = LabelSet(origin, list(self.names.values()), list(self.names), [], sizes="relative")
        labels.notes += ["each row is read as a box, and the landmarks after it are passed over"] * self.has_landmarks
        for image_id, file_name, path in zip(layout.image_ids(file_names), file_names, label_files, strict=True):
            labels.images.append(image := ImageLabels(image_id, file_name, 0, 0, []))
            for number, line in read_lines(path, MAX_LABEL_BYTES) if path else ():
                try:
                    image.annotations += [] if line.startswith("#") else [self._annotation(line, labels.notes)]
                except ValueError as error:
                    labels.bad_labels.append(f"{path}, line {number}: {error}")
        return labels

    def _annotation(self, line: str, notes: list[str]) -> Annotation:
        index, *values = _numbers(line)
        if self.has_landmarks:
            values = values[:4]
        elif len(values) % 2 and len(values) > 4 and 0 <= values[-1] <= 1:
            values.pop()
            if (note := "the last number of a row is taken for a score, and every box is kept") not in notes:
                notes.append(note)
        if len(values) < 4 or len(values) % 2:
            raise ValueError(f"{len(values) + 1} numbers are neither class, x, y, width, height nor a polygon")
        if index not in self.names:
            raise ValueError(
                f"class {index:g} is not among the {len(self.names)} names, which count from {min(self.names)}"
            )
        if max(map(abs, values)) > LARGEST_FRACTION:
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


def _numbers(line: str) -> list[float]:
    fields = re.split(r",?\s+|\s*;\s*" if re.search(r"[\s;]", line) else ",", line.rstrip(",;"))
    with suppress(ValueError):
        if numbers := list(map(layout.number, filter(None, fields))):
            return numbers
    raise ValueError(f"'{line[:60]}' is not a row of numbers")


def _looks_like_landmarks(values: list[float]) -> bool:
    """The points lie in the box. And as a polygon it would start in its own middle, or leap far from the rest."""
    centre, size, rest = np.array(values[:2]), np.array(values[2:4]), np.array(values[4:])
    if len(rest) % 3 == 0 and np.isin(rest[2::3], (0, 1, 2)).all():  # x, y and whether it is visible
        return True
    if len(rest) % 2 or not len(points := rest.reshape(-1, 2)[(rest.reshape(-1, 2) > 0).all(axis=1)]):
        return not len(rest) % 2  # A missing point is written as 0 or -1.
    lows, highs = np.minimum(points.min(axis=0), centre), np.maximum(points.max(axis=0), centre)
    leaps = np.maximum(lows - size, size - highs).max() > (highs - lows).max()
    is_central = (abs(centre - (lows + highs) / 2) < 0.3 * (highs - lows)).all()
    return bool((abs(points - centre) <= _MARGIN * size).all() and (leaps or is_central))
