"""A job as two SLURM batch jobs: one that trains and requeues itself, and one that evaluates after it."""

import logging
import os
import shlex
import tempfile

from pipeline.filesystem.urls import secrets_aside
from pipeline.launch.hosts import output_of
from pipeline.launch.job import Job
from pipeline.runtime.contract import GRACE_SECONDS, YOLOV3, NodeCount

logger = logging.getLogger(__name__)


def queue_training(job: Job, nodes: NodeCount, users_options: list[str]) -> str:
    """Gives the batch job's id."""
    gpus = job.request.gpus
    options = [f"--nodes={nodes.least}-{nodes.most}", "--ntasks-per-node=1"]
    options += [f"--signal=B:USR1@{GRACE_SECONDS}"]  # before the time limit
    options += [f"--gpus-per-node={gpus}"] if gpus else []
    options += ["--no-kill"] if nodes.least < nodes.most else []
    # With no count of cores, SLURM would give each node one.
    options += [] if any(word.startswith(("-c", "--cpus-per")) for word in users_options) else ["--exclusive"]
    counts = f"--nodes={nodes.least}:{nodes.most}", f"--gpus={'' if gpus is None else gpus}"
    command = [*YOLOV3, "run", "--batch-job", *counts, *job.training_arguments]
    return _queue(job, "train", [*options, *users_options], command)


def queue_evaluation(job: Job, training_id: str, users_options: list[str]) -> str:
    options = ["--ntasks=1", *users_options, "--nodes=1", f"--dependency=afterany:{training_id}"]
    return _queue(job, "eval", options + ["--gpus-per-node=1"] * bool(job.request.gpus), job.evaluation_command())


def requeue_own_job() -> None:
    """A job that was cancelled, or that SLURM is requeuing itself, is no longer running."""
    job_id = os.environ["SLURM_JOB_ID"]
    if output_of("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").strip() == "RUNNING":
        logger.info(f"Requeuing job {job_id}.")
        output_of("scontrol", "requeue", job_id)


def _queue(job: Job, name: str, options: list[str], command: list[str]) -> str:
    log = f"--output={str(job.log_dir).replace('%', '%%')}/slurm-{name}-%j.log"
    common = ["--parsable", "--requeue", f"--job-name={name}-{job.plan.run.path.name}", log, "--open-mode=append"]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script:
        command, secrets = secrets_aside(command)
        exports = [f"export {name}={shlex.quote(value)}" for name, value in secrets.items()]
        print("#!/bin/sh", *exports, f"exec {shlex.join(command)}", sep="\n", file=script, flush=True)
        return output_of("sbatch", *common, *options, script.name).strip().partition(";")[0]
