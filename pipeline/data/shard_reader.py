"""Reading runs of samples from anywhere in a folder of shards, and checking each one."""

import contextlib
import copy
import hashlib
import io
import itertools
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import safetensors.numpy

from pipeline.config.schema import DataConfig
from pipeline.data.cache import ChunkCache
from pipeline.data.classes import clean_name
from pipeline.data.findings import Findings
from pipeline.data.manifest import FINDINGS, INDEX, DamagedShards, read_manifest
from pipeline.data.records import ImageLabels
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.filesystem.files import fingerprint, parse_json
from pipeline.runtime.parallel import map_ahead

_RUN_BYTES = 4 * 2**20
_OLD_SAMPLE_OF_BOXES = 30_000


@dataclass(frozen=True)
class Sample:
    image: bytes
    labels: ImageLabels


class ShardSet:
    """The samples of a split, or a part of them, numbered from 0."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.fingerprint = self.manifest.fingerprint
        # Remote shards are not asked for one by one here: every read checks what it gets.
        for shard in () if folder.is_remote else self.manifest.shards:
            path = Path(folder.location, shard.name)
            if not path.is_file() or path.stat().st_size != shard.bytes:
                raise _damaged(path, f"is missing or not the {shard.bytes:,} bytes that the manifest lists")
        index = self._read_file(INDEX)
        if hashlib.sha256(index).hexdigest() != self.manifest.index_sha256:
            raise _damaged(folder / INDEX, "is altered")
        self._index = safetensors.numpy.load(index)
        self._shard_starts = np.cumsum([0, *(shard.images for shard in self.manifest.shards)])
        self._positions = np.arange(self.manifest.images)
        self._stored_ids = self.manifest.category_ids
        self._new_ids: dict[int, int] | None = None  # of the categories that are kept, if not all are as stored
        self._cache = None
        if folder.is_remote and folder.access.cache_dir:
            in_use = frozenset(shard.sha256 for shard in self.manifest.shards)
            self._cache = ChunkCache(Path(folder.access.cache_dir), int(folder.access.cache_gb * 1e9), in_use)

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Sample]:
        firsts = range(0, len(self), self.run_length)
        runs = map_ahead(lambda first: self.read(first, min(self.run_length, len(self) - first)), firsts, 4, ahead=4)
        return itertools.chain.from_iterable(runs)

    @property
    def run_length(self) -> int:
        """How many samples make a read that is long enough to be efficient and short enough to hold."""
        total_bytes = sum(shard.bytes for shard in self.manifest.shards)
        return max(1, min(16, _RUN_BYTES * self.manifest.images // total_bytes))

    def hold_out(self, share: float) -> tuple[Self, Self]:
        """All but the last samples, and those. A run then moves some across, to keep duplicates together."""
        if len(self) < 2:
            raise UserError(f"{self.folder} has one image, so none can be held out. Give data.val.")
        cut = len(self) - min(max(1, round(share * len(self))), len(self) - 1)
        return self.part(slice(cut)), self.part(slice(cut, None))

    def split_off(self, positions: list[int]) -> tuple[Self, Self]:
        """The other samples, and those at these positions."""
        is_named = np.isin(np.arange(len(self)), positions)
        return self.part(~is_named), self.part(is_named)

    def with_classes(self, names: dict[int, str]) -> Self:
        """Only the classes at these indices, under these names. Those of one name merge, with the first one's id."""
        view, manifest = copy.copy(self), self.manifest
        first_ids: dict[str, int] = {}
        for index in sorted(names):
            first_ids.setdefault(names[index], manifest.category_ids[index])
        new_ids = {manifest.category_ids[index]: first_ids[name] for index, name in names.items()}
        so_far = self._new_ids or {category: category for category in manifest.category_ids}
        view._new_ids = {stored: new_ids[now] for stored, now in so_far.items() if now in new_ids}
        kept = [index for index, category in enumerate(self._stored_ids) if category in view._new_ids]
        view.fingerprint = fingerprint([self.fingerprint, sorted(names.items())])
        view.manifest = msgspec.structs.replace(
            manifest,
            classes=list(first_ids),
            category_ids=list(first_ids.values()),
            boxes=sum(map(self.findings().class_boxes.__getitem__, kept)),
            fingerprint=view.fingerprint,
        )
        # Shards of release 0.1.0 do not say which box is of which class.
        if len(kept) < len(self._stored_ids) and (rows := self._index.get("class_box_sizes")) is not None:
            view._index = self._index | {"box_sizes": rows[np.isin(rows[:, 5], kept), :5]}
        return view

    @property
    def whole(self) -> Self:
        whole = copy.copy(self)
        whole._positions, whole.fingerprint = np.arange(self.manifest.images), self.manifest.fingerprint
        return whole

    def box_counts(self) -> np.ndarray:
        """The boxes in each image. Shards of release 0.1.0 have them only for their first 30,000 boxes or so."""
        if "box_counts" in self._index:
            return self._index["box_counts"][self._positions]
        images = self._index["box_sizes"][:, 0].astype(int)
        if len(images) >= _OLD_SAMPLE_OF_BOXES:
            return np.bincount(images)
        return np.bincount(images, minlength=self.manifest.images)[self._positions]

    def box_sizes(self) -> np.ndarray:
        """A sample of the boxes, as rows of image width, image height, box width and box height."""
        rows = self._index["box_sizes"]
        return rows[np.isin(rows[:, 0].astype(int), self._positions), 1:]

    def findings(self) -> Findings:
        return parse_json(self._read_file(FINDINGS), Findings, self.folder / FINDINGS, "a list of findings")

    def read(self, first: int, count: int) -> list[Sample]:
        """Consecutive samples, with one sequential read in each tar that holds some."""
        positions = self._positions[first : first + count]
        shards = np.searchsorted(self._shard_starts, positions, side="right") - 1
        breaks = np.flatnonzero((np.diff(positions) != 1) | (np.diff(shards) != 0)) + 1
        runs = zip(np.split(positions, breaks), np.split(shards, breaks), strict=True)
        spans = ((int(shard[0]), int(run[0]), int(run[-1]) + 1) for run, shard in runs)
        samples = [sample for span in spans for sample in self._read_in_shard(*span)]
        if self._new_ids is not None:
            for sample in samples:
                sample.labels.renumber(self._new_ids)
        return samples

    def part(self, samples: slice | np.ndarray) -> Self:
        part = copy.copy(self)
        part._positions = positions = self._positions[samples]
        is_one_run = len(positions) and positions[-1] - positions[0] + 1 == len(positions)
        extent = [int(positions[0]), int(positions[-1]) + 1] if is_one_run else [positions.tolist()]
        part.fingerprint = fingerprint([self.manifest.fingerprint, *extent])
        return part

    def _read_file(self, name: str, span: range | None = None) -> bytes:
        try:
            return self.folder.read(name, span)
        except FileNotFoundError:
            raise _damaged(self.folder / name, "is missing") from None

    def _read_in_shard(self, number: int, start: int, stop: int) -> list[Sample]:
        shard, ends = self.manifest.shards[number], self._index["ends"]
        span = range(0 if start == self._shard_starts[number] else int(ends[start - 1]), int(ends[stop - 1]))
        checksums = self._index["crc32"][start:stop].tolist()
        if self._cache:
            with contextlib.suppress(FileNotFoundError):
                if samples := _checked_samples(self._cache.read(self.folder, shard, span), checksums):
                    return samples
            self._cache.forget(shard, span)
        if samples := _checked_samples(self._read_file(shard.name, span), checksums):
            return samples
        raise _damaged(
            self.folder / shard.name, f"is altered or cut short between bytes {span.start:,} and {span.stop:,}"
        )


def select_classes(shards: ShardSet, classes: list[str] | dict[str, str]) -> ShardSet:
    """`classes` are those to keep, or map each of those to its new name. Any that the shards lack are passed over."""
    if not classes:
        return shards
    renamed = classes if isinstance(classes, dict) else {name: name for name in classes}
    new_names = {clean_name(old): clean_name(new) for old, new in renamed.items()}
    stored = enumerate(map(clean_name, shards.manifest.classes))
    return shards.with_classes({index: new_names[name] for index, name in stored if name in new_names})


def open_validation(data: DataConfig) -> ShardSet:
    shards = select_classes(ShardSet(Folder(data.val or data.train, data)), data.classes)
    return shards if data.val else shards.hold_out(data.holdout)[1]


def _checked_samples(content: bytes, checksums: list[int]) -> list[Sample] | None:
    from webdataset.tariterators import group_by_keys, tar_file_expander  # It imports torch.

    try:
        members = list(group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(content)}])))
    except (tarfile.TarError, ValueError):
        return None
    pairs = [
        (b"".join(data for key, data in member.items() if key != "json" and key[0] != "_"), member.get("json", b""))
        for member in members
    ]
    # A damaged tar header ends the iteration silently, so the count is checked along with the content.
    if [zlib.crc32(labels, zlib.crc32(image)) for image, labels in pairs] != checksums:
        return None
    return [Sample(image, msgspec.json.decode(labels, type=ImageLabels)) for image, labels in pairs]


def _damaged(file: object, cause: str) -> DamagedShards:
    return DamagedShards(f"{file} {cause}. Copy it again, or delete its folder and shard the dataset again.")
