"""`fault_drill` for a run folder in S3: kills, some of them during uploads, and then a bucket that stops answering.

It must end with the weights of an unbroken local job, with each step once, and with nothing left over.
"""

import os
import random
import time
from functools import partial
from pathlib import Path

import psutil

from fault_drill import FAULTS, STEPS_FOR_OUTAGES, choose_victim, start, verdict, wait_on
from object_stores import S3Server, s3_environment, s3_server
from pipeline.filesystem import remote
from pipeline.filesystem.buckets import place

STEPS_PER_KILL = 18
_UPLOADS = {"during a checkpoint": "/rank-", "during a model's save": "/models/"}


def strike(job: psutil.Popen, log: Path, s3: S3Server, fault: str, ranks: int, rng: random.Random, spent: set) -> None:
    def wait_for_uploads(part: str, count: int) -> None:
        seen = len(s3.uploads)
        wait_on(job, log, fault, lambda: sum(part in path for path in s3.uploads[seen:]) >= count)

    victim = choose_victim(job, partial(wait_on, job, log, fault), fault, ranks, rng, spent)
    if fault in _UPLOADS or rng.random() < 0.8:  # The rest fall while the job is loading its checkpoint.
        wait_for_uploads("checkpoint.json", rng.randint(1, 2))
    if fault in _UPLOADS:
        wait_for_uploads(_UPLOADS[fault], 1)
    time.sleep(rng.uniform(0, 0.001 if fault in _UPLOADS else 0.1))
    victim.kill()


def drill(scratch: Path, ranks: int, kills: int, outage_seconds: float, rng: random.Random) -> bool:
    shards, unbroken, log = str(scratch / "shards"), scratch / f"unbroken-{ranks}", scratch / f"broken-{ranks}"
    steps, spent, counts = STEPS_PER_KILL * kills + STEPS_FOR_OUTAGES, set(), []
    statuses = [start(shards, unbroken, ranks, steps, "checkpoint.every_steps=1000", "eval.every_steps=0").wait()]
    with s3_server() as s3:
        os.environ.update(s3_environment(s3.endpoint), YOLOV3_HOLD_SECONDS="2", XDG_CACHE_HOME=str(scratch))
        remote._file_system.cache_clear()
        run = place(f"{s3.bucket}/run")
        job = start(shards, log, ranks, steps, f"run.dir={run}")
        try:
            for fault in rng.sample((FAULTS * kills)[:kills], kills):
                strike(job, log, s3, fault, ranks, rng, spent)
                counts.append(len((run / "checkpoints").files()))
                print(f"  {fault}, leaving {counts[-1]} files of checkpoints", flush=True)
            seen = len(s3.uploads)
            wait_on(job, log, "outage", lambda: sum("checkpoint.json" in path for path in s3.uploads[seen:]) > 2)
            s3.is_away = True
            time.sleep(outage_seconds)
            s3.is_away = False
            print(f"  no bucket for {outage_seconds:g} s")
            statuses.append(job.wait())
        finally:
            if job.poll() is None:
                job.kill()
        left = len((run / "checkpoints").files()) - (ranks + 1)
        print(f"  at most {max(counts)} files of checkpoints, and {left} left over at the end")
        return verdict(unbroken, run, ranks, kills, steps) and not any(statuses) and not left
