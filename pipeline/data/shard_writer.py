"""Writing one split as WebDataset tars, with an index and a manifest."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from webdataset import TarWriter

from pipeline import boxes
from pipeline.data.manifest import INDEX, MANIFEST, VERSION, Manifest, Shard
from pipeline.data.records import CROWD, Split, training_boxes
from pipeline.data.vetting import VettedImage, refuse_bad_labels, refuse_if_many, vet_image
from pipeline.files import file_sha256, fingerprint, write_json
from pipeline.parallel import map_ahead, usable_cores
from pipeline.terminal import with_bar

SHARD_BYTES = 256 * 2**20
_BOXES_FOR_ANCHORS = 30_000


def source_stamp(split: Split) -> str:
    """Changes when the labels are edited or an image is replaced, without reading the images."""
    images = []
    for labels in split.labels.images:
        with contextlib.suppress(OSError, ValueError):  # Vetting names a missing image.
            status = (split.image_dir / labels.file_name).stat()
            images.append((labels.file_name, status.st_size, status.st_mtime_ns))
    return fingerprint([VERSION, file_sha256(split.labels.path), images])


def write_split(split: Split, folder: Path, stamp: str, shard_bytes: int = SHARD_BYTES) -> Manifest:
    labels = split.labels
    refuse_bad_labels(labels)
    folder.mkdir()
    bad_images: list[str] = []
    images = _vetted_images(split, bad_images)
    index = _IndexBuilder(labels.category_ids)
    shards: list[Shard] = []
    for first in images:
        path = folder / f"{split.name}-{len(shards):06d}.tar"
        count = _write_tar(path, itertools.chain([first], images), index, shard_bytes)
        shards.append(Shard(path.name, count, path.stat().st_size, file_sha256(path)))
    (folder / INDEX).write_bytes(index.encode())

    manifest = Manifest(
        version=VERSION,
        images=len(index.ends),
        boxes=index.box_count,
        classes=labels.classes,
        category_ids=labels.category_ids,
        shards=shards,
        index_sha256=file_sha256(folder / INDEX),
        fingerprint=fingerprint([labels.classes, labels.category_ids, [shard.sha256 for shard in shards]]),
        source_stamp=stamp,
        left_out=[*bad_images, *(f"{labels.path}: {fault}" for fault in labels.bad_labels)],
    )
    write_json(folder / MANIFEST, manifest)
    return manifest


def _vetted_images(split: Split, bad_images: list[str]) -> Iterator[VettedImage]:
    # Shuffled once here, because datasets are often sorted by class and the stream reads runs of neighbours.
    shuffled = sorted(split.labels.images, key=lambda image: fingerprint([image.file_name, str(image.image_id)]))
    threads = min(usable_cores(), 16)
    results = map_ahead(lambda image: vet_image(image, split.image_dir), shuffled, threads, ahead=4 * threads)
    for result in with_bar(results, f"Sharding {split.name}", len(shuffled)):
        if isinstance(result, str):
            bad_images.append(result)
            refuse_if_many(bad_images, len(shuffled), "images", split.labels.path)
        else:
            yield result


class _IndexBuilder:
    """Where each sample ends in its tar, its checksum, and some box sizes to fit anchors to."""

    def __init__(self, category_ids: list[int]) -> None:
        self._class_of_category = {category: index for index, category in enumerate(category_ids)}
        self._checksums: list[int] = []
        self._box_sizes: list[tuple[float, ...]] = []
        self.ends: list[int] = []
        self.box_count = 0

    def add(self, image: VettedImage, encoded_labels: bytes, end: int) -> None:
        corners, classes = training_boxes(image.labels, self._class_of_category)
        sizes = boxes.sizes(corners[classes != CROWD])
        if len(self._box_sizes) < _BOXES_FOR_ANCHORS:
            self._box_sizes += [(len(self.ends), image.labels.width, image.labels.height, *size) for size in sizes]
        self.box_count += len(sizes)
        self._checksums.append(zlib.crc32(encoded_labels, zlib.crc32(image.content)))
        self.ends.append(end)

    def encode(self) -> bytes:
        return safetensors.numpy.save(
            {
                "ends": np.array(self.ends, np.int64),
                "crc32": np.array(self._checksums, np.uint32),
                "box_sizes": np.array(self._box_sizes, np.float32).reshape(-1, 5),
            }
        )


def _write_tar(path: Path, images: Iterator[VettedImage], index: _IndexBuilder, shard_bytes: int) -> int:
    """Take images until the tar is full, and return how many."""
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
