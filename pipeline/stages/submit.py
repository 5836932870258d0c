"""`yolov3 submit`: shard the data, then queue a SLURM job that trains and one that evaluates after it."""

from pipeline.launch.job import Job, Request
from pipeline.launch.sbatch_options import SbatchOptions
from pipeline.launch.slurm_jobs import queue_evaluation, queue_training


def submit(request: Request, sbatch_args: str) -> None:
    options = SbatchOptions.parse(sbatch_args)
    gpus = 1 if request.gpus is None and options.gpu_kind else request.gpus  # The job itself will find out how many.
    job = Job.prepare(request, [gpus] * (request.nodes.most if request.nodes else 1))
    training = queue_training(job, options)
    evaluation = queue_evaluation(job, training, options)
    print(
        f"Queued job {training} to train {job.plan.run.path}, and job {evaluation} to evaluate it. Logs: {job.log_dir}"
    )
