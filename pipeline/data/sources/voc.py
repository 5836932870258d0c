"""Pascal VOC XML. Files are paired by their own names, since the name and size inside one are often wrong."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from pipeline.data.records import Annotation, ImageLabels, LabelSet, Split
from pipeline.data.sources import layout
from pipeline.data.sources.layout import MAX_LABEL_BYTES, MAX_LIST_BYTES, SPLIT_WORDS, AnyCase
from pipeline.errors import UserError
from pipeline.filesystem.files import read_bytes, read_lines
from pipeline.imaging.images import SUFFIXES

_LABEL_FOLDERS = ("annotations", "annotation", "annots", "xml", "xmls", "labels")
_IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "pngimages")

_Key = tuple[str, ...]  # a file's place, without the folders that only tell labels from images
_Object = tuple[str, tuple[float, float, float, float], bool]  # name, COCO bbox, difficult


@dataclass
class _Entry:
    image: Path | None = None
    xml: Path | None = None


def first_label_file(root: Path) -> Path | None:
    """One XML file that shows this folder to be a VOC dataset."""
    return next((path for path in _files(root, (".xml",)) if _is_voc(path)), None)


def is_label_folder(folder: Path) -> bool:
    return folder.name.lower() in _LABEL_FOLDERS


def root_of(path: Path) -> Path:
    """The dataset that a label file or a folder of them belongs to."""
    folder = Path(os.path.abspath(path if path.is_dir() else path.parent))  # noqa: PTH100  # Links stay links.
    while folder.name.lower() in (*_LABEL_FOLDERS, *SPLIT_WORDS):
        folder = folder.parent
    return folder


def read_splits(root: Path, image_dir: Path | None = None) -> list[Split]:
    entries: dict[_Key, _Entry] = {}
    for path in filter(_is_voc, _files(root, (".xml",))):
        entries[_key(path, root)] = _Entry(xml=path)
    for image in layout.files_under(image_dir, SUFFIXES) if image_dir else _files(root, SUFFIXES):
        entry = entries.setdefault(_key(image, image_dir or root), _Entry())
        if entry.image:
            raise UserError(f"{entry.image} and {image} would share one label file. Rename or remove one.")
        entry.image = image

    members = _listed_members(root, entries) or _members_by_folder(entries)
    splits, objects = [], []
    for name, chosen in members.items():
        labels = LabelSet(root, [], [], [], sizes="hinted")
        layout.require_labels(
            any(entry.xml and entry.image for entry in chosen), root, name, "Name each as its image is"
        )
        labels.bad_labels += [f"{entry.xml}: has no image" for entry in chosen if not entry.image]
        pairs = [(os.path.relpath(entry.image, root), entry.xml) for entry in chosen if entry.image]
        for image_id, (file_name, xml) in zip(layout.image_ids([name for name, _ in pairs]), pairs, strict=True):
            try:
                size, found = _read_xml(xml, labels.bad_labels) if xml else ((0, 0), [])
            except UserError as error:
                labels.bad_images.append(str(error))  # With its objects unknown, it must not pass for background.
                continue
            labels.images.append(ImageLabels(image_id, file_name, *size, []))
            objects.append((labels.images[-1], found))
        splits.append(Split(name, labels, root))

    names = sorted({name for _, found in objects for name, _, _ in found})
    category_ids = {name: index for index, name in enumerate(names, 1)}
    for image_labels, found in objects:
        image_labels.annotations += [
            Annotation(None, category_ids[name], box, box[2] * box[3], int(difficult)) for name, box, difficult in found
        ]
    for split in splits:
        split.labels.classes, split.labels.category_ids = names, list(category_ids.values())
    return splits


def _files(folder: Path, suffixes: tuple[str, ...], depth: int = 2) -> Iterator[Path]:
    """Those in the folder, in its split folders, and anywhere in its label and image folders."""
    for path in layout.entries(folder):
        if path.suffix.lower() in suffixes and not path.is_dir():
            yield path
        elif path.name.lower() in (*_LABEL_FOLDERS, *_IMAGE_FOLDERS):
            yield from layout.files_under(path, suffixes)
        elif depth and path.name.lower() in SPLIT_WORDS:
            yield from _files(path, suffixes, depth - 1)


def _is_voc(path: Path) -> bool:
    """Anything but another tool's XML, so that a damaged file is reported and not passed over."""
    with path.open("rb") as file:
        root_tag = re.search(rb"<([a-z][\w.-]*)[\s>]", file.read(2000).lower())
    return root_tag is None or root_tag[1] == b"annotation"


def _key(path: Path, root: Path) -> _Key:
    *folders, name = (layout.folded(part) for part in path.relative_to(root).with_suffix("").parts)
    return *(folder for folder in folders if folder not in (*_LABEL_FOLDERS, *_IMAGE_FOLDERS)), name


def _listed_members(root: Path, entries: dict[_Key, _Entry]) -> dict[str, list[_Entry]]:
    """The splits that ImageSets lists."""
    folder = AnyCase().find(root / "ImageSets" / "Main") or AnyCase().find(root / "ImageSets")
    lists = {path.stem.lower(): path for path in layout.files_under(folder, [".txt"], depth=0)} if folder else {}
    keys = {
        SPLIT_WORDS.get(name, name): {_listed_key(line, entries): line for _, line in read_lines(path, MAX_LIST_BYTES)}
        for name, path in lists.items()
        if name in (*SPLIT_WORDS, "trainval", "default")
    }
    everything = keys.pop("trainval", {}) | keys.pop("default", {})
    keys["train"] = keys.get("train") or {
        key: line for key, line in everything.items() if key not in keys.get("val", ())
    }
    # A name with no file becomes a missing image, which vetting reports.
    return {
        name: [entries.get(key) or _Entry(root / line) for key, line in keys[name].items()]
        for name in ("train", "val", "test")
        if keys.get(name)
    }


def _listed_key(line: str, entries: dict[_Key, _Entry]) -> _Key:
    """A line is a bare name, which may hold dots, or less often a file's name or path."""
    path = Path(line.replace("\\", "/").lstrip("/") or "_")
    bare = _key(path.with_name(f"{path.name}.x"), Path())
    return bare if bare in entries else _key(path, Path())


def _members_by_folder(entries: dict[_Key, _Entry]) -> dict[str, list[_Entry]]:
    members: dict[str, list[_Entry]] = {}
    for (*folders, _), entry in entries.items():
        members.setdefault(next(filter(None, map(SPLIT_WORDS.get, folders)), "train"), []).append(entry)
    return {name: members[name] for name in ("train", "val", "test") if name in members}


def _read_xml(path: Path, faults: list[str]) -> tuple[tuple[int, int], list[_Object]]:
    try:
        root = ElementTree.fromstring(read_bytes(path, MAX_LABEL_BYTES).removeprefix(codecs.BOM_UTF8).lstrip())
    except DefusedXmlException:
        raise UserError(f"{path}: declares XML entities, which are never expanded") from None
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: is not well-formed XML ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    objects = []
    for position, element in enumerate(root.findall("object"), 1):
        try:
            objects.append(_object(element))
        except ValueError as error:
            faults.append(f"{path}, object {position}: {error}")
    try:
        width, height = (round(layout.number(root.findtext(f"size/{side}", ""))) for side in ("width", "height"))
    except ValueError:
        width = height = 0
    return (width, height), objects


def _object(element: Element) -> _Object:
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
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes")
    return name, (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)), difficult
