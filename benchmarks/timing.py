"""What the benchmarks share."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

YOLOV3 = [sys.executable, "-m", "pipeline"]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the most."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(slow: Sequence[float], fast: Sequence[float]) -> str:
    """Round by round, since the two sides take turns and a busy machine slows both."""
    return spread([theirs / ours for theirs, ours in zip(slow, fast, strict=True)]) + "x"


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def peak_megabytes(*command: object) -> float:
    """The largest resident size of a command. A go-between starts it, as a child inherits its parent's peak."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(run(sys.executable, "-c", measure, *command)) * 1024 / 1e6


def shards_of(dataset: Path, scratch: Path) -> Path:
    run(*YOLOV3, "shard", dataset, scratch / "shards")
    return scratch / "shards"


class Side(subprocess.Popen):
    """A process that does its work once for each line that it reads, and answers with the seconds that it took."""

    def __init__(self, *command: object) -> None:
        super().__init__(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def time_once(self, request: str) -> float:
        print(request, file=self.stdin, flush=True)
        return float(self.stdout.readline())


def take_turns(*sides: Side, rounds: int, warm_up: int, request: str = "") -> list[tuple[float, ...]]:
    timings = [[side.time_once(request) for side in sides] for _ in range(warm_up + rounds)]
    return list(zip(*timings[warm_up:], strict=True))
