"""Locks between processes. On a disk the system releases one when its holder dies, and in a bucket it lapses."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.filesystem.buckets import BucketPath, Place
from pipeline.filesystem.leases import is_leased, leased


@contextmanager
def locked(path: Place, wait: bool) -> Iterator[bool]:
    """Gives whether it was had. On a disk it is a POSIX record lock: NFS knows it, and forks do not inherit it."""
    if isinstance(path, BucketPath):
        with leased(path, wait) as held:
            yield held
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except (BlockingIOError, PermissionError):
            held = False
        yield held


def is_locked(path: Place) -> bool:
    """Whether another process holds the lock. Asking does not take it, so it never turns a real taker away."""
    if isinstance(path, BucketPath):
        return is_leased(path)
    try:
        with path.open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
