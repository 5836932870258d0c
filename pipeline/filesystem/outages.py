"""Telling a passing fault of storage from a mistake, and riding it out."""

import errno
import itertools
import logging
import mmap
import time
from collections.abc import Callable

from pipeline.errors import Outage

logger = logging.getLogger(__name__)


OUTAGE_MINUTES = 30.0
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ENOLCK, errno.ENOBUFS),
    *(errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ESHUTDOWN),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH),
}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10
_LONGEST_TRY_SECONDS = 180
_QUIET_SECONDS, _SECONDS_BETWEEN_WARNINGS = 3, 60

# Two times, in memory that forked dataloader workers share with their rank.
_times = memoryview(mmap.mmap(-1, 16)).cast("d")
_RIDING_OUT_UNTIL, _QUIET_UNTIL = 0, 1


def is_passing(error: BaseException) -> bool:
    return isinstance(error, Outage) or (isinstance(error, OSError) and error.errno in _PASSING)


def is_riding_out() -> bool:
    """Whether this process, or one of its dataloader workers, is waiting for storage to come back."""
    return time.monotonic() < _times[_RIDING_OUT_UNTIL]


def riding_out[Result](
    work: Callable[[], Result], place: object, minutes: float = OUTAGE_MINUTES, retries: int = 0
) -> Result:
    """Try `work` again after a passing fault: at least `retries` times, and for at least `minutes`."""
    start = time.monotonic()
    for attempt in itertools.count():
        try:
            result = work()
            break
        except OSError as error:
            if isinstance(error, Outage) or not is_passing(error):
                raise
            cause, now = error.strerror or error, time.monotonic()
        if attempt >= retries and now - start >= 60 * minutes:
            _times[_RIDING_OUT_UNTIL] = 0.0
            raise Outage(
                f"{place} could not be reached in {attempt + 1} tries over {now - start:.0f} s: {cause}. "
                "Check the address and the network, then run the same command."
            )
        _times[_RIDING_OUT_UNTIL] = now + _LONGEST_TRY_SECONDS
        if minutes and now - start >= _QUIET_SECONDS and now >= _times[_QUIET_UNTIL]:
            _times[_QUIET_UNTIL] = now + _SECONDS_BETWEEN_WARNINGS
            logger.warning(
                f"{place} has been away for {now - start:.0f} s ({cause}). Waiting up to {minutes:g} minutes."
            )
        time.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS))
    if attempt:
        _times[_RIDING_OUT_UNTIL] = 0.0
    return result
