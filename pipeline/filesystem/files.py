"""Reading users' files within limits, and writing ours so that a reader sees all of one or nothing."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from pipeline.errors import UserError

MAX_JSON_BYTES = 4 * 2**30
MAX_SETTINGS_BYTES = 2**20
STAGING_PREFIX = ".partial-"


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yolov3")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is over the limit of {max_bytes:,} bytes for its kind. Is it the right file?")
    return path.read_bytes()


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None


def read_lines(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = enumerate(map(str.strip, read_text(path, max_bytes).splitlines()), 1)
    return [(number, line) for number, line in lines if line]


def read_json[Shape](path: Path, shape: type[Shape], kind: str) -> Shape:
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


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Give a path to write a file or folder at. It takes the place of `target` only if the block succeeds."""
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


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed writer left. Call it only while holding the folder's lock."""
    for draft in folder.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(draft)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as draft:
        draft.write_bytes(content)


def pretty_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def write_json(path: Path, value: object) -> None:
    write_bytes(path, f"{pretty_json(value)}\n".encode())


def link_file(source: Path, target: Path) -> None:
    """A second name for the same bytes. Unlike a symbolic link, it outlives the first name."""
    with atomic_write(target) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:  # Mounted buckets, and some other file systems, have no hard links.
            shutil.copyfile(source, draft)
