"""A lock in a bucket: an object that its holder keeps replacing, and that anyone may take once it stays the same.

No clock decides who holds it. A taker counts its own looks at the object, and every write names the version that it
replaces.
"""

import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath, Conflict, write_guards
from pipeline.filesystem.object_stores import ABSENT

logger = logging.getLogger(__name__)

_LAPSE_SECONDS, _RENEWALS = 45, 9  # so many renewals in a row must fail before it lapses
_MAX_BYTES = 1024


class _Claim(msgspec.Struct):
    holder: str = ""
    seconds: float = 0  # for which it stands unrenewed
    renewed: float = 0  # by the holder's clock


@contextmanager
def leased(path: BucketPath, wait: bool) -> Iterator[bool]:
    """Gives whether it was had. Even without `wait`, this waits to see whether the holder is alive."""
    lease = _Lease(path)
    if not lease.take(wait):
        yield False
        return
    for other in [other for other, check in write_guards.items() if check is _refuse_writes]:
        del write_guards[other]
    write_guards[path] = lease.check
    (renewing := threading.Thread(target=lease.keep, name="lease", daemon=True)).start()
    try:
        yield True
    finally:
        lease.ended.set()
        renewing.join()
        if lease.is_lost:  # A background thread may still be about to write.
            write_guards[path] = _refuse_writes
        else:
            del write_guards[path]
            with suppress(OSError, UserError):  # It then lapses.
                path.delete_version(lease.version)


def is_leased(path: BucketPath) -> bool:
    """An answer at once, which does rest on the clocks. It is for showing and for waiting, and never for taking."""
    claim = _read(path)
    return time.time() < claim.renewed + claim.seconds


def _read(path: BucketPath) -> _Claim:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes()[:_MAX_BYTES], type=_Claim)
    return _Claim()


def _lapse_seconds() -> int:
    text = os.environ.get("YOLOV3_HOLD_SECONDS") or str(_LAPSE_SECONDS)
    if not (text.isdecimal() and int(text)):
        raise UserError(f"YOLOV3_HOLD_SECONDS cannot be '{text}'. Give a whole number from 1.")
    return int(text)


def _refuse_writes() -> None:
    raise UserError("Another process has taken this run over, since this one had stopped answering. Leave it to that.")


class _Lease:
    def __init__(self, path: BucketPath) -> None:
        self._path, self._holder = path, uuid.uuid4().hex
        self._seconds = _lapse_seconds()
        self.version, self.is_lost, self.ended = ABSENT, False, threading.Event()

    def take(self, wait: bool) -> bool:
        while True:
            self.version, claim = self._path.version(), _read(self._path)
            if claim.holder not in ("", self._holder) and (now := self._version_after(claim.seconds)) != self.version:
                if now != ABSENT and not wait:
                    return False
            elif self._renew():
                self._require_conditions()
                return True

    def keep(self) -> None:
        while not (self.ended.wait(self._seconds / _RENEWALS) or self.is_lost):
            with suppress(OSError, UserError):  # In an outage nobody else can take it either.
                if not self._renew():  # Our own last write may have arrived without its answer.
                    version = self._path.version()
                    self.check()
                    self.version = version

    def check(self) -> None:
        self.is_lost = self.is_lost or _read(self._path).holder != self._holder
        if self.is_lost:
            _refuse_writes()

    def _require_conditions(self) -> None:
        """Some servers that speak S3's protocol pass over them, and would let two trainers in."""
        version, self.version = self.version, ABSENT
        if self._renew():
            self._path.delete_version(self.version)
            raise UserError(f"The server of {self._path.parent} ignores conditional writes. Upgrade or change it.")
        self.version = version

    def _renew(self) -> bool:
        claim = msgspec.json.encode(_Claim(self._holder, self._seconds, time.time()))
        with suppress(Conflict):
            self.version = self._path.replace_version(self.version, claim)
            return True
        return False

    def _version_after(self, seconds: float) -> str:
        """Or as soon as it changes."""
        looks = max(2 * _RENEWALS, math.ceil(seconds))
        for look in range(looks):
            if look == looks // 3:
                logger.info(f"The holder of {self._path} is silent. Its hold lapses in {seconds * 2 / 3:.0f} s.")
            time.sleep(seconds / looks)
            if (version := self._path.version()) != self.version:
                return version
        return self.version
