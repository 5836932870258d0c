"""From the library's exceptions to one message and an exit status."""

import logging
import signal
import traceback
from collections.abc import Callable

from pipeline.errors import LostPeer, Outage, TrainingFailed, UserError
from pipeline.filesystem.outages import is_passing
from pipeline.filesystem.urls import without_secrets
from pipeline.runtime.contract import INTERRUPTED, MISTAKE, Report

logger = logging.getLogger(__name__)


def exit_status(command: Callable[[], int | None]) -> int:
    """Only a fault of our own keeps its traceback."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The output's reader has gone, as `head` does.
        return 128 + signal.SIGPIPE
    except (UserError, TrainingFailed, OSError) as error:
        logger.error(message := as_message(error))
        Report("crash" if is_passing(error) else "mistake", message).leave_for_node()
        return MISTAKE
    except LostPeer as error:
        logger.error(f"Lost contact with another rank: {error}")
        return 1
    except Exception:
        Report("crash", traceback.format_exc()).leave_for_node()
        raise


def as_message(error: Exception) -> str:
    if not isinstance(error, OSError) or isinstance(error, Outage):
        return without_secrets(str(error))
    where = f"{error.filename}: " if error.filename else ""
    suspect = "the disk or the file server" if is_passing(error) else "the path, its permissions and the free space"
    return without_secrets(f"{where}{error.strerror or error}. Check {suspect}.")
