"""`yolov3 run`, which `make train` runs: shard the data, train on torchrun nodes, then evaluate."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from pipeline.launch.hosts import local_cluster, slurm_cluster, ssh_cluster
from pipeline.launch.job import Job, Request
from pipeline.launch.slurm import requeue_own_job
from pipeline.process.signals import stop_requests
from pipeline.runtime.contract import INTERRUPTED, import_path_variable
from pipeline.store.run_folder import RunFolder


def run(request: Request, hosts: str, is_batch_job: bool) -> int:
    """A batch job requeues itself when it is signalled, and leaves evaluation to a job of its own."""
    if hosts:
        cluster = ssh_cluster(hosts, request.nodes, request.gpus)
    elif "SLURM_JOB_NODELIST" in os.environ:
        cluster = slurm_cluster(request.nodes, request.gpus)
    else:
        cluster = local_cluster(request.nodes, request.gpus)
    job = Job.prepare(request, [host.gpus for host in cluster.hosts])
    with stop_requests() as stop_requested:
        finished = job.run(cluster, stop_requested)
    if is_batch_job and not finished:
        requeue_own_job()
    if is_batch_job or not finished:
        return 0 if finished else INTERRUPTED
    status = subprocess.call(job.evaluation_command(), env=os.environ | import_path_variable())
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
