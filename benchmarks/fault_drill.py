"""Kill a real job at seeded random moments. It must end with the weights of an unbroken one, and each step once."""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from pipeline.data.scenes import write_scenes
from pipeline.store.model_card import read_header
from pipeline.tracking.metrics_log import read_rows

ROOT = Path(__file__).parent.parent
FAULTS = ("worker", "loader worker", "agent", "during a checkpoint", "during a model's save")
STEPS_PER_KILL, PATIENCE_SECONDS = 40, 200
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


def start(scratch: Path, run: Path, ranks: int, steps: int, *more: str) -> psutil.Popen:
    """Evaluation is left out, as a batch job leaves it."""
    launcher = [sys.executable, "-m", "pipeline", "run", "quick", "--batch-job", f"--nodes={ranks}"]
    folders = [f"data.source={scratch / 'scenes'}", f"run.dir={run}", f"data.shards_dir={scratch}"]
    with run.with_suffix(".log").open("w") as log:
        return psutil.Popen([*launcher, *folders, *SETTINGS, f"train.steps={steps}", *more], stdout=log, stderr=log)


def strike(
    job: psutil.Popen, run: Path, fault: str, ranks: int, rng: random.Random, spent: set[psutil.Process]
) -> None:
    def wait_for(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if job.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The job ended or hung before the fault '{fault}':\n{run.with_suffix('.log').read_text()}")
            time.sleep(0.0005)

    def new_loaders() -> list[psutil.Process]:
        time.sleep(0.1)
        generation = [job]
        for _ in ("node", "agent", "worker"):
            generation = [child for parent in generation for child in children(parent)]
        return [loader for worker in generation if worker not in spent for loader in children(worker)]

    wait_for(lambda: len(new_loaders()) == ranks)
    loaders, appeared = new_loaders(), time.time()
    loader = rng.choice(loaders)
    victim = {"loader worker": loader, "agent": loader.parent().parent()}.get(fault, loader.parent())
    spent.update(loader.parent() for loader in loaders)
    if fault.startswith("during") or rng.random() < 0.8:  # The rest fall while the job is loading its checkpoint.
        wait_for(lambda: any(path.stat().st_mtime > appeared and read_rows(path) for path in run.glob("metrics.jsonl")))
        wanted = len(read_rows(run / "metrics.jsonl")) + rng.randint(1, 6)
        wait_for(lambda: len(read_rows(run / "metrics.jsonl")) >= wanted)
    if fault == "during a checkpoint":
        wait_for(lambda: any(run.glob("checkpoints/.partial-step-*")))
    if fault == "during a model's save":
        victim = next(loader.parent() for loader in loaders if loader.parent().environ()["RANK"] == "0")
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


def drill(scratch: Path, ranks: int, kills: int, rng: random.Random) -> bool:
    steps, unbroken, broken = STEPS_PER_KILL * kills, scratch / f"unbroken-{ranks}", scratch / f"broken-{ranks}"
    statuses = [start(scratch, unbroken, ranks, steps, "checkpoint.every_steps=1000", "eval.every_steps=0").wait()]
    job, spent = start(scratch, broken, ranks, steps), set()
    try:
        for fault in rng.sample((FAULTS * kills)[:kills], kills):
            strike(job, broken, fault, ranks, rng, spent)
        statuses.append(job.wait())
    finally:
        if job.poll() is None:
            job.kill()
    weights = {read_header(run / "models/last.safetensors").sha256 for run in (unbroken, broken)}
    once = [row["step"] for row in read_rows(broken / "metrics.jsonl")] == list(range(1, steps + 1))
    verdict = f"{'the same' if len(weights) == 1 else 'OTHER'} weights, and {'each' if once else 'NOT each'} step once"
    print(f"{kills} kills on {ranks} ranks: {verdict}")
    return len(weights) == 1 and once and not any(statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25, help="for each world size")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "scenes"), {"train": 61, "val": 4})
        draws = random.Random(arguments.seed)
        sys.exit(not all([drill(Path(folder), ranks, arguments.kills, draws) for ranks in arguments.ranks]))  # noqa: C419
