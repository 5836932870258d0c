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

# A launcher names a folder here. A rank says there why it ended, so that the cause is shown once, without its
# echoes, and so that torchrun is not left to restart what a restart cannot mend.
REPORTS_VARIABLE = "YOLOV3_REPORTS_DIR"
MISTAKE_REPORT, CRASH_REPORT, STOP_REPORT = "mistake", "crash", "stop"
INTERRUPTED = 128 + signal.SIGINT


class UserError(Exception):
    """A message that names the file or key, the cause and the remedy. It is shown without a traceback."""


class LostPeer(Exception):
    """Another rank has gone. This failure is only an echo of that one."""


def missing_extra(purpose: str, extra: str) -> UserError:
    return UserError(f"{purpose} needs the {extra} extra. In the project's folder, run: pip install '.[{extra}]'")


def nearest(word: str, known: Iterable[str]) -> str:
    """The known word that is spelled most like `word`."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, and turn a user's mistake or a refusal by the system into one message."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The output's reader has gone, as `head` does.
        return 128 + signal.SIGPIPE
    except UserError as error:
        message = str(error)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        message = f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
    except LostPeer as error:
        print(f"Lost contact with another rank: {error}", file=sys.stderr)
        return 1
    except Exception:
        tell_launcher(CRASH_REPORT, traceback.format_exc())
        raise
    message = without_secrets(message)
    print(f"error: {message}", file=sys.stderr)
    tell_launcher(MISTAKE_REPORT, message)
    return 1


def tell_launcher(report: str, text: str) -> None:
    if folder := os.environ.get(REPORTS_VARIABLE):
        with contextlib.suppress(OSError):
            (draft := Path(folder, f".{os.getpid()}")).write_text(text, "utf-8", "backslashreplace")
            draft.replace(Path(folder, report))
