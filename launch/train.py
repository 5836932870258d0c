"""What `make train` runs: shard the data, train on torchrun nodes, then evaluate."""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import places
from node import NodeCount
from pipeline.errors import INTERRUPTED, exit_status
from pipeline.parallel import usable_cores
from pipeline.stages.choices import Machine
from pipeline.stages.plan import Plan, plan_run
from pipeline.tracking.wandb_sink import sweep_trial
from request import Request, evaluation_arguments, request_parser
from supervisor import Job

_EVALUATE = [sys.executable, "-m", "pipeline", "eval"]


def launch(arguments: argparse.Namespace) -> int:
    request, evaluator = Request.read(arguments), None
    if arguments.hosts:
        nodes, count = places.chosen(places.ssh_places(arguments.hosts, request.gpus), request.nodes)
    elif "SLURM_JOB_NODELIST" in os.environ:
        nodes, count = places.chosen(places.slurm_places(request.gpus), request.nodes)
    else:
        wanted, gpus = request.nodes or NodeCount(1, 1), [] if request.gpus == 0 else places.local_gpus()
        layout = places.share_machine(wanted.most, request.gpus, gpus, usable_cores())
        nodes, evaluator = layout.places(), layout.evaluator
        count = NodeCount(min(wanted.least, len(nodes)), len(nodes))

    # Mistakes are caught here, once, before any node starts.
    machine = Machine(sum(node.gpus or 1 for node in nodes), has_gpus=any(node.gpus for node in nodes))
    plan = plan_run(request.config, request.recipe, machine)
    settings = [request.recipe, *request.settled_overrides(plan)]
    # In a sweep, evaluation writes to the trainer's W&B run, so it must come after.
    with _evaluating_beside(plan, None if sweep_trial() else evaluator):
        finished = Job(nodes, count, settings, plan.run.path / "logs", plan.config.run.restarts).run()
    if arguments.batch_job:
        return 0 if finished else _requeue()
    if not finished:
        return INTERRUPTED
    status = subprocess.call(
        [*_EVALUATE, f"--device={'cpu' if request.gpus == 0 else 'auto'}", *evaluation_arguments(plan)]
    )
    if status == 0:
        _suggest(plan, is_demo=request.recipe == "demo")
    return status


@contextmanager
def _evaluating_beside(plan: Plan, variables: dict[str, str] | None) -> Iterator[None]:
    """The trainer shows its results. Whatever it has not finished is left to the last evaluation."""
    if variables is None:
        yield
        return
    (log_dir := plan.run.path / "logs").mkdir(parents=True, exist_ok=True)
    command = [*_EVALUATE, "--watch", *evaluation_arguments(plan)]
    with (
        (log_dir / "evaluator.log").open("a") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables) as watcher,
    ):
        try:
            yield
        finally:
            watcher.terminate()


def _requeue() -> int:
    """A job that was cancelled, or that SLURM is requeuing itself, is no longer running."""
    job = os.environ["SLURM_JOB_ID"]
    if places.output_of("squeue", "--noheader", f"--jobs={job}", "--format=%T").strip() == "RUNNING":
        print(f"Requeuing job {job}.")
        places.output_of("scontrol", "requeue", job)
    return INTERRUPTED


def _suggest(plan: Plan, is_demo: bool) -> None:
    command, model = shlex.quote(os.path.relpath(Path(sys.executable).with_name("yolov3"))), plan.run.model_file("best")
    print(f"  metrics  {plan.run.metrics_file}\n\nNext:")
    if is_demo:
        print("  make train NODES=2 DATA=path/to/your/dataset")
    print(f"  {command} predict {shlex.quote(str(model))} IMAGES --out predictions")
    print(f"  {command} export {shlex.quote(str(model))} model.onnx --format onnx")


if __name__ == "__main__":
    parser = request_parser(__doc__)
    parser.add_argument("--hosts", help="a,b,...: run the nodes there over ssh")
    parser.add_argument(
        "--batch-job", action="store_true", help="requeue when signalled, and leave evaluation to its job"
    )
    raise SystemExit(exit_status(lambda: launch(parser.parse_args())))
