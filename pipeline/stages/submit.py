"""`yolov3 submit`: shard the data, then queue a SLURM job that trains and one that evaluates after it."""

import shlex

from pipeline.launch.job import Job, Request
from pipeline.launch.slurm import queue_evaluation, queue_training
from pipeline.runtime.contract import NodeCount


def submit(request: Request, sbatch_args: str) -> None:
    nodes, options = request.nodes or NodeCount(1, 1), shlex.split(sbatch_args)
    job = Job.prepare(request, [request.gpus] * nodes.most)
    training = queue_training(job, nodes, options)
    evaluation = queue_evaluation(job, training, options)
    print(
        f"Queued job {training} to train {job.plan.run.path}, and job {evaluation} to evaluate it. Logs: {job.log_dir}"
    )
