"""Detections as a dataset, for people to correct in a labelling tool. It has its own copy of each image."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import msgspec
import numpy as np
import yaml
from lxml.builder import E as tag
from lxml.etree import tostring
from PIL import Image

from pipeline.data.sources.layout import folded, printable
from pipeline.data.sources.yolo_folders import NAME_LISTS
from pipeline.errors import UserError
from pipeline.filesystem.files import atomic_write
from pipeline.imaging.images import SUFFIXES
from pipeline.inference.detector import Detections
from pipeline.inference.results import coco_columns
from pipeline.store.model_card import Card

Format = Literal["coco", "yolo", "voc"]


class DatasetWriter:
    def __init__(self, folder: Path, form: Format, card: Card, spool: IO[bytes]) -> None:
        self._folder, self._form, self._card = folder, form, card
        self._names = ["".join(filter(str.isprintable, " ".join(name.split()))) or "_" for name in card.classes]
        self._images = folder / ("JPEGImages" if form == "voc" else "images")
        self._labels = folder / {"coco": "annotations", "yolo": "labels", "voc": "Annotations"}[form]
        self._images.mkdir(parents=True)
        self._labels.mkdir()
        self._stems = set(NAME_LISTS)  # A tool would take a label file of such a name for the classes.
        self._coco_images: list[dict[str, object]] = []
        self._coco_boxes, self._box_count = spool, 0

    def add(self, found: Detections, frame: np.ndarray | None = None) -> None:
        """`frame` is the picture, if it came from a video."""
        assert found.file
        stem = self._own_stem(found.file.stem + ("" if frame is None else f"-{found.frame:06d}"))
        name = stem + (found.file.suffix if found.file.suffix.lower() in SUFFIXES else ".jpg")
        if frame is None:
            shutil.copyfile(found.file, self._images / name)
        else:
            Image.fromarray(frame).save(self._images / name, quality=95)
        rows = list(zip(found.class_ids.tolist(), *(column.tolist() for column in coco_columns(found)), strict=True))
        {"coco": self._add_coco, "yolo": self._add_yolo, "voc": self._add_voc}[self._form](name, found.size, rows)

    def finish(self) -> None:
        if self._form == "yolo":
            # ultralytics needs a val key. labelImg looks for the names among the labels, and Label Studio above them.
            described = {"train": "images", "val": "images", "names": self._names}
            (self._folder / "data.yaml").write_text(yaml.safe_dump(described, allow_unicode=True), "utf-8")
            for folder in (self._folder, self._labels):
                (folder / "classes.txt").write_text("".join(f"{name}\n" for name in self._names), "utf-8")
        elif self._form == "coco":
            categories = [{"id": number, "name": name} for number, name in enumerate(self._names, 1)]
            with (self._labels / "instances_default.json").open("wb") as file:
                file.write(msgspec.json.encode({"images": self._coco_images, "categories": categories})[:-1])
                file.write(b',"annotations":[')
                self._coco_boxes.seek(0)
                shutil.copyfileobj(self._coco_boxes, file)
                file.write(b"]}\n")

    def _own_stem(self, wanted: str) -> str:
        """The folders are flat, and a label file has no more than its image's stem."""
        wanted = "".join(filter(str.isprintable, printable(wanted))).replace("\\", "_").lstrip(".") or "_"
        stem, number = wanted, len(self._stems) - len(NAME_LISTS)
        while folded(stem) in self._stems:
            stem, number = f"{wanted}-{number + 1}", number + 1
        self._stems.add(folded(stem))
        return stem

    def _add_coco(self, name: str, size: tuple[int, int], rows: list) -> None:
        image_id = len(self._coco_images) + 1
        self._coco_images.append({"id": image_id, "file_name": name, "width": size[0], "height": size[1]})
        for index, bbox, score in rows:
            self._box_count += 1
            label = {"id": self._box_count, "image_id": image_id, "category_id": index + 1, "bbox": bbox}
            label |= {"area": round(bbox[2] * bbox[3], 3), "iscrowd": 0, "segmentation": [], "score": score}
            self._coco_boxes.write(b"," * (self._box_count > 1) + msgspec.json.encode(label))

    def _add_yolo(self, name: str, size: tuple[int, int], rows: list) -> None:
        shares = ((index, np.divide([x + w / 2, y + h / 2, w, h], size * 2)) for index, (x, y, w, h), _ in rows)
        lines = (" ".join([str(index), *(f"{share:.7f}" for share in box)]) + "\n" for index, box in shares)
        (self._labels / name).with_suffix(".txt").write_text("".join(lines))

    def _add_voc(self, name: str, size: tuple[int, int], rows: list) -> None:
        root = tag.annotation(
            tag.filename(name), tag.size(tag.width(str(size[0])), tag.height(str(size[1])), tag.depth("3"))
        )
        for index, (x, y, w, h), _ in rows:
            corners = zip(("xmin", "ymin", "xmax", "ymax"), (x, y, x + w, y + h), strict=True)
            box = tag.bndbox(*(tag(corner, f"{value:.3f}") for corner, value in corners))
            root.append(tag.object(tag.name(self._names[index]), tag.difficult("0"), box))
        (self._labels / name).with_suffix(".xml").write_bytes(tostring(root, encoding="utf-8", pretty_print=True))


@contextmanager
def writing_dataset(folder: Path, form: Format, card: Card) -> Iterator[DatasetWriter]:
    if folder.exists():
        raise UserError(
            f"{folder} is there already, and may hold labels that were corrected. Move it, or choose another --out."
        )
    with atomic_write(folder) as draft, tempfile.TemporaryFile() as spool:
        yield (writer := DatasetWriter(draft, form, card, spool))
        writer.finish()
