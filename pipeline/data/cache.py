"""A local copy of parts of remote shards, within a cap that all processes of a machine share."""

import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.data.manifest import Shard
from pipeline.data.storage import Folder
from pipeline.filesystem.locks import locked

CHUNK_BYTES = 4 * 2**20
_CHUNK_NAME = re.compile(r"[0-9a-f]{64}-\d+\.chunk")
_TOTAL = ".bytes"  # a running total, since counting the files for each new one would take ever longer
_writing = threading.Lock()  # A lock file does not keep one process's threads apart.


@dataclass
class ChunkCache:
    """Once it is full it keeps what it has. Each epoch reads everything, so swapping chunks would gain nothing."""

    folder: Path
    max_bytes: int
    in_use: frozenset[str]  # hashes of the shards being read; other shards' chunks give way, oldest first
    is_full: bool = False
    _spare: list[Path] | None = None  # the chunks that may give way, oldest last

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
            if path.exists():
                return
            used = self._make_room(len(chunk))
            self.is_full = used + len(chunk) > self.max_bytes
            # The total goes first, so a kill can only leave it too high. The next count puts that right.
            (self.folder / _TOTAL).write_text(str(used if self.is_full else used + len(chunk)))
            if not self.is_full:
                (draft := self.folder / ".draft").write_bytes(chunk)
                draft.replace(path)

    def _make_room(self, size: int) -> int:
        """Gives the bytes in use. A process counts the files only when it first finds no room."""
        used = None
        with suppress(FileNotFoundError, ValueError):
            used = int((self.folder / _TOTAL).read_text())
        if used is None or (used + size > self.max_bytes and self._spare is None):
            used = self._count()
        while used + size > self.max_bytes and self._spare:
            with suppress(FileNotFoundError):
                freed = (oldest := self._spare.pop()).stat().st_size
                oldest.unlink()
                used -= freed
        return used

    def _count(self) -> int:
        chunks = {found: found.stat() for found in self.folder.iterdir() if _CHUNK_NAME.fullmatch(found.name)}
        unused = (found for found in chunks if found.name[:64] not in self.in_use)
        self._spare = sorted(unused, key=lambda found: -chunks[found].st_mtime)
        return sum(status.st_size for status in chunks.values())
