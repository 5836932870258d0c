"""A path in S3 or GCS, with those of pathlib's methods that a run folder needs."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Self

from pipeline.errors import UserError
from pipeline.filesystem.object_stores import ABSENT, STORES, Entry, is_conflict
from pipeline.filesystem.outages import is_passing
from pipeline.filesystem.remote import in_our_terms
from pipeline.filesystem.urls import is_url, without_secrets

_PAUSES_SECONDS = (0.2, 1, 2)  # for a passing fault. Callers that can wait longer ride out the rest.
_PAGE = 1000

# For each lease of this process, a check that raises if it has been lost.
write_guards: dict["BucketPath", Callable[[], None]] = {}


class Conflict(Exception):
    """The object is not at the version that a request named."""


@dataclass(frozen=True)
class BucketPath:
    scheme: str
    bucket: str
    key: str
    listed: Entry | None = field(default=None, compare=False, repr=False)  # if it came from a listing

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.scheme, self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.scheme, self.bucket, self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def resolve(self) -> Self:
        return self

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is only the start of its objects' names."""

    def is_file(self) -> bool:
        return self.version() != ABSENT

    def is_dir(self) -> bool:
        return self._first_entry(self._prefix) is not None

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def stat(self) -> Entry:
        entry = self.listed or self._first_entry(self.key)  # Of the names that start so, its own comes first.
        if entry is None or entry.key != self.key:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        return entry

    def version(self) -> str:
        with suppress(FileNotFoundError):
            return self.stat().version
        return ABSENT

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        """In this folder alone."""
        return (path for path in self._listing(recursive=False) if fnmatchcase(path.name, pattern))

    def files(self) -> list["BucketPath"]:
        """At any depth."""
        return self._listing(recursive=True)

    def read_bytes(self) -> bytes:
        size = self.stat().st_size
        content = self.read_span(range(size + 1)) if size else b""
        return content if len(content) <= size else self._unlisted.read_bytes()  # A longer one has taken its place.

    def read_span(self, span: range) -> bytes:
        return self._request(lambda: STORES[self.scheme].read(self.bucket, self.key, span))

    def write_bytes(self, content: bytes) -> None:
        """Under a lease: note the version, check the lease, and replace only that version.

        A process that is paused at any point of this cannot overwrite what its successor writes meanwhile.
        """
        while True:
            version = self._unlisted.version() if write_guards else None
            _check_leases()
            with suppress(Conflict):
                self.replace_version(version, content)
                return

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self, missing_ok: bool = True) -> None:
        remove_files([self])

    def replace_version(self, version: str | None, content: bytes) -> str:
        """Gives the new version. None replaces any."""
        return self._request(lambda: STORES[self.scheme].write(self.bucket, self.key, content, version), version)

    def delete_version(self, version: str) -> None:
        with suppress(Conflict):
            self._request(lambda: STORES[self.scheme].delete(self.bucket, self.key, version), version)

    @property
    def _unlisted(self) -> "BucketPath":
        return BucketPath(self.scheme, self.bucket, self.key)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/".lstrip("/")

    def _listing(self, recursive: bool) -> list["BucketPath"]:
        entries = self._list(lambda: list(STORES[self.scheme].entries(self.bucket, self._prefix, recursive, _PAGE)))
        inside = (entry for entry in entries if entry.key != self._prefix)  # Consoles make an object of a folder.
        return [BucketPath(self.scheme, self.bucket, entry.key.rstrip("/"), entry) for entry in inside]

    def _first_entry(self, prefix: str) -> Entry | None:
        return self._list(lambda: next(STORES[self.scheme].entries(self.bucket, prefix, True, 1), None))

    def _list[Result](self, request: Callable[[], Result]) -> Result:
        try:
            return self._request(request)
        except FileNotFoundError:
            raise UserError(f"{self}: there is no such bucket. Check its name, or create it first.") from None

    def _request[Result](self, request: Callable[[], Result], version: str | None = None) -> Result:
        for pause in (*_PAUSES_SECONDS, None):
            try:
                return request()
            except UserError:
                raise
            except Exception as error:  # Each storage client has its own kinds.
                if version is not None and is_conflict(error, version):
                    raise Conflict from None
                failure = in_our_terms(error, self)
            if pause is None or not is_passing(failure):
                break
            time.sleep(pause)
        raise failure


type Place = Path | BucketPath


def place(location: str | Place, key: str = "") -> Place:
    """A path on this machine, or in a bucket."""
    if not is_url(text := str(location)):
        return Path(text)
    scheme, _, rest = text.partition("://")
    bucket, *parts = rest.split("/")
    shown = f"{key}{': ' * bool(key)}{without_secrets(text)}"
    if scheme.lower() not in STORES or not bucket:
        raise UserError(f"{shown} is a URL that is not supported here. Give a path, s3://bucket/… or gs://bucket/….")
    if without_secrets(text) != text:
        raise UserError(f"{shown} has a password or a query. Leave it out, and give credentials in the environment.")
    return BucketPath(scheme.lower(), bucket, "/".join(filter(None, parts)))


def remove_files(paths: list[BucketPath]) -> None:
    """In this order, and as carefully as `write_bytes` writes."""
    if versions := {path: version for path in paths if (version := path.version())}:
        _check_leases()
    for path, version in versions.items():
        path.delete_version(version)


def _check_leases() -> None:
    for check in list(write_guards.values()):
        check()
