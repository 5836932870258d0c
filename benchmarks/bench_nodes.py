"""Two one-core nodes against one, and the time from a killed worker to the next step."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pipeline.tracking.metrics_log import read_rows
from timing import shards_of, workplace

STEPS, CORES = 7, sorted(os.sched_getaffinity(0))


def measure(nodes: int, batch: int, then_kill: bool = False) -> float:
    folder = scratch / f"nodes-{nodes}-{batch}"
    launcher = [sys.executable, Path(__file__).parent.parent / "launch/train.py", f"--nodes={nodes}", "--gpus=0"]
    settings = [f"--data={shards}", f"--run={folder}", f"train.batch_size={batch}", "tracking.every_steps=1"]
    os.sched_setaffinity(0, CORES[:nodes])
    with psutil.Popen(
        [*launcher, *settings, "checkpoint.every_steps=5", "tracking.mode=disabled"], stdout=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stdout if line.startswith(f"step {STEPS}/"))
        rate = statistics.median(row["images_per_second"] for row in read_rows(folder / "metrics.jsonl")[1:5])
        if then_kill:
            job.children()[1].children()[0].children()[0].kill()
            start = time.perf_counter()
            next(line for line in job.stdout if line.startswith("Resuming"))
            next(line for line in job.stdout if line.startswith("step "))
            print(f"from a killed worker to the first step after it: {time.perf_counter() - start:.1f} s")
        job.terminate()
        job.communicate()
    return rate


dataset, scratch = workplace()
shards = shards_of(dataset, scratch)
for batch in (8, 64):
    one, two = measure(1, batch), measure(2, batch, then_kill=batch == 8)
    print(f"batch {batch}: one node {one:.1f}, two nodes {two:.1f} images/s, {two / one:.2f}x")
