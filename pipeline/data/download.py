"""Fetching a dataset's archives: resumed after any break, checked against known hashes, and unpacked safely.

pooch 1.9 starts again from byte 0 after a break. On a link that was cut every 4 MB it never finished a 20 MB file,
which this fetched in six requests. COCO's largest archive is 19 GB.
"""

import http.client
import logging
import re
import time
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.errors import UserError
from pipeline.filesystem.files import atomic_write, file_sha256
from pipeline.filesystem.urls import without_secrets
from pipeline.runtime.terminal import with_bar

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 2**20
_TIMEOUT_SECONDS = 60
_TRIES_WITHOUT_PROGRESS = 5


@dataclass(frozen=True)
class Archive:
    path: str  # below the site
    bytes: int
    sha256: str
    folder: str  # the one that it unpacks to
    wanted: str = ".*"  # the members that we need


COCO_SITE = "http://images.cocodataset.org"  # It has no certificate under this name, so the hashes are what we trust.
COCO_2017 = (
    Archive(
        "annotations/annotations_trainval2017.zip",
        252_907_541,
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
        "annotations",
        wanted="annotations/instances_.*",
    ),
    Archive(
        "zips/val2017.zip", 815_585_330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05", "val2017"
    ),
    Archive(
        "zips/train2017.zip",
        19_336_861_798,
        "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
        "train2017",
    ),
)


def fetch(archive: Archive, site: str, dataset: Path) -> None:
    """Make `dataset/<archive.folder>`, unless it is there. It appears only when it is whole."""
    if (dataset / archive.folder).is_dir():
        return
    url, part = f"{site.rstrip('/')}/{archive.path}", dataset / f"{PurePosixPath(archive.path).name}.part"
    dataset.mkdir(parents=True, exist_ok=True)
    download(url, part, archive.bytes, "Check the network. The same command goes on from there.")
    if file_sha256(part) != archive.sha256:
        part.unlink()
        raise UserError(
            f"{without_secrets(url)} arrived with the wrong SHA-256, and was deleted. Try again, or use a mirror."
        )
    _unpack(part, archive, dataset)
    part.unlink()


def download(url: str, path: Path, size: int, remedy: str) -> None:
    """Add to the file until it has this size."""
    logger.info(f"Fetching {without_secrets(url)} ({size / 1e6:,.1f} MB)")
    path.touch()
    most, failures, cause = path.stat().st_size, 0, "the file ends early"
    while path.stat().st_size < size:
        if failures == _TRIES_WITHOUT_PROGRESS:
            failure = without_secrets(f"{url} could not be fetched from byte {path.stat().st_size:,}: {cause}")
            raise UserError(f"{failure}. {remedy}")
        time.sleep(failures**2 / 4)
        try:
            _append_rest(url, path, size)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = str(error)
        failures = 0 if path.stat().st_size > most else failures + 1
        most = max(most, path.stat().st_size)


def _append_rest(url: str, path: Path, size: int) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={path.stat().st_size}-"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
        with path.open("ab" if resumed else "wb") as file:
            starts = range(file.tell(), size, _BLOCK_BYTES)
            for _ in with_bar(starts, path.stem, len(starts)):
                if not file.write(response.read(_BLOCK_BYTES)):
                    break


def _unpack(path: Path, archive: Archive, dataset: Path) -> None:
    with zipfile.ZipFile(path) as packed, atomic_write(dataset / archive.folder) as draft:
        for name in packed.namelist():
            parts = PurePosixPath(name.replace("\\", "/")).parts
            if parts[:1] != (archive.folder,) or ".." in parts:
                raise UserError(
                    f"{path} would write '{name}' outside {archive.folder}/. It was not unpacked; delete it."
                )
        members = [name for name in packed.namelist() if re.fullmatch(archive.wanted, name)]
        for name in with_bar(members, f"Unpacking {archive.folder}", len(members)):
            packed.extract(name, draft.parent)
