"""`yolov3 run`, which `make train` runs: shard the data, train on torchrun nodes, then evaluate."""

import os
import shlex
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

from pipeline.filesystem.outages import is_passing
from pipeline.launch.clusters import find_cluster
from pipeline.launch.job import Job, Request
from pipeline.launch.sbatch_options import SbatchOptions
from pipeline.launch.slurm_jobs import requeue_own_job, watcher_job
from pipeline.process.signals import stop_requests
from pipeline.runtime.contract import INTERRUPTED
from pipeline.store.run_folder import RunFolder


def run(request: Request, hosts: str, sbatch_args: str | None) -> int:
    """A batch job has `sbatch_args`. It requeues itself when it is stopped, and leaves the last scores to another."""
    cluster, is_batch_job = find_cluster(request, hosts), sbatch_args is not None
    try:
        job = Job.prepare(request, [host.gpus for host in cluster.hosts])
    except OSError as error:
        if is_batch_job and is_passing(error):
            requeue_own_job()
        raise
    watcher = nullcontext() if sbatch_args is None else watcher_job(job, SbatchOptions.parse(sbatch_args))
    with stop_requests() as stop_requested, watcher:
        ending = job.run(cluster, stop_requested)
    if is_batch_job and ending == "stopped" and not stop_requested.cancelled_at:
        requeue_own_job()
    if is_batch_job or ending != "finished":
        return 0 if ending == "finished" else INTERRUPTED
    with job.start_evaluator(cluster.last_evaluator) as evaluator:
        status = evaluator.wait()
    if status == 0:
        _suggest(job.plan.run, job.plan.config.model.allowed_plugins, is_demo=request.recipe == "demo")
    return status


def _suggest(run: RunFolder, plugins: list[str], is_demo: bool) -> None:
    script = Path(sys.executable).with_name("yolov3")
    command = "yolov3" if shutil.which("yolov3") == str(script) else os.path.relpath(script)
    model, options = str(run.model_file("best")), [f"--plugin={module}" for module in plugins]
    print(f"  metrics  {run.metrics_file}\n\nNext:")
    if is_demo:
        print(f"  {shlex.join([command, 'run', 'finetune', 'data.source=path/to/your/dataset'])}")
    print(f"  {shlex.join([command, 'predict', model, 'IMAGES', *options, '--out', 'predictions'])}")
    print(f"  {shlex.join([command, 'export', model, 'model.onnx', *options, '--format', 'onnx'])}")
