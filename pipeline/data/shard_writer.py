"""Writing one split as WebDataset tars, with an index and a manifest."""

import hashlib
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from pipeline.data.findings import Findings
from pipeline.data.manifest import FINDINGS, INDEX, MANIFEST, VERSION, Manifest, Shard
from pipeline.data.records import CROWD, ImageLabels, Split, training_boxes
from pipeline.data.sources.layout import AnyCase, printable
from pipeline.data.validation import ValidImage, refuse_bad_labels, refuse_if_many, validate_image
from pipeline.filesystem.files import file_sha256, fingerprint, write_json
from pipeline.imaging import boxes
from pipeline.runtime.parallel import map_ahead, usable_cores
from pipeline.runtime.terminal import with_bar

SHARD_BYTES = 256 * 2**20
_BOXES_FOR_ANCHORS, _LEAST_BOXES_OF_A_CLASS = 30_000, 20


def source_stamp(split: Split) -> str:
    """Changes when the labels are edited or an image is replaced, without reading the images."""
    files, labels = AnyCase(), split.labels
    digest = hashlib.sha256(repr((VERSION, labels.classes, labels.category_ids, labels.sizes)).encode())
    for image in labels.images:
        path = files.find(split.origin(image)[0])
        status = path.stat() if path and path.exists() else None
        named = printable(image.file_name), image.image_id, image.width, image.height
        digest.update(msgspec.json.encode([named, image.annotations, status and (status.st_size, status.st_mtime_ns)]))
    digest.update(repr((len(labels.bad_labels), len(labels.bad_images))).encode())
    return digest.hexdigest()


def write_split(split: Split, folder: Path, stamp: str, shard_bytes: int = SHARD_BYTES) -> Manifest:
    labels = split.labels
    refuse_bad_labels(labels)
    folder.mkdir()
    bad_images = list(labels.bad_images)
    images = _vetted_images(split, bad_images)
    index = _IndexBuilder(labels.category_ids)
    shards: list[Shard] = []
    for first in images:
        path = folder / f"{split.name}-{len(shards):06d}.tar"
        count = _write_tar(path, itertools.chain([first], images), index, shard_bytes)
        shards.append(Shard(path.name, count, path.stat().st_size, file_sha256(path)))
    (folder / INDEX).write_bytes(index.encode())
    index.findings.left_out = [printable(fault) for fault in (*bad_images, *labels.bad_labels)]
    (folder / FINDINGS).write_bytes(msgspec.json.encode(index.findings))

    manifest = Manifest(
        version=VERSION,
        images=len(index.ends),
        boxes=sum(index.findings.class_boxes),
        classes=labels.classes,
        category_ids=labels.category_ids,
        shards=shards,
        index_sha256=file_sha256(folder / INDEX),
        fingerprint=fingerprint([labels.classes, labels.category_ids, [shard.sha256 for shard in shards]]),
        source_stamp=stamp,
    )
    write_json(folder / MANIFEST, manifest)
    return manifest


def _vetted_images(split: Split, bad_images: list[str]) -> Iterator[ValidImage]:
    # Shuffled once here, because datasets are often sorted by class and the stream reads runs of neighbours.
    labels, files = split.labels, AnyCase()
    shuffled = sorted(labels.images, key=lambda image: fingerprint([printable(image.file_name), str(image.image_id)]))
    total, threads = len(shuffled) + len(bad_images), min(usable_cores(), 16)
    refuse_if_many(bad_images, total, "images", labels.path)

    def vet(image: ImageLabels) -> ValidImage | str:
        path, sizes = split.origin(image)
        return validate_image(image, files.find(path) or path, sizes)

    for result in with_bar(map_ahead(vet, shuffled, threads, 4 * threads), f"Sharding {split.name}", len(shuffled)):
        if isinstance(result, str):
            bad_images.append(result)
            refuse_if_many(bad_images, total, "images", labels.path)
        else:
            yield result


class _IndexBuilder:
    """Where each sample ends in its tar, its checksum, its count of boxes, some box sizes, and what was found."""

    def __init__(self, category_ids: list[int]) -> None:
        self._class_of_category = {category: index for index, category in enumerate(category_ids)}
        self._checksums: list[int] = []
        self._box_sizes: list[tuple[float, ...]] = []
        self._class_sizes: list[tuple[float, ...]] = []  # so that a rare class has some, when a run selects it
        self._each_class = max(_LEAST_BOXES_OF_A_CLASS, _BOXES_FOR_ANCHORS // max(1, len(category_ids)))
        self._box_counts: list[int] = []
        self.ends: list[int] = []
        self.findings = Findings([0] * len(category_ids), [0] * len(category_ids))

    def add(self, image: ValidImage, encoded_labels: bytes, end: int) -> None:
        corners, classes = training_boxes(image.labels, self._class_of_category)
        is_object = classes != CROWD
        sizes = boxes.sizes(corners[is_object]).tolist()
        if len(self._box_sizes) < _BOXES_FOR_ANCHORS:
            self._box_sizes += [(len(self.ends), image.labels.width, image.labels.height, *size) for size in sizes]
        for index, size in zip(classes[is_object].tolist(), sizes, strict=True):
            if self.findings.class_boxes[index] < self._each_class:
                self._class_sizes.append((len(self.ends), image.labels.width, image.labels.height, *size, index))
        self._box_counts.append(len(sizes))
        self.findings.add(image, classes)
        self._checksums.append(zlib.crc32(encoded_labels, zlib.crc32(image.content)))
        self.ends.append(end)

    def encode(self) -> bytes:
        return safetensors.numpy.save(
            {
                "ends": np.array(self.ends, np.int64),
                "crc32": np.array(self._checksums, np.uint32),
                "box_counts": np.array(self._box_counts, np.int32),
                "box_sizes": np.array(self._box_sizes, np.float32).reshape(-1, 5),
                "class_box_sizes": np.array(self._class_sizes, np.float32).reshape(-1, 6),
            }
        )


def _write_tar(path: Path, images: Iterator[ValidImage], index: _IndexBuilder, shard_bytes: int) -> int:
    """Take images until the tar is full, and return how many."""
    from webdataset import TarWriter  # It imports torch, whose memory should not add to that of parsing the labels.

    first = len(index.ends)
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for image in images:
            labels = msgspec.json.encode(image.labels)
            # Keys are our own, since WebDataset would split a name such as a.1.jpg at its first dot.
            writer.write({"__key__": f"{len(index.ends):09d}", image.extension: image.content, "json": labels})
            index.add(image, labels, writer.tarstream.offset)
            if writer.tarstream.offset >= shard_bytes:
                break
    return len(index.ends) - first
