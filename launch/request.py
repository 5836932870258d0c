"""What `make train` and `make submit` were asked for."""

import argparse
import sys
from dataclasses import dataclass

from node import NodeCount
from pipeline.config.load import load_config
from pipeline.config.schema import Config
from pipeline.errors import UserError
from pipeline.stages.plan import Plan


@dataclass(frozen=True)
class Request:
    recipe: str
    overrides: list[str]
    config: Config
    nodes: NodeCount | None
    gpus: int | None

    @classmethod
    def read(cls, arguments: argparse.Namespace) -> "Request":
        recipe = arguments.recipe or ("finetune" if arguments.data else "demo")
        named = {"data.source": arguments.data, "run.dir": arguments.run}
        overrides = [f"{key}={value}" for key, value in named.items() if value] + arguments.overrides
        if arguments.gpus and not arguments.gpus.isdecimal():
            raise UserError(f"GPUS cannot be '{arguments.gpus}'. Give a whole number, or 0 for the CPU.")
        nodes = NodeCount.parse(arguments.nodes) if arguments.nodes else None
        config = load_config(recipe, overrides)
        gpus = 0 if config.train.device == "cpu" else int(arguments.gpus) if arguments.gpus else None
        return cls(recipe, overrides, config, nodes, gpus)

    def settled_overrides(self, plan: Plan) -> list[str]:
        """With the folders that the plan chose, so that no node shards again or picks another."""
        data = plan.config.data
        return [*self.overrides, f"data.train={data.train}", f"data.val={data.val}", f"run.dir={plan.run.path}"]


def evaluation_arguments(plan: Plan) -> list[str]:
    data = plan.config.data
    return [f"--data={data.val or data.train}", "--", str(plan.run.path)]  # config.yaml has no URL's secret.


def request_parser(description: str | None) -> argparse.ArgumentParser:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # Our lines come before the nodes'.
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--nodes", help="a number, or least:most; by default every host or allocated node, or 1")
    parser.add_argument("--gpus", help="GPUs for each node; by default all, shared evenly by local nodes")
    parser.add_argument("--data", help="a dataset's folder or label file, or a folder of shards")
    parser.add_argument("--recipe", help="by default finetune with --data, and demo without")
    parser.add_argument("--run", help="the run folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    return parser
