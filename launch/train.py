"""What `make train` runs: shard the data, train on torchrun nodes on this machine, then evaluate."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from local_nodes import run_nodes, share_machine
from pipeline.config.load import load_config
from pipeline.errors import INTERRUPTED, UserError, exit_status
from pipeline.parallel import usable_cores
from pipeline.stages.plan import Plan, plan_run


def launch(arguments: argparse.Namespace) -> int:
    recipe = arguments.recipe or ("quick" if arguments.data else "demo")
    named = {"data.source": arguments.data, "run.dir": arguments.run}
    overrides = [f"{key}={value}" for key, value in named.items() if value] + arguments.overrides
    config = load_config(recipe, overrides)
    nodes = _count("NODES", arguments.nodes or "1", least=1)
    gpus_per_node = _count("GPUS", arguments.gpus, least=0) if arguments.gpus else None
    visible_gpus = [] if config.train.device == "cpu" else _visible_gpus()
    layout = share_machine(nodes, gpus_per_node, visible_gpus, usable_cores())

    # Mistakes are caught here, once, before any node starts.
    plan = plan_run(config, recipe, layout.ranks)
    data, run_dir = plan.config.data, plan.run.path
    overrides += [f"data.train={data.train}", f"data.val={data.val}", f"run.dir={run_dir}"]
    if not run_nodes(layout, ["train", recipe, *overrides], run_dir / "logs"):
        return INTERRUPTED
    device = "auto" if layout.gpus[0] else "cpu"
    options = [f"--device={device}", f"--data={data.val or data.train}"]  # config.yaml has no URL's secret.
    status = subprocess.call([sys.executable, "-m", "pipeline", "eval", *options, "--", str(run_dir)])
    if status == 0:
        _suggest(plan, is_demo=recipe == "demo")
    return status


def _count(name: str, text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{name} cannot be '{text}'. Give a whole number, at least {least}.")
    return int(text)


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def _suggest(plan: Plan, is_demo: bool) -> None:
    command, model = shlex.quote(os.path.relpath(Path(sys.executable).with_name("yolov3"))), plan.run.model_file("best")
    print(f"  metrics  {plan.run.metrics_file}\n\nNext:")
    if is_demo:
        print("  make train NODES=2 DATA=path/to/your/dataset")
    print(f"  {command} predict {shlex.quote(str(model))} IMAGES --out predictions")
    print(f"  {command} export {shlex.quote(str(model))} model.onnx --format onnx")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", help="torchrun agents to start (default 1)")
    parser.add_argument("--gpus", help="GPUs for each node; by default an even share of those visible")
    parser.add_argument("--data", help="a dataset's folder or label file, or a folder of shards")
    parser.add_argument("--recipe", help="by default quick with --data, and demo without")
    parser.add_argument("--run", help="the run folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # Our lines come before the nodes'.
    return exit_status(lambda: launch(parser.parse_args()))


if __name__ == "__main__":
    raise SystemExit(main())
