"""Where a command's log goes: plain lines for the user from rank 0, and lines with time and rank for a node's log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from pipeline.filesystem.buckets import BucketPath
from pipeline.filesystem.folders import unique_name, written_locally
from pipeline.filesystem.urls import without_secrets
from pipeline.runtime.contract import RankSettings, own_rank

_PACKAGE = logging.getLogger("pipeline")


@contextmanager
def command_logging() -> Iterator[None]:
    settings, rank = RankSettings.current(), own_rank()
    with ExitStack() as undo:
        undo.callback(setattr, _PACKAGE, "propagate", _PACKAGE.propagate)
        undo.callback(_PACKAGE.setLevel, _PACKAGE.level)
        _PACKAGE.setLevel(logging.DEBUG)
        _PACKAGE.propagate = False  # Some libraries give the root logger a handler, which would repeat each line.
        if settings.has_node_log or rank:
            node_log = _with_time_and_rank(logging.StreamHandler())
            node_log.setLevel(logging.DEBUG if settings.has_node_log else logging.WARNING)
            undo.enter_context(logging_to(node_log))
        if rank == 0 and not settings.caller_socket:
            undo.enter_context(logging_to(_Console(settings.has_node_log)))
        yield


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    _PACKAGE.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)


@contextmanager
def logging_to_bucket(folder: BucketPath) -> Iterator[None]:
    """For a rank that has no launcher to keep its log, on a machine whose disk goes with it."""
    with written_locally(folder) as local:
        file = logging.FileHandler(local / f"{unique_name()}-rank-{own_rank()}.log", encoding="utf-8", delay=True)
        with closing(file), logging_to(_with_time_and_rank(file)):
            try:
                yield
            except Exception as error:
                _PACKAGE.debug(without_secrets(f"Ended by {type(error).__name__}: {error}"))
                raise


def _with_time_and_rank(handler: logging.Handler) -> logging.Handler:
    handler.setFormatter(logging.Formatter(f"%(asctime)s rank {own_rank()} %(levelname)s %(message)s"))
    return handler


class _Console(logging.Handler):
    """It looks its stream up for each line, since a progress bar replaces the streams while it shows."""

    def __init__(self, has_node_log: bool) -> None:
        super().__init__(logging.INFO)
        self._has_node_log = has_node_log

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print(record.getMessage())
        elif not self._has_node_log:
            print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)
        elif record.levelno == logging.WARNING:  # Of the ranks' errors, the launcher shows the first cause.
            print(f"warning: {record.getMessage()}")
