"""Being asked to stop, and never outliving those who started us."""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.runtime.contract import STOP_SIGNALS, RankSettings, Report


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Within the block a stop signal only sets the event, so that the loop can finish its step and save."""
    requested = threading.Event()

    def request(number: int, _frame: object) -> None:
        requested.set()
        if number != signal.SIGTERM:  # That one is also how torchrun regroups its workers.
            Report("stop").leave_for_node()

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
