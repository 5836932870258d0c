"""A folder on disk, on a web server or in object storage, read in ranges."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit, urlunsplit

from pipeline.config.schema import DataConfig
from pipeline.errors import UserError
from pipeline.filesystem.files import read_span
from pipeline.filesystem.outages import riding_out
from pipeline.filesystem.remote import EXTRAS, file_system, in_our_terms
from pipeline.filesystem.urls import HIDDEN, is_url, without_secrets
from pipeline.runtime.contract import RankSettings

_servers_that_answered: set[str] = set()


class Folder:
    """Its text form never shows a URL's secret."""

    def __init__(self, location: str | Path, access: DataConfig | None = None) -> None:
        self.location, self.access = str(location), access or DataConfig()
        self.is_remote = is_url(self.location)
        self.scheme = urlsplit(self.location).scheme if self.is_remote else ""
        if self.is_remote and self.scheme not in EXTRAS:
            raise UserError(f"{self}: {self.scheme}:// is not supported. Use a path, http(s)://, s3:// or gs://.")
        if self.is_remote and HIDDEN in self.location:
            raise UserError(
                f"{self}: the secret part of this URL was not saved. Give the whole URL again: "
                "to eval as --data URL, or to train as data.train=URL and data.val=URL."
            )

    def __str__(self) -> str:
        return without_secrets(self.location)

    def __truediv__(self, name: str) -> Self:
        child = copy.copy(self)
        if self.is_remote:
            parts = urlsplit(self.location)  # A signature in the query covers every file in the folder.
            child.location = urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{name}"))
        else:
            child.location = str(Path(self.location, name))
        return child

    def read(self, name: str, span: range | None = None) -> bytes:
        """A file or a span of its bytes, which is short if the file is. Raises FileNotFoundError."""
        file = self / name
        if not self.is_remote:
            path, patience = Path(file.location), self.access.outage_minutes
            return riding_out(lambda: read_span(path, span) if span else path.read_bytes(), file, patience)
        limits = {"start": span.start, "end": span.stop} if span else {}
        if self.scheme == "s3":  # Without a range s3fs first asks for the size, and a refusal of that gives no cause.
            limits.setdefault("start", 0)
        content = file._call(lambda system, url: system.cat_file(url, timeout=self.access.timeout_seconds, **limits))
        # A server that knows nothing of ranges sends the whole file.
        return content[span.start : span.stop] if span and len(content) > len(span) else content

    def has(self, name: str) -> bool:
        try:
            self.read(name, range(1))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def names(self) -> set[str]:
        """What the folder holds. A web server does not say."""
        if not self.is_remote:
            return {path.name for path in Path(self.location).iterdir()} if Path(self.location).exists() else set()
        try:
            listed = self._call(lambda system, url: system.ls(url, detail=False, timeout=self.access.timeout_seconds))
        except FileNotFoundError:
            return set()
        return {path.rpartition("/")[2] for path in listed} - {""}

    def upload(self, source: Path) -> None:
        try:
            (self / source.name)._call(lambda system, url: system.put_file(str(source), url))
        except FileNotFoundError:
            raise UserError(f"{self}: there is no such bucket. Create it first.") from None

    def remove(self, name: str) -> None:
        (self / name)._call(lambda system, url: system.rm_file(url, timeout=self.access.timeout_seconds))

    def _call[Result](self, request: Callable[[Any, str], Result]) -> Result:
        """Make a request, and make it again after a cut, a stall or a server's error."""
        system, server = file_system(self.scheme), urlsplit(self.location).netloc
        # Only what cannot stand in a URL is escaped: escaping a signature anew would void it.
        url = quote(self.location, safe="%/:=&?~+!$,;'@()*[]") if self.scheme.startswith("http") else self.location

        def one_try() -> Result:
            try:
                return request(system, url)
            except Exception as error:  # Each storage client has its own kinds.
                raise in_our_terms(error, self) from None

        # A server that has never answered may be a mistyped one. But a node may well be restarted within an outage.
        is_known = server in _servers_that_answered or RankSettings.current().reports_dir
        result = riding_out(one_try, self, self.access.outage_minutes if is_known else 0, self.access.retries)
        _servers_that_answered.add(server)
        return result
