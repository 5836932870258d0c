"""Reading users' files within limits, and writing ours so that a reader sees all of one or nothing."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath, Place

MAX_JSON_BYTES = 4 * 2**30
MAX_SETTINGS_BYTES = 2**20
STAGING_PREFIX = ".partial-"


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yolov3")


def read_bytes(path: Place, max_bytes: int) -> bytes:
    if (size := file_size(path)) is None:
        raise UserError(f"{path}: no such file. Check the path.")
    if size > max_bytes:
        raise UserError(f"{path} is over the limit of {max_bytes:,} bytes for its kind. Is it the right file?")
    return path.read_bytes()


def file_size(path: Place) -> int | None:
    """None unless it is a file."""
    with suppress(FileNotFoundError):
        return path.stat().st_size if isinstance(path, BucketPath) or path.is_file() else None
    return None


def read_span(path: Place, span: range) -> bytes:
    """It is short if the file is."""
    if isinstance(path, BucketPath):
        return path.read_span(span)
    with path.open("rb") as file:
        file.seek(span.start)
        return file.read(len(span))


@contextmanager
def local_copy(path: Place) -> Iterator[Path]:
    """For a library that takes only real files."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="yolov3-") as scratch:
        (copy := Path(scratch, path.name)).write_bytes(path.read_bytes())
        yield copy


def read_text(path: Place, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None


def read_lines(path: Place, max_bytes: int = MAX_SETTINGS_BYTES) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = enumerate(map(str.strip, read_text(path, max_bytes).splitlines()), 1)
    return [(number, line) for number, line in lines if line]


def read_json[Shape](path: Place, shape: type[Shape], kind: str) -> Shape:
    return parse_json(read_text(path, MAX_JSON_BYTES), shape, path, kind)


def parse_json[Shape](content: str | bytes, shape: type[Shape], origin: object, kind: str) -> Shape:
    """Parse straight into `shape`. Fields that `shape` lacks, such as polygons, take no memory."""
    try:
        return msgspec.json.decode(content, type=shape, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise UserError(f"{origin} is not {kind}: {error}. Correct it, or write it again.") from None


def require_version(found: int, supported: int, path: object) -> None:
    if not 1 <= found <= supported:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {supported}. Upgrade the package."
        )


def file_sha256(path: Place) -> str:
    if isinstance(path, BucketPath):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


def flush_to_disk(path: Place) -> None:
    if isinstance(path, BucketPath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(target: Place) -> Iterator[Path]:
    """Give a path to write a file or folder at. It takes the place of `target` only if the block succeeds."""
    if isinstance(target, BucketPath):
        with tempfile.TemporaryDirectory(prefix="yolov3-") as staging:
            yield (draft := Path(staging, target.name))
            target.write_bytes(draft.read_bytes())
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=target.parent) as staging:
        draft = Path(staging, "new", target.name)
        draft.parent.mkdir()
        yield draft
        for path in [*draft.rglob("*"), draft]:
            flush_to_disk(path)
        if draft.is_dir() and target.is_dir():
            target.rename(Path(staging, "old"))
        draft.replace(target)
        flush_to_disk(target.parent)


def write_bytes(path: Place, content: bytes) -> None:
    if isinstance(path, BucketPath):  # An object appears whole, or not at all.
        path.write_bytes(content)
    else:
        with atomic_write(path) as draft:
            draft.write_bytes(content)


def append_bytes(path: Place, content: bytes) -> bool:
    """Gives False for a bucket, which cannot."""
    if isinstance(path, Path):
        with path.open("ab") as file:
            file.write(content)
    return isinstance(path, Path)


def pretty_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def write_json(path: Place, value: object) -> None:
    write_bytes(path, f"{pretty_json(value)}\n".encode())


def link_file(source: Place, target: Place) -> None:
    """A second name for the same bytes. Unlike a symbolic link, it outlives the first name."""
    with atomic_write(target) as draft, local_copy(source) as file:
        try:
            draft.hardlink_to(file)
        except OSError:  # Mounted buckets, and some other file systems, have no hard links.
            shutil.copyfile(file, draft)
