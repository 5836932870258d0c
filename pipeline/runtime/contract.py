"""The contract between a launcher, its nodes and their ranks. It imports nothing heavy, so a node starts at once.

    launcher  --Orders, on standard input-->  node  --RankSettings, in the environment-->  rank
    launcher  <--exit status and a Report--   node  <--a Report, as a file--               rank

The launcher keeps the node's standard input open, and the node keeps its ranks' open. The end of the input means
"stop". Unlike a signal it crosses ssh and srun, and it also comes when the sender is killed.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Literal

import msgspec

from pipeline.errors import UserError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
GRACE_SECONDS = 120  # for finishing a step and saving
# A node's exit statuses beside 0. After any other, it is worth starting the node again.
MISTAKE, GAVE_UP, INTERRUPTED = 1, 3, 128 + signal.SIGINT

# -P, so that a pipeline.py in the user's folder cannot take the place of this package.
YOLOV3 = [sys.executable, "-P", "-m", "pipeline"]

CONNECTED_FILE = "connected"  # The doctor's ranks leave it in their run folder, once they have reached each other.

_SETTINGS_VARIABLE = "YOLOV3_RANK_SETTINGS"
_REPORT_MARK = "yolov3-report: "

Ending = Literal["finished", "stopped", "cancelled"]
RankWork = Literal["train", "examine"]  # the command that each rank runs
ReportKind = Literal["mistake", "crash", "killed", "stop", "cancel"]  # A person cancels, and a scheduler stops.


class NodeCount(msgspec.Struct, frozen=True):
    least: int
    most: int

    @classmethod
    def parse(cls, text: str) -> "NodeCount":
        numbers = [int(part) if part.isdecimal() else 0 for part in text.split(":")]
        if len(numbers) > 2 or not 1 <= numbers[0] <= numbers[-1]:
            raise UserError(f"The count of nodes cannot be '{text}'. Give a number from 1, or a range such as 2:4.")
        return cls(numbers[0], numbers[-1])


class RankSettings(msgspec.Struct, frozen=True):
    """All are empty in a process that no node started."""

    node_name: str = ""  # for messages
    cores: int | None = None  # of each rank, when several nodes share one machine
    has_gpu: bool = False  # The rank was started for a GPU, and must not fall back to the CPU.
    has_node_log: bool = False  # Standard error goes to a file that the user is not watching.
    caller_socket: str = ""  # where `pipeline.train` waits for rank 0's rows
    reports_dir: str = ""
    store_dir: str = ""  # Local ranks meet through a file here, so that no port is opened to others.

    @classmethod
    def current(cls) -> "RankSettings":
        return msgspec.json.decode(os.environ.get(_SETTINGS_VARIABLE, "{}"), type=cls)

    def as_variables(self) -> dict[str, str]:
        return {_SETTINGS_VARIABLE: msgspec.json.encode(self).decode()}


class Orders(msgspec.Struct, frozen=True):
    """They go over standard input, where no other user and no shell sees them."""

    arguments: list[str]  # the recipe and the overrides
    nodes: NodeCount
    endpoint: str  # host:port, or a folder when all the nodes are on one machine
    hosts_endpoint: bool
    peer: str  # another node's address; the interface that reaches it carries the job
    gpus: int | None  # by default all that are visible
    folder: str = "."
    variables: dict[str, str] = {}
    rank_settings: RankSettings = RankSettings()
    work: RankWork = "train"


class Report(msgspec.Struct, frozen=True):
    """Why a rank ended. With it the cause is shown once, and a job is not restarted for what a restart cannot mend."""

    kind: ReportKind
    text: str = ""

    def leave_for_node(self) -> None:
        if folder := RankSettings.current().reports_dir:
            with contextlib.suppress(OSError):
                (draft := Path(folder, f".{os.getpid()}")).write_text(self.text, "utf-8", "backslashreplace")
                draft.replace(Path(folder, self.kind))

    @classmethod
    def left_in(cls, folder: str, *kinds: ReportKind) -> "Report | None":
        """That of the first kind that is there."""
        found = (cls(kind, path.read_text("utf-8")) for kind in kinds if (path := Path(folder, kind)).exists())
        return next(found, None)

    def send_to_launcher(self) -> None:
        """As a line of standard error, which reaches the launcher even from a node that cannot see the run folder."""
        print(_REPORT_MARK + msgspec.json.encode(self).decode(), file=sys.stderr)

    @classmethod
    def last_in(cls, node_log: str) -> "Report | None":
        _, marked, rest = node_log.rpartition(_REPORT_MARK)
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(rest.partition("\n")[0], type=cls) if marked else None
        return None


def own_rank() -> int:
    """As torchrun gives it."""
    return int(os.environ.get("RANK", "0")) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def import_path_variable() -> dict[str, str]:
    """With it, another Python process finds the modules that this one finds, the user's own among them."""
    return {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
