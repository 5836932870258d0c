"""Reading runs of samples from anywhere in a folder of shards, and checking each one."""

import copy
import io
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
from pipeline.data.manifest import INDEX, read_manifest
from pipeline.data.records import ImageLabels
from pipeline.errors import UserError
from pipeline.files import file_sha256, fingerprint

_RUN_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Sample:
    image: bytes
    labels: ImageLabels


class ShardSet:
    """The samples of a split, or the part of them that `hold_out` chose, numbered from 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.fingerprint = self.manifest.fingerprint
        for shard in self.manifest.shards:
            path = folder / shard.name
            if not path.is_file() or path.stat().st_size != shard.bytes:
                raise _damaged(path, f"is missing or not the {shard.bytes:,} bytes that the manifest lists")
        if not (folder / INDEX).is_file() or file_sha256(folder / INDEX) != self.manifest.index_sha256:
            raise _damaged(folder / INDEX, "is missing or altered")
        self._index = safetensors.numpy.load_file(folder / INDEX)
        self._shard_starts = np.cumsum([0, *(shard.images for shard in self.manifest.shards)])
        self._span = range(self.manifest.images)

    def __len__(self) -> int:
        return len(self._span)

    def __iter__(self) -> Iterator[Sample]:
        for first in range(0, len(self), self.run_length):
            yield from self.read(first, min(self.run_length, len(self) - first))

    @property
    def run_length(self) -> int:
        """How many samples make a read that is long enough to be efficient and short enough to hold."""
        total_bytes = sum(shard.bytes for shard in self.manifest.shards)
        return max(1, min(16, _RUN_BYTES * self.manifest.images // total_bytes))

    def hold_out(self, share: float) -> tuple[Self, Self]:
        """Training and validation parts. Samples were shuffled when sharded, so the last ones are a fair draw."""
        if len(self) < 2:
            raise UserError(f"{self.folder} has one image, so none can be held out. Give data.val.")
        cut = len(self) - min(max(1, round(share * len(self))), len(self) - 1)
        return self._part(self._span[:cut]), self._part(self._span[cut:])

    def box_sizes(self) -> np.ndarray:
        """A sample of the boxes, as rows of image width, image height, box width and box height."""
        rows = self._index["box_sizes"]
        return rows[(rows[:, 0] >= self._span.start) & (rows[:, 0] < self._span.stop), 1:]

    def read(self, first: int, count: int) -> list[Sample]:
        """Consecutive samples, with one sequential read in each tar that holds some."""
        samples: list[Sample] = []
        while len(samples) < count:
            start = self._span[first + len(samples)]
            shard = int(np.searchsorted(self._shard_starts, start, side="right")) - 1
            samples += self._read_in_shard(
                shard, start, min(start + count - len(samples), self._shard_starts[shard + 1])
            )
        return samples

    def _part(self, span: range) -> Self:
        part = copy.copy(self)
        part._span = span
        part.fingerprint = fingerprint([self.manifest.fingerprint, span.start, span.stop])
        return part

    def _read_in_shard(self, shard: int, start: int, stop: int) -> list[Sample]:
        from webdataset.tariterators import group_by_keys, tar_file_expander  # It imports torch.

        path, ends = self.folder / self.manifest.shards[shard].name, self._index["ends"]
        offset = 0 if start == self._shard_starts[shard] else int(ends[start - 1])
        with path.open("rb") as file:
            file.seek(offset)
            stream = io.BytesIO(file.read(int(ends[stop - 1]) - offset))
        try:
            members = list(group_by_keys(tar_file_expander([{"url": str(path), "stream": stream}])))
        except (tarfile.TarError, ValueError):
            members = []
        contents = [
            (b"".join(data for key, data in member.items() if key != "json" and key[0] != "_"), member.get("json", b""))
            for member in members
        ]
        # A damaged tar header ends the iteration silently, so the count is checked along with the content.
        checksums = [zlib.crc32(labels, zlib.crc32(image)) for image, labels in contents]
        if checksums != self._index["crc32"][start:stop].tolist():
            raise _damaged(path, f"is altered between bytes {offset:,} and {int(ends[stop - 1]):,}")
        return [Sample(image, msgspec.json.decode(labels, type=ImageLabels)) for image, labels in contents]


def open_validation(data: DataConfig) -> ShardSet:
    return ShardSet(Path(data.val)) if data.val else ShardSet(Path(data.train)).hold_out(data.holdout)[1]


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} {cause}. Copy it again, or delete its folder and shard the dataset again.")
