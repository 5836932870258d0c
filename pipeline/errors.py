"""Failures that a user can put right, and how they reach the user."""

import contextlib
import difflib
import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

# A launcher names a file here. The first rank to fail writes its message there, and the launcher shows it once.
ERROR_FILE_VARIABLE = "YOLOV3_ERROR_FILE"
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
    print(f"error: {message}", file=sys.stderr)
    if error_file := os.environ.get(ERROR_FILE_VARIABLE):
        with contextlib.suppress(OSError), Path(error_file).open("x") as first_error:
            first_error.write(message)
    return 1
