"""What `make submit` runs: shard the data, then queue a SLURM job that trains and one that evaluates after it."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

from node import GRACE_SECONDS, NodeCount
from pipeline.errors import exit_status
from pipeline.stages.choices import Machine
from pipeline.stages.plan import plan_run
from places import output_of
from request import Request, evaluation_arguments, request_parser

_HERE = Path(__file__).absolute().parent


def submit(arguments: argparse.Namespace) -> None:
    request = Request.read(arguments)
    nodes, users = request.nodes or NodeCount(1, 1), shlex.split(arguments.sbatch_args)
    plan = plan_run(request.config, request.recipe, Machine(nodes.most * (request.gpus or 1), bool(request.gpus)))
    (log_dir := plan.run.path / "logs").mkdir(parents=True, exist_ok=True)

    def queue(name: str, options: list[str], script: list[str]) -> str:
        log = f"--output={str(log_dir).replace('%', '%%')}/slurm-{name}-%j.log"
        common = ["--parsable", f"--job-name={name}-{plan.run.path.name}", log, "--open-mode=append"]
        return output_of("sbatch", *common, *options, *script).strip().partition(";")[0]

    command = [sys.executable, str(_HERE / "train.py"), "--batch-job", f"--recipe={request.recipe}"]
    command += [
        f"--nodes={nodes.least}:{nodes.most}",
        f"--gpus={arguments.gpus or ''}",
        *request.settled_overrides(plan),
    ]
    options = [f"--nodes={nodes.least}-{nodes.most}", "--ntasks-per-node=1", "--requeue"]
    options += [f"--signal=B:USR1@{GRACE_SECONDS}"]  # before the time limit
    options += [f"--gpus-per-node={request.gpus}"] if request.gpus else []
    options += ["--no-kill"] if nodes.least < nodes.most else []
    # With no count of cores, SLURM would give each node one.
    options += [] if any(word.startswith(("-c", "--cpus-per")) for word in users) else ["--exclusive"]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script:
        print(f"#!/bin/sh\nexec {shlex.join(command)}", file=script, flush=True)
        training = queue("train", [*options, *users], [script.name])

    os.environ["YOLOV3"] = str(Path(sys.executable).with_name("yolov3"))
    options = [*users, "--nodes=1", f"--dependency=afterany:{training}"] + ["--gpus-per-node=1"] * bool(request.gpus)
    evaluation = queue("eval", options, [str(_HERE / "evaluate.sbatch"), *evaluation_arguments(plan)])
    print(f"Queued job {training} to train {plan.run.path}, and job {evaluation} to evaluate it. Logs: {log_dir}")


if __name__ == "__main__":
    parser = request_parser(__doc__)
    parser.add_argument(
        "--sbatch-args", default="", help="more options for both jobs, such as partition, account and time"
    )
    raise SystemExit(exit_status(lambda: submit(parser.parse_args())))
