"""Kill a real job at seeded random moments, then take its storage away for a while.

It must end with the weights of an unbroken job, and with each step once.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from pipeline.data.scenes import write_scenes
from pipeline.data.sharding import shard
from pipeline.filesystem.buckets import Place
from pipeline.store.model_card import read_header
from pipeline.tracking.metrics_log import read_rows

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from servers import FileServer, serving  # noqa: E402

FAULTS = ("worker", "loader worker", "agent", "during a checkpoint", "during a model's save")
STEPS_PER_KILL, STEPS_FOR_OUTAGES, PATIENCE_SECONDS = 15, 150, 200
IO_FAULTS = 5
SETTINGS = [
    *(
        f"model.name={ROOT / 'tests/micro.cfg'}",
        "model.size=64",
        "train.batch_size=4",
        "train.device=cpu",
        "data.workers=1",
        "run.restarts=1000",
    ),
    *("checkpoint.every_steps=3", "eval.every_steps=4", "tracking.every_steps=1", "tracking.mode=disabled"),
]


def start(shards: str, run: Path, ranks: int, steps: int, *more: str) -> psutil.Popen:
    """Evaluation is left out, as a batch job leaves it."""
    launcher = [sys.executable, "-m", "pipeline", "run", "quick", "--batch-job", f"--nodes={ranks}"]
    settings = [f"data.source={shards}", f"run.dir={run}", *SETTINGS, f"train.steps={steps}", *more]
    flaky_disk = os.environ | {"PYTHONPATH": str(ROOT / "tests/flaky_disk"), "FLAKY_DISK": str(run)}
    with run.with_suffix(".log").open("w") as log:
        return psutil.Popen([*launcher, *settings], stdout=log, stderr=log, env=flaky_disk)


def wait_on(job: psutil.Popen, run: Path, fault: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The job ended or hung before the fault '{fault}':\n{run.with_suffix('.log').read_text()}")
        time.sleep(0.0005)


def take_storage_away(job: psutil.Popen, run: Path, server: FileServer, seconds: float, rng: random.Random) -> None:
    def let_it_train(fault: str) -> int:
        wanted = len(read_rows(run / "metrics.jsonl")) + rng.randint(3, 8)
        wait_on(job, run, fault, lambda: len(read_rows(run / "metrics.jsonl")) >= wanted)
        return wanted

    step, server.is_away = let_it_train("shard server"), True
    time.sleep(seconds)
    server.is_away = False
    print(f"  no shard server for {seconds:g} s, from step {step} to {len(read_rows(run / 'metrics.jsonl'))}")
    for _ in range(IO_FAULTS):
        step = let_it_train("I/O errors")
        (run / "away").touch()
        time.sleep(away := rng.uniform(0.5, 2))
        (run / "away").unlink()
        print(f"  I/O errors in the run folder for {away:.1f} s, at step {step}", flush=True)


def choose_victim(
    job: psutil.Popen, wait_for: Callable, fault: str, ranks: int, rng: random.Random, spent: set[psutil.Process]
) -> psutil.Process:
    """Once the job has started again."""

    def new_loaders() -> list[psutil.Process]:
        time.sleep(0.1)
        generation = [job]
        for _ in ("node", "agent", "worker"):
            generation = [child for parent in generation for child in children(parent)]
        return [loader for worker in generation if worker not in spent for loader in children(worker)]

    wait_for(lambda: len(new_loaders()) == ranks)
    loader = rng.choice(loaders := new_loaders())
    spent.update(loader.parent() for loader in loaders)
    if fault == "during a model's save":
        return next(loader.parent() for loader in loaders if loader.parent().environ()["RANK"] == "0")
    return {"loader worker": loader, "agent": loader.parent().parent()}.get(fault, loader.parent())


def strike(
    job: psutil.Popen, run: Path, fault: str, ranks: int, rng: random.Random, spent: set[psutil.Process]
) -> None:
    wait_for = partial(wait_on, job, run, fault)
    victim, appeared = choose_victim(job, wait_for, fault, ranks, rng, spent), time.time()
    if fault.startswith("during") or rng.random() < 0.8:  # The rest fall while the job is loading its checkpoint.
        wait_for(lambda: any(path.stat().st_mtime > appeared and read_rows(path) for path in run.glob("metrics.jsonl")))
        wanted = len(read_rows(run / "metrics.jsonl")) + rng.randint(1, 6)
        wait_for(lambda: len(read_rows(run / "metrics.jsonl")) >= wanted)
    if fault == "during a checkpoint":
        wait_for(lambda: any(run.glob("checkpoints/.partial-step-*")))
    if fault == "during a model's save":
        wait_for(lambda: any(run.glob("models/.partial-*")))
    time.sleep(rng.uniform(0, 0.001 if fault.startswith("during") else 0.1))
    victim.kill()
    drafts = len(list(run.glob("*/.partial-*")))
    print(f"  {fault}, at step {len(read_rows(run / 'metrics.jsonl'))}, leaving {drafts} half written", flush=True)


def children(parent: psutil.Process) -> list[psutil.Process]:
    try:
        return [child for child in parent.children() if "python" in child.name() or child.name().startswith("pt_")]
    except psutil.NoSuchProcess:
        return []


def drill(scratch: Path, ranks: int, kills: int, outage_seconds: float, rng: random.Random) -> bool:
    unbroken, broken = scratch / f"unbroken-{ranks}", scratch / f"broken-{ranks}"
    steps, rarely = STEPS_PER_KILL * kills + STEPS_FOR_OUTAGES, ("checkpoint.every_steps=1000", "eval.every_steps=0")
    with serving(server := FileServer(scratch / "shards")) as url:
        statuses = [start(url, unbroken, ranks, steps, *rarely).wait()]
        job, spent = start(url, broken, ranks, steps), set()
        try:
            for fault in rng.sample((FAULTS * kills)[:kills], kills):
                strike(job, broken, fault, ranks, rng, spent)
            take_storage_away(job, broken, server, outage_seconds, rng)
            statuses.append(job.wait())
        finally:
            if job.poll() is None:
                job.kill()
    return verdict(unbroken, broken, ranks, kills, steps) and not any(statuses)


def verdict(unbroken: Path, broken: Place, ranks: int, kills: int, steps: int) -> bool:
    weights = {read_header(run / "models/last.safetensors").sha256 for run in (unbroken, broken)}
    once = [row["step"] for row in read_rows(broken / "metrics.jsonl")] == list(range(1, steps + 1))
    finding = f"{'the same' if len(weights) == 1 else 'OTHER'} weights, and {'each' if once else 'NOT each'} step once"
    print(f"{kills} kills on {ranks} ranks: {finding}")
    return len(weights) == 1 and once


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25, help="for each world size")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--outage", type=float, default=60, help="seconds without the shard server, or the bucket")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true", help="keep the run in an S3 server on loopback")
    arguments = parser.parse_args()
    if arguments.bucket:
        from bucket_drill import drill
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "scenes"), {"train": 61, "val": 4})
        shard(Path(folder, "scenes"), str(Path(folder, "shards")))
        draws = random.Random(arguments.seed)
        passed = [drill(Path(folder), ranks, arguments.kills, arguments.outage, draws) for ranks in arguments.ranks]
    sys.exit(not all(passed))
