"""A job as SLURM batch jobs: one trains and requeues itself, one evaluates beside it, and one evaluates after it."""

import logging
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.errors import UserError
from pipeline.filesystem.urls import secrets_aside
from pipeline.launch.hosts import output_of
from pipeline.launch.job import Job
from pipeline.launch.sbatch_options import SbatchOptions
from pipeline.runtime.contract import GRACE_SECONDS, YOLOV3

logger = logging.getLogger(__name__)

# By default SLURM gives a task one core and little memory. The first of these that the site accepts is taken.
_CORES_AND_GIGABYTES = ((8, 32), (4, 16), (2, 8))
_WATCHER_PATIENCE_SECONDS = 1800  # It matters only if the training job dies before it can cancel its watcher.


def queue_training(job: Job, users: SbatchOptions) -> str:
    """Gives the batch job's id."""
    nodes, gpus = job.request.nodes, job.request.gpus
    options = [f"--signal=B:USR1@{GRACE_SECONDS}"]  # before the time limit
    options += [f"--nodes={nodes.least}-{nodes.most}"] if nodes else []
    options += ["--no-kill"] if nodes and nodes.least < nodes.most else []
    options += [] if users.has("tasks") or not nodes else ["--ntasks-per-node=1"]
    options += [f"--gpus-per-node={gpus}"] if gpus and not users.gpu_kind else []
    # A whole node comes with all its GPUs, which may be more than the user's own options ask for.
    takes_whole_nodes = users.has("exclusive") or not (users.has("cores") or users.gpu_kind)
    options += ["--exclusive"] * (takes_whole_nodes and not users.has("exclusive"))
    counts = f"--nodes={f'{nodes.least}:{nodes.most}' if nodes else ''}", f"--gpus={'' if gpus is None else gpus}"
    batch_job = "--batch-job", f"--sbatch-args={shlex.join(users.words)}"
    command = [*YOLOV3, "run", *batch_job, *counts, *job.training_arguments]
    wishes = _training_wishes(users, takes_whole_nodes, has_gpus=bool(gpus or users.gpu_kind))
    return _queue(job, "train", [*options, *users.words], wishes, command)


def queue_evaluation(job: Job, training_id: str, users: SbatchOptions) -> str:
    return _queue_evaluator(job, "eval", users, [f"--dependency=afterany:{training_id}"], job.evaluation_command())


@contextmanager
def watcher_job(job: Job, users: SbatchOptions) -> Iterator[None]:
    """An evaluator with a GPU of its own, for as long as the training job runs. So none is held while that waits."""
    watcher = None
    if _evaluator_gpu(job, users):
        command = job.evaluation_command("--watch", f"--patience={_WATCHER_PATIENCE_SECONDS}")
        try:
            watcher = _queue_evaluator(job, "watch", users, [], command)
        except UserError as error:
            logger.warning(f"No job could be queued to evaluate on a GPU, so the training job does it: {error}")
    try:
        yield
    finally:
        if watcher:
            with suppress(UserError):
                output_of("scancel", watcher)


def requeue_own_job() -> None:
    """A job that was cancelled, or that SLURM is requeuing itself, is no longer running."""
    job_id = os.environ["SLURM_JOB_ID"]
    if output_of("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").strip() == "RUNNING":
        logger.info(f"Requeuing job {job_id}.")
        output_of("scontrol", "requeue", job_id)


def _training_wishes(users: SbatchOptions, takes_whole_nodes: bool, has_gpus: bool) -> list[list[str]]:
    if takes_whole_nodes:  # That brings the cores, but not the memory.
        return [] if users.has("memory") else [["--mem=0"]]
    return [
        [f"--cpus-per-gpu={cores}"] * (not users.has("cores"))
        + [f"--mem-per-gpu={gigabytes}G"] * (not users.has("memory"))
        for cores, gigabytes in (_CORES_AND_GIGABYTES if has_gpus else ())
    ]


def _evaluator_gpu(job: Job, users: SbatchOptions) -> str | None:
    return None if job.request.gpus == 0 else users.gpu_kind or ("gpu" if job.request.gpus else None)


def _queue_evaluator(job: Job, name: str, users: SbatchOptions, options: list[str], command: list[str]) -> str:
    gpu = [f"--gres={kind}:1"] if (kind := _evaluator_gpu(job, users)) else []
    wishes = [[f"--cpus-per-task={cores}", f"--mem={gigabytes}G"] for cores, gigabytes in _CORES_AND_GIGABYTES]
    return _queue(job, name, [*users.common, "--nodes=1", "--ntasks=1", *gpu, *options], wishes, command)


def _queue(job: Job, name: str, options: list[str], wishes: list[list[str]], command: list[str]) -> str:
    log = f"--output={str(job.log_dir).replace('%', '%%')}/slurm-{name}-%j.log"
    common = ["--parsable", "--requeue", f"--job-name={name}-{job.plan.run.path.name}", log, "--open-mode=append"]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script:
        command, secrets = secrets_aside(command)
        exports = [f"export {name}={shlex.quote(value)}" for name, value in secrets.items()]
        print("#!/bin/sh", *exports, f"exec {shlex.join(command)}", sep="\n", file=script, flush=True)

        def sbatch(*more: str) -> str:
            return output_of("sbatch", *common, *more, *options, script.name).strip().partition(";")[0]

        for wish in wishes:
            with suppress(UserError):  # The nodes are smaller, or the site does not allow the option.
                sbatch("--test-only", *wish)  # A job that can never start would be accepted, and wait for ever.
                return sbatch(*wish)
        return sbatch()
