"""What is done to whole folders. A bucket cannot rename one, so each step has two forms."""

import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath, Place, remove_files
from pipeline.filesystem.files import STAGING_PREFIX, flush_to_disk

_UPLOAD_EVERY_SECONDS = 60


def draft_of(folder: Place, tag: str) -> Place:
    """Where to fill a folder. In a bucket that is the folder itself, which counts once its last file is there."""
    return folder if isinstance(folder, BucketPath) else folder.with_name(f"{STAGING_PREFIX}{folder.name}-{tag}")


def move_folder(source: Place, target: Place, last_file: str) -> None:
    if isinstance(source, Path):
        source.rename(str(target))
        flush_to_disk(target.parent)
    elif source != target:
        for file in sorted(source.files(), key=lambda file: file.name == last_file):
            (target / file.key.removeprefix(f"{source.key}/")).write_bytes(file.read_bytes())
        remove_folder(source, last_file)


def remove_folder(folder: Place, last_file: str = "") -> None:
    """It first stops counting, so that a kill leaves no half of it that looks whole."""
    if isinstance(folder, BucketPath):
        remove_files(sorted(folder.files(), key=lambda file: file.name != last_file))
        return
    if folder.exists():
        folder.rename(str(draft_of(folder, f"old-{time.time_ns()}")))
    for old in folder.parent.glob(draft_of(folder, "old-*").name):  # A kill may have left an earlier one.
        shutil.rmtree(old, ignore_errors=True)


def remove_drafts(folder: Place, last_file: str = "") -> None:
    """Clear away what a killed writer left. Call it only while holding the folder's lock."""
    if isinstance(folder, Path):
        for draft in folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(draft)
    elif last_file:
        files = folder.files()
        whole = {folder, *(file.parent for file in files if file.name == last_file)}
        remove_files([file for file in files if file.parent not in whole])


def unique_name() -> str:
    """For what one start on one machine writes. It sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{socket.gethostname()}-{uuid.uuid4().hex[:4]}"


@contextmanager
def written_locally(folder: Place) -> Iterator[Path]:
    """For writers that append to files or need real ones."""
    if isinstance(folder, Path):
        yield folder
        return
    with (
        tempfile.TemporaryDirectory(prefix="yolov3-", ignore_cleanup_errors=True) as scratch,
        uploading(Path(scratch), folder),
    ):
        yield Path(scratch)


@contextmanager
def uploading(source: Path, target: BucketPath) -> Iterator[None]:
    """Send the files that have changed, each minute and at the end. Training never fails for want of them."""
    ended, sent = threading.Event(), dict[Path, tuple[int, int]]()

    def send_changes() -> None:
        with suppress(OSError, UserError):
            for file in [file for file in source.rglob("*") if file.is_file() and not file.is_symlink()]:
                with suppress(FileNotFoundError):
                    if sent.get(file) != (state := (file.stat().st_size, file.stat().st_mtime_ns)):
                        (target / file.relative_to(source).as_posix()).write_bytes(file.read_bytes())
                        sent[file] = state

    def keep_sending() -> None:
        while not ended.wait(_UPLOAD_EVERY_SECONDS):
            send_changes()

    (thread := threading.Thread(target=keep_sending, name="uploads", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        send_changes()
