"""Telling from the numbers themselves how a COCO file writes its boxes. It should be x, y, width, height in pixels."""

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from pipeline.data.records import LabelSet
from pipeline.errors import UserError

Bbox = tuple[float, float, float, float]
Form = Literal["x, y, width, height", "corners", "centre and size"]

LARGEST_FRACTION = 1.5  # A box may hang over the edge, but a larger value is in pixels.
_PLAIN: Form = "x, y, width, height"
_FORMS: tuple[Form, ...] = (_PLAIN, "corners", "centre and size")
_SAMPLE = 20_000
_SLACK = 0.02  # of the image's side, by which a box may leave it, and of a box's area
_FEW, _MANY, _LEAST_MISFITS = 0.005, 0.1, 3  # shares and a count of boxes that leave their images


class _Evidence(NamedTuple):
    misfits: float  # the share of boxes that leave the image, or have no size
    same_area: float  # of those with a stated area, the share that have it
    too_small: float  # and the share that could not hold it


def turned(bbox: Bbox, degrees: float) -> Bbox:
    """The upright box round one that is turned about its centre."""
    if not degrees:
        return bbox
    x, y, width, height = bbox
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = round(width * cos + height * sin, 6), round(width * sin + height * cos, 6)
    return x + (width - across) / 2, y + (height - down) / 2, across, down


def convert_boxes(labels: LabelSet, likely: Form = _PLAIN) -> Form:
    """Rewrite boxes in another convention, if only one fits. `likely` is the form of the dataset's other splits."""
    every = (
        (*label.bbox, image.width, image.height, label.area) for image in labels.images for label in image.annotations
    )
    step = max(1, sum(len(image.annotations) for image in labels.images) // _SAMPLE)
    if not len(rows := np.array(list(itertools.islice(every, 0, None, step)), float)):
        return likely
    values, sizes, areas = rows[:, :4], rows[:, 4:6], rows[:, 6]
    is_relative = bool(np.quantile(np.abs(values).max(axis=1), 0.9) <= LARGEST_FRACTION and (values % 1).any())
    if is_relative:
        areas, sizes = np.where(areas > 1, areas / sizes.prod(axis=1).clip(1), areas), np.ones_like(sizes)
    evidence = {form: _weigh(_as_plain(values, form), sizes, areas) for form in _FORMS}
    form = _chosen(evidence, len(rows), is_relative, likely)
    if form is None:
        raise UserError(
            f"{labels.path}: its boxes, such as {values[0].tolist()}, are not x, y, width, height in pixels, and "
            f"{'several readings fit them' if is_relative else 'no one reading fits them'}. "
            f"{evidence[_PLAIN].misfits:.0%} would leave their images. Write each bbox in that form."
        )
    if is_relative or form != _PLAIN:
        _rewrite(labels, form, is_relative)
    return form


def _as_plain(values: np.ndarray, form: Form) -> np.ndarray:
    first, second = values[..., :2], values[..., 2:]
    if form == "corners":
        return np.concatenate([first, second - first], axis=-1)
    return values if form == _PLAIN else np.concatenate([first - second / 2, second], axis=-1)


def _weigh(boxes: np.ndarray, sizes: np.ndarray, areas: np.ndarray) -> _Evidence:
    leaves = (boxes[:, :2] < -_SLACK * sizes) | (boxes[:, :2] + boxes[:, 2:] > (1 + _SLACK) * sizes)
    ratios = boxes[areas > 0, 2:].prod(axis=1) / areas[areas > 0]
    shares = [np.mean(holds) if len(ratios) else 0 for holds in (abs(ratios - 1) <= _SLACK, ratios < 1 - 5 * _SLACK)]
    return _Evidence(((leaves & (sizes > 0)) | (boxes[:, 2:] < 0)).any(axis=1).mean(), *shares)


def _chosen(evidence: dict[Form, _Evidence], count: int, is_relative: bool, likely: Form) -> Form | None:
    plain = evidence[_PLAIN]
    inside = [form for form in _FORMS if evidence[form].misfits <= _FEW]
    fitting = [form for form in inside if evidence[form].too_small < 0.5]
    if "corners" in fitting and evidence["corners"].same_area > 0.9 and plain.same_area < 0.1:
        return "corners"
    if likely != _PLAIN and likely in fitting:
        return likely
    if is_relative:  # No form is the usual one for fractions.
        return fitting[0] if len(fitting) == 1 else None
    if plain.misfits <= _MANY or plain.misfits * count < _LEAST_MISFITS:
        return _PLAIN
    if not inside:  # Some datasets draw the hidden part of an object too, beyond the image.
        return _PLAIN if plain.misfits <= 0.5 else None
    return fitting[0] if len(fitting) == 1 else None


def _rewrite(labels: LabelSet, form: Form, is_relative: bool) -> None:
    if is_relative and not all(image.width and image.height for image in labels.images):
        labels.sizes = "relative"
    for image in filter(lambda image: image.annotations, labels.images):
        boxes = _as_plain(np.array([label.bbox for label in image.annotations]), form)
        if is_relative and labels.sizes != "relative":
            boxes = (boxes * ((image.width, image.height) * 2)).round(3)
        for label, (x, y, width, height) in zip(image.annotations, boxes.tolist(), strict=True):
            label.bbox, label.area = (x, y, width, height), width * height
    labels.notes.append(f"each bbox is read as {form}, in {'fractions of the image' if is_relative else 'pixels'}")
