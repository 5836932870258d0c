"""Two one-core nodes against one, and the time from a killed worker to the next step.

Two unrelated one-core jobs at once show the most that this machine's cores can give.
"""

import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from pipeline.tracking.metrics_log import read_rows
from timing import YOLOV3, shards_of, workplace

STEPS, CORES = 7, sorted(os.sched_getaffinity(0))
CASES = {
    "finetune, batch 8": ["finetune"],
    "quick, batch 8": ["quick"],
    "quick, batch 64": ["quick", "train.batch_size=64", "train.micro_batch_size=8"],
    "coco at 320, batch 16": ["coco", "model.size=320", "augment.multi_scale=[]", "train.batch_size=16"],
}


def measure(cores: list[int], case: list[str], then_kill: bool = False) -> float:
    nodes, folder = len(cores), Path(tempfile.mkdtemp(dir=scratch), "run")
    launcher = [*YOLOV3, "run", f"--nodes={nodes}", "--gpus=0"]
    settings = [*case, f"data.source={shards}", f"run.dir={folder}", "tracking.every_steps=1"]
    os.sched_setaffinity(0, cores)  # for this thread and what it starts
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
for name, case in CASES.items():
    one, two = measure(CORES[:1], case), measure(CORES[:2], case, then_kill=case == ["quick"])
    with ThreadPoolExecutor(2) as threads:
        apart = sum(threads.map(measure, [CORES[:1], CORES[1:2]], [case] * 2))
    print(f"{name}: one node {one:.1f}, two nodes {two:.1f} images/s, {two / one:.2f}x", end="; ")
    print(f"two unrelated jobs {apart / one:.2f}x")
