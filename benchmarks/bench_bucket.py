"""Training YOLOv3 with a checkpoint each minute, on a disk and in S3 with 50 ms on each request. And filling the cache.

The trainer has one core, and the S3 server has the others, as if it were another machine.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from pipeline.data.cache import ChunkCache
from timing import YOLOV3, seconds, shards_of, workplace

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from object_stores import s3_environment, s3_server

SECONDS = 120  # two checkpoints, from the moment at which the first begins


def steps_per_second(run_dir: str) -> float:
    """Also prints it as a share of the run's own median speed, which the machine's drift moves less."""
    settings = ["model.name=yolov3", "model.size=96", "train.batch_size=2", "train.steps=1000000", "train.device=cpu"]
    settings += ["checkpoint.every_minutes=1", "checkpoint.every_steps=1000000", "tracking.every_steps=5"]
    command = ["taskset", "-c", str(first_core), *YOLOV3, "train", "quick", f"data.source={shards}", *settings]
    moments = []
    with subprocess.Popen(
        [*command, f"run.dir={run_dir}", "tracking.mode=offline"], stdout=subprocess.PIPE, text=True
    ) as trainer:
        for line in (line for line in trainer.stdout if line.startswith("step ")):
            moments.append((time.monotonic(), int(line.split()[1].partition("/")[0].replace(",", ""))))
            if moments[-1][0] - moments[0][0] > 45 + SECONDS:
                break
        trainer.kill()
    (start, first), (end, last) = next(moment for moment in moments if moment[0] > moments[0][0] + 45), moments[-1]
    rate = (last - first) / (end - start)
    usual = statistics.median((b - a) / (t - s) for (s, a), (t, b) in itertools.pairwise(moments))
    print(f"{run_dir}: {rate:.3f} steps/s, which is {rate / usual:.1%} of its median", flush=True)
    return rate


def fill(chunks: int) -> float:
    cache = ChunkCache(scratch / f"cache-{chunks}", 10**12, frozenset())
    return seconds(lambda: [cache._store(cache.folder / f"{'0' * 64}-{n}.chunk", bytes(4096)) for n in range(chunks)])


dataset, scratch = workplace()
shards, (first_core, *other_cores) = shards_of(dataset, scratch), sorted(os.sched_getaffinity(0))
for chunks in (100, 1000, 10_000):
    print(f"Filling the cache with {chunks:,} chunks of 4 kB: {1000 * fill(chunks) / chunks:.2f} ms for each")
os.sched_setaffinity(0, other_cores)
local = steps_per_second(str(scratch / "local-run"))
with s3_server(delay=0.05) as s3:
    os.environ.update(s3_environment(s3.endpoint))
    remote = steps_per_second(f"{s3.bucket}/run")
    saved = sum(path.endswith("checkpoint.json") for path in s3.uploads)
print(f"Steps/s: {local:.3f} on a disk, and {remote:.3f} in S3 with {saved} checkpoints, which is {remote / local:.1%}")
