"""With this folder on PYTHONPATH, the files under $FLAKY_DISK fail as a lost NFS server's do, while `away` is there."""

import errno
import os
import sys

DISK = os.environ["FLAKY_DISK"]


def fail(event, arguments):
    if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.link") and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
        if path.startswith(DISK) and os.access(f"{DISK}/away", os.F_OK):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)


sys.addaudithook(fail)
