"""Being asked to stop, and never outliving those who started us."""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A launcher sets this and holds our standard input open, so that its end is seen even when it was killed.
LIFELINE_VARIABLE = "YOLOV3_LIFELINE"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Within the block a stop signal only sets the event, so that the loop can finish its step and save."""
    requested = threading.Event()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in _STOP_SIGNALS}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_with_parents() -> None:
    """torchrun gives each worker a session of its own, so nothing else would end one whose agent was killed."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    agent, lifeline = os.getppid(), [0] if LIFELINE_VARIABLE in os.environ else []

    def watch() -> None:
        while os.getppid() == agent and not select.select(lifeline, [], [], 0.5)[0]:
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
