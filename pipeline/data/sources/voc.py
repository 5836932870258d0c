"""Pascal VOC XML."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.data.records import LabelSet, Split
from pipeline.data.sources import layout
from pipeline.data.sources.conventions import turned
from pipeline.data.sources.layout import MAX_LABEL_BYTES
from pipeline.data.sources.named_boxes import NamedBox, read_pairs
from pipeline.data.sources.pairing import paired_splits, usual_files
from pipeline.data.sources.xml_files import Element, read_xml, root_tag
from pipeline.imaging.images import Size


def label_files(root: Path) -> Iterator[Path]:
    """Anything but another tool's XML, so that a damaged file is reported and not passed over."""
    return (path for path in usual_files(root, (".xml",)) if root_tag(path) in (None, "annotation"))


def read_splits(root: Path, image_dir: Path | None = None) -> list[Split]:
    return read_pairs(root, paired_splits(root, label_files(root), image_dir), _read)


def _read(path: Path, labels: LabelSet) -> tuple[Size, list[NamedBox]]:
    root, objects = read_xml(path, MAX_LABEL_BYTES), []
    for position, element in enumerate(root.findall("object"), 1):
        try:
            objects.append(_object(element))
        except ValueError as error:
            labels.bad_labels.append(f"{path}, object {position}: {error}")
    try:
        width, height = (round(layout.number(root.findtext(f"size/{side}", ""))) for side in ("width", "height"))
    except ValueError:
        width = height = 0
    return (width, height), objects


def _object(element: Element) -> NamedBox:
    name = element.findtext("name", "").strip()
    texts = [element.findtext(f"bndbox/{corner}", "").strip() for corner in ("xmin", "ymin", "xmax", "ymax")]
    try:
        x1, y1, x2, y2 = map(layout.number, texts)
    except ValueError:
        raise ValueError(f"its bndbox {texts} is not four numbers") from None
    if not name:
        raise ValueError("it has no name")
    if 0 < max(x1, y1, x2, y2) <= 1 and any(value % 1 for value in (x1, y1, x2, y2)):
        raise ValueError(f"its bndbox {texts} looks relative; VOC boxes are in pixels")
    # CVAT writes a box as it was before its turn.
    attributes = {
        item.findtext("name"): item.findtext("value", "") for item in element.iterfind("attributes/attribute")
    }
    bbox = turned(NamedBox.around(name, [(x1, y1), (x2, y2)]).bbox, layout.number(attributes.get("rotation") or "0"))
    return NamedBox(name, bbox, element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes"))
