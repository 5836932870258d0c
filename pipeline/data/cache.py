"""A local copy of parts of remote shards, within a cap that all processes of a machine share."""

import re
import threading
from dataclasses import dataclass
from pathlib import Path

from pipeline.data.manifest import Shard
from pipeline.data.storage import Folder
from pipeline.filesystem.locks import locked

CHUNK_BYTES = 4 * 2**20
_CHUNK_NAME = re.compile(r"[0-9a-f]{64}-\d+\.chunk")
_writing = threading.Lock()  # A lock file does not keep one process's threads apart.


@dataclass
class ChunkCache:
    """Once it is full it keeps what it has. Each epoch reads everything, so swapping chunks would gain nothing."""

    folder: Path
    max_bytes: int
    in_use: frozenset[str]  # hashes of the shards being read; other shards' chunks give way, oldest first
    is_full: bool = False

    def read(self, source: Folder, shard: Shard, span: range) -> bytes:
        pieces = []
        for start in self._starts(span):
            wanted = range(max(start, span.start), min(start + CHUNK_BYTES, span.stop))
            chunk = self._stored(shard, start)
            if chunk is None and not self.is_full:
                chunk = source.read(shard.name, range(start, min(start + CHUNK_BYTES, shard.bytes)))
                self._store(self._path(shard, start), chunk)
            pieces.append(
                source.read(shard.name, wanted) if chunk is None else chunk[wanted.start - start : wanted.stop - start]
            )
        return b"".join(pieces)

    def forget(self, shard: Shard, span: range) -> None:
        for start in self._starts(span):
            self._path(shard, start).unlink(missing_ok=True)

    def _starts(self, span: range) -> range:
        return range(span.start - span.start % CHUNK_BYTES, span.stop, CHUNK_BYTES)

    def _path(self, shard: Shard, start: int) -> Path:
        return self.folder / f"{shard.sha256}-{start}.chunk"

    def _stored(self, shard: Shard, start: int) -> bytes | None:
        try:
            return self._path(shard, start).read_bytes()
        except FileNotFoundError:
            return None

    def _store(self, path: Path, chunk: bytes) -> None:
        with _writing, locked(self.folder / ".lock", wait=True):
            chunks = {found: found.stat() for found in self.folder.iterdir() if _CHUNK_NAME.fullmatch(found.name)}
            excess = (
                sum(status.st_size for found, status in chunks.items() if found != path) + len(chunk) - self.max_bytes
            )
            for other in sorted(chunks, key=lambda found: chunks[found].st_mtime):
                if excess > 0 and other.name[:64] not in self.in_use:
                    other.unlink(missing_ok=True)
                    excess -= chunks[other].st_size
            self.is_full = excess > 0
            if not self.is_full:
                (draft := self.folder / ".draft").write_bytes(chunk)
                draft.replace(path)
