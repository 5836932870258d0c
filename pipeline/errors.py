"""Failures that a user can put right, and how they reach the user."""

import contextlib
import difflib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.urls import without_secrets

# A launcher names a folder here. The first rank to fail leaves its message there, to be shown once, without the
# echoes of the ranks that fail because it has gone.
REPORTS_VARIABLE = "YOLOV3_REPORTS_DIR"
MISTAKE_REPORT, CRASH_REPORT = "mistake", "crash"
INTERRUPTED = 128 + signal.SIGINT


class UserError(Exception):
    """A message that names the file or key, the cause and the remedy. It is shown without a traceback."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known word that is spelled most like `word`."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, and turn a user's mistake or a refusal by the system into one message."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except UserError as error:
        message = str(error)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        message = f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
    except Exception:
        _tell_launcher(CRASH_REPORT, traceback.format_exc())
        raise
    message = without_secrets(message)
    print(f"error: {message}", file=sys.stderr)
    _tell_launcher(MISTAKE_REPORT, message)
    return 1


def _tell_launcher(report: str, text: str) -> None:
    if folder := os.environ.get(REPORTS_VARIABLE):
        with contextlib.suppress(OSError), Path(folder, report).open("x") as first:
            first.write(text)
