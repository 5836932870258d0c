"""CVAT's own XML, as its export "CVAT for images" writes it. A shape becomes the box round it."""

import math
import os
from pathlib import Path

from pipeline.data.records import ImageLabels, LabelSet, Split
from pipeline.data.sources import layout
from pipeline.data.sources.conventions import turned
from pipeline.data.sources.image_folders import find_images
from pipeline.data.sources.layout import MAX_LIST_BYTES
from pipeline.data.sources.named_boxes import Labelled, NamedBox, note_other_shape, with_boxes
from pipeline.data.sources.xml_files import Element, read_xml, root_tag
from pipeline.errors import UserError


def is_label_file(path: Path) -> bool:
    return root_tag(path) == "annotations"


def read_splits(path: Path, image_dir: Path | None = None) -> list[Split]:
    root = read_xml(path, MAX_LIST_BYTES)
    if root.find("image") is None:
        raise UserError(f"{path} lists no images. Export it as 'CVAT for images', with 'Save images' on.")
    subsets: dict[str, LabelSet] = {}
    labelled: Labelled = []
    for number, element in enumerate(root.iterfind("image")):
        labels = subsets.setdefault(element.get("subset", ""), LabelSet(path, [], [], []))
        width, height = (
            int(side) if side.isdecimal() else 0 for side in (element.get("width", ""), element.get("height", ""))
        )
        labels.images.append(ImageLabels(number, element.get("name", "").replace("\\", "/"), width, height, []))
        labelled.append((labels.images[-1], _shapes(element, labels)))

    splits: dict[str, Split] = {}
    for subset, labels in subsets.items():
        name = layout.split_named_in(subset) or "train"
        split = Split(name, labels, find_images(path, labels, name, image_dir, subset))
        if (first := splits.setdefault(name, split)) is not split:
            for image in labels.images:
                image.file_name = os.path.relpath(split.image_dir / image.file_name, first.image_dir)
            first.labels.images += labels.images
            first.labels.bad_labels += labels.bad_labels
            first.labels.notes += labels.notes
    kinds = {label.findtext("name", ""): label.findtext("type") for label in root.iterfind("meta/*/labels/label")}
    listed = [name for name, kind in kinds.items() if kind not in ("tag", "points", "polyline", "skeleton")]
    return with_boxes([splits[name] for name in layout.SPLITS if name in splits], labelled, listed)


def _shapes(image: Element, labels: LabelSet) -> list[NamedBox]:
    found = []
    for position, shape in enumerate(image, 1):
        try:
            if box := _box(shape):
                found.append(box)
            else:
                note_other_shape(shape.tag, labels)
        except ValueError:
            labels.bad_labels.append(f"{labels.path}, line {shape.sourceline}: shape {position} has no readable place")
    return found


def _box(shape: Element) -> NamedBox | None:
    def numbers(*keys: str) -> list[float]:
        return [layout.number(shape.get(key, "")) for key in keys]

    name, degrees = shape.get("label", ""), layout.number(shape.get("rotation", "0"))
    match shape.tag:
        case "box":
            return NamedBox(
                name, turned(NamedBox.around(name, [numbers("xtl", "ytl"), numbers("xbr", "ybr")]).bbox, degrees)
            )
        case "polygon":
            points = (point.split(",") for point in shape.get("points", "").split(";"))
            return NamedBox.around(name, [(layout.number(x), layout.number(y)) for x, y in points])
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return NamedBox(name, (left, top, width, height))
        case "ellipse":
            x, y, a, b = numbers("cx", "cy", "rx", "ry")
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
            return NamedBox(name, (x - across, y - down, 2 * across, 2 * down))
    return None
