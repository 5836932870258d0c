"""Turning a stuck rank into a message and an exit, from which torchrun can restart."""

import faulthandler
import logging
import os
import threading
from collections.abc import Callable

from pipeline.filesystem.outages import is_riding_out
from pipeline.runtime.contract import Report

logger = logging.getLogger(__name__)


class Watchdog:
    def __init__(self, timeout_seconds: int, step: int, before_exit: Callable[[], None] = lambda: None) -> None:
        self._timeout_seconds, self._step, self._idle_seconds = timeout_seconds, step, 0
        self._before_exit = before_exit
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def step_done(self, step: int) -> None:
        self._step, self._idle_seconds = step, 0

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        # Ticks are counted, not the clock, so that a job which a scheduler suspended wakes up unharmed.
        while not self._closed.wait(1):
            self._idle_seconds = 0 if is_riding_out() else self._idle_seconds + 1
            if self._idle_seconds > self._timeout_seconds:
                message = (
                    f"No step has finished in the {self._timeout_seconds} s since step {self._step}: a rank or its "
                    "storage is stuck. Each log shows where its ranks were. If a step can take that long, raise "
                    "run.timeout_seconds."
                )
                faulthandler.dump_traceback()
                logger.error(message)
                Report("crash", message).leave_for_node()
                self._before_exit()
                os._exit(1)
