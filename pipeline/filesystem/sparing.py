"""Reads and writes that are only for show, on storage of any speed."""

import time
from collections.abc import Callable

_SHARE_OF_THE_TIME, _LONGEST_GAP_SECONDS = 0.01, 300


class Sparing:
    """Passes over calls that come so soon that they would take more than a hundredth of the time."""

    def __init__(self) -> None:
        self._next_at = 0.0

    def call(self, work: Callable[[], object]) -> None:
        if (start := time.monotonic()) >= self._next_at:
            try:
                work()
            finally:
                self._next_at = start + min((time.monotonic() - start) / _SHARE_OF_THE_TIME, _LONGEST_GAP_SECONDS)
