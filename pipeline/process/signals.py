"""Being asked to stop, and never outliving those who started us."""

import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.runtime.contract import STOP_SIGNALS, RankSettings, Report

_ECHO_SECONDS = 1  # A wrapper such as `sudo` may pass on a Ctrl-C that we have had already.


class StopRequest(threading.Event):
    cancelled_at: float | None = None  # when SIGINT came, which is from a person and not from a scheduler


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Within the block a stop signal only sets the event, so that the loop can save. A second Ctrl-C does not wait."""
    requested = StopRequest()

    def request(number: int, _frame: object) -> None:
        requested.set()
        if number != signal.SIGTERM:  # That one is also how torchrun regroups its workers.
            Report("cancel" if number == signal.SIGINT else "stop").leave_for_node()
        if number == signal.SIGINT and requested.cancelled_at is None:
            requested.cancelled_at = time.monotonic()
            with suppress(OSError):  # Not through logging, whose stream the signal may have interrupted.
                os.write(2, b"\nStopping after a checkpoint. Press Ctrl-C again to quit without one.\n")
        elif number == signal.SIGINT and time.monotonic() - (requested.cancelled_at or 0) > _ECHO_SECONDS:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, request) for number in STOP_SIGNALS}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_with_parents() -> None:
    """torchrun gives each worker a session of its own, so nothing else would end one whose agent was killed."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    agent, lifeline = os.getppid(), [0] if RankSettings.current().reports_dir else []

    def watch() -> None:
        while os.getppid() == agent:
            if select.select(lifeline, [], [], 0.5)[0]:
                with suppress(ProcessLookupError):
                    os.kill(agent, signal.SIGKILL)  # It would start us again, for nobody.
                break
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
