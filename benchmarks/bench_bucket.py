"""Training YOLOv3 with a checkpoint each minute, on a disk and in S3 with 50 ms on each request. And filling the cache.

The two trainers take turns of a few seconds on one core, so that a machine whose speed drifts slows both alike.
The S3 server has the other cores, as if it were another machine.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from pipeline.data.cache import ChunkCache
from timing import YOLOV3, seconds, shards_of, spread, workplace

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from object_stores import s3_environment, s3_server

PERIOD_SECONDS = 120  # between checkpoints, which gives each side a minute
PERIODS = 4


class PausedTrainer(subprocess.Popen):
    def __init__(self, run_dir: str) -> None:
        settings = ["model.name=yolov3", "model.size=96", "train.batch_size=2", "train.steps=1000000"]
        settings += [f"checkpoint.every_minutes={PERIOD_SECONDS / 60}", "checkpoint.every_steps=1000000"]
        settings += ["train.device=cpu", "tracking.every_steps=2", "tracking.mode=offline", f"run.dir={run_dir}"]
        command = ["taskset", "-c", str(first_core), *YOLOV3, "train", "quick", f"data.source={shards}", *settings]
        super().__init__(command, stdout=subprocess.PIPE, text=True, process_group=0)
        self.time_turn()

    def time_turn(self) -> float:
        """Up to its next row of metrics."""
        os.killpg(self.pid, signal.SIGCONT)
        taken = seconds(lambda: next(line for line in self.stdout if line.startswith("step ")))
        os.killpg(self.pid, signal.SIGSTOP)
        return taken

    def __exit__(self, *failure: object) -> None:
        os.killpg(self.pid, signal.SIGKILL)
        super().__exit__(*failure)


def time_period(sides: list[PausedTrainer], length: float) -> list[float]:
    """The seconds that each side takes for the same number of steps."""
    end, turns = time.monotonic() + length, []
    while time.monotonic() < end:
        turns.append([side.time_turn() for side in sides])
    return [sum(side) for side in zip(*turns, strict=True)]


def fill(chunks: int) -> float:
    cache = ChunkCache(scratch / f"cache-{chunks}", 10**12, frozenset())
    return seconds(lambda: [cache._store(cache.folder / f"{'0' * 64}-{n}.chunk", bytes(4096)) for n in range(chunks)])


dataset, scratch = workplace()
shards, (first_core, *other_cores) = shards_of(dataset, scratch), sorted(os.sched_getaffinity(0))
for chunks in (100, 1000, 10_000):
    print(f"Filling the cache with {chunks:,} chunks of 4 kB: {1000 * fill(chunks) / chunks:.2f} ms for each")
os.sched_setaffinity(0, other_cores)
with s3_server(delay=0.05) as s3:
    os.environ.update(s3_environment(s3.endpoint))
    with PausedTrainer(str(scratch / "local-run")) as local, PausedTrainer(f"{s3.bucket}/run") as remote:
        time_period([local, remote], PERIOD_SECONDS / 2)  # Each checkpoint then begins in the middle of a period.
        periods = [time_period([local, remote], PERIOD_SECONDS) for _ in range(PERIODS)]
    saved = sum(path.endswith("checkpoint.json") for path in s3.uploads)
kept = spread([100 * on_disk / in_s3 for on_disk, in_s3 in periods], 1)
print(f"In S3, with {saved} checkpoints, training keeps {kept} percent of its speed on a disk")
