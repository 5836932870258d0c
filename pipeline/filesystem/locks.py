"""Locks between processes. The system releases one when its holder dies, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Gives whether the lock was had. It is a POSIX record lock: forked workers do not inherit it, and NFS knows it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except (BlockingIOError, PermissionError):
            held = False
        yield held


def is_locked(path: Path) -> bool:
    """Whether another process holds the lock. Asking does not take it, so it never turns a real taker away."""
    try:
        with path.open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
