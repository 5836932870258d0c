"""The link between rank 0 and a Python caller: rows of metrics and log records go up, and "stop" comes down.

Training runs in worker processes even for one node. That keeps its signal handlers, seeds, locks and W&B run out of the
caller's process, and lets an interrupted notebook cell save before it ends.
"""

import logging
import socket
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, wait
from typing import Any

import msgspec

from pipeline.launch.hosts import Cluster
from pipeline.launch.job import Job
from pipeline.tracking import progress
from pipeline.tracking.metrics_log import Row

_STOP, _GO_ON = b"stop", b"go on"


class _LogRecord(msgspec.Struct, tag=True):
    logger: str
    level: int
    message: str


class _Metrics(msgspec.Struct, tag=True):
    row: dict[str, int | float]


class CallerLink(logging.Handler):
    """Rank 0's end."""

    def __init__(self, address: str) -> None:
        super().__init__(logging.INFO)
        self._connection, self._sending = Client(address, "AF_UNIX"), threading.Lock()

    def on_step(self, row: Row) -> bool:
        """Waits for the answer, so that a stop falls on this very step. A caller that has gone also means stop."""
        try:
            self._send(_Metrics(row))
            return self._connection.recv_bytes() == _STOP
        except (OSError, EOFError):
            return True

    def emit(self, record: logging.LogRecord) -> None:
        # The caller shows the progress itself, and gets an error as an exception.
        if record.name != progress.logger.name and record.levelno < logging.ERROR:
            with suppress(OSError):
                self._send(_LogRecord(record.name, record.levelno, record.getMessage()))

    def _send(self, message: _LogRecord | _Metrics) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(message))


def run_for_caller(job: Job, cluster: Cluster, on_step: Callable[[Row], bool]) -> bool:
    """Gives whether the job finished, or stopped because `on_step` said so. That is called in this thread.

    Any exception here, KeyboardInterrupt too, first lets the job save and end.
    """
    stop = threading.Event()
    with (
        tempfile.TemporaryDirectory(prefix="yolov3-") as private,
        ThreadPoolExecutor(1, "launcher") as thread,
        socket.socket(socket.AF_UNIX) as server,
    ):
        server.bind(address := f"{private}/caller")
        server.listen()
        try:
            finished = thread.submit(job.run, cluster, stop, address)
            _serve(server, finished, on_step, stop)
            return finished.result() == "finished" or stop.is_set()
        finally:
            stop.set()


def _serve(server: socket.socket, finished: Future, on_step: Callable[[Row], bool], stop: threading.Event) -> None:
    """Rank 0 connects again after each restart."""
    sources: list[Any] = [server]
    with ExitStack() as connections:
        while (ready := wait(sources, 0.05)) or not finished.done():
            for source in ready:
                if source is server:
                    sources.append(connections.enter_context(Connection(server.accept()[0].detach())))
                elif not _answer(source, on_step, stop):
                    sources.remove(source)


def _answer(rank_zero: Any, on_step: Callable[[Row], bool], stop: threading.Event) -> bool:
    """Deal with one message. Gives False once the sender has gone."""
    try:
        message = msgspec.msgpack.decode(rank_zero.recv_bytes(), type=_LogRecord | _Metrics)
    except (OSError, EOFError):
        return False
    if isinstance(message, _LogRecord):
        logging.getLogger(message.logger).log(message.level, message.message)
        return True
    if on_step(message.row):
        stop.set()
    with suppress(OSError):
        rank_zero.send_bytes(_STOP if stop.is_set() else _GO_ON)
    return True
