"""A training job as it was asked for: planned once here, then run on a cluster's nodes."""

import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pipeline.config.load import load_config
from pipeline.config.schema import Config
from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath
from pipeline.filesystem.files import cache_dir
from pipeline.filesystem.folders import unique_name, uploading
from pipeline.filesystem.urls import secrets_aside
from pipeline.launch.hosts import Cluster, EvaluatorPlace
from pipeline.launch.supervisor import Supervisor
from pipeline.planning.choices import Machine
from pipeline.planning.plan import Plan, plan_run
from pipeline.runtime.contract import YOLOV3, Ending, NodeCount, import_path_variable
from pipeline.tracking.wandb_sink import sweep_trial


@dataclass(frozen=True)
class Request:
    recipe: str
    overrides: list[str]
    config: Config
    nodes: NodeCount | None
    gpus: int | None  # for each node

    @classmethod
    def parse(cls, recipe: str, overrides: list[str], nodes: str, gpus: str) -> "Request":
        """An empty count is left open."""
        if gpus and not gpus.isdecimal():
            raise UserError(f"The count of GPUs cannot be '{gpus}'. Give a whole number, or 0 for the CPU.")
        node_count, config = NodeCount.parse(nodes) if nodes else None, load_config(recipe, overrides)
        gpu_count = 0 if config.train.device == "cpu" else int(gpus) if gpus else None
        return cls(recipe, overrides, config, node_count, gpu_count)


@dataclass(frozen=True)
class Job:
    request: Request
    plan: Plan
    has_gpus: bool
    log_dir: Path  # on this machine. A run in a bucket gets a copy.

    @classmethod
    def prepare(cls, request: Request, gpus_by_node: list[int | None]) -> "Job":
        """Shards the data. Mistakes are caught here, once, before any node starts."""
        machine = Machine(sum(gpus or 1 for gpus in gpus_by_node), has_gpus=any(gpus_by_node))
        plan = plan_run(request.config, request.recipe, machine)
        logs = plan.run.logs_dir
        log_dir = logs if isinstance(logs, Path) else cache_dir() / "logs" / unique_name()
        log_dir.mkdir(parents=True, exist_ok=True)
        return cls(request, plan, machine.has_gpus, log_dir)

    @property
    def training_arguments(self) -> list[str]:
        """With the folders that the plan chose, so that no node shards again or picks another."""
        data, request = self.plan.config.data, self.request
        folders = [f"data.train={data.train}", f"data.val={data.val}", f"run.dir={self.plan.run.path}"]
        return [request.recipe, *request.overrides, *folders]

    @property
    def validation_shards(self) -> str:
        """The run's config.yaml has this too, but without a URL's secret."""
        return self.plan.config.data.val or self.plan.config.data.train

    @property
    def evaluation_device(self) -> str:
        return "cpu" if self.request.gpus == 0 else "auto"

    def start_evaluator(self, place: EvaluatorPlace, *options: str, log: IO | None = None) -> subprocess.Popen:
        command, secrets = secrets_aside(self.evaluation_command(*options, device=place.device))
        environment = {**os.environ, **import_path_variable(), **place.variables, **secrets}
        return subprocess.Popen(
            [*place.prefix, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )

    def evaluation_command(self, *options: str, device: str = "auto") -> list[str]:
        device = device if self.evaluation_device == "auto" else self.evaluation_device
        data = f"--data={self.validation_shards}"
        return [*YOLOV3, "eval", f"--device={device}", data, *options, "--", str(self.plan.run.path)]

    def run(self, cluster: Cluster, stop_requested: threading.Event, caller_socket: str = "") -> Ending:
        supervisor = Supervisor(
            cluster, self.training_arguments, self.log_dir, self.plan.config.run.restarts, caller_socket
        )
        logs = self.plan.run.logs_dir / self.log_dir.name
        copying = uploading(self.log_dir, logs) if isinstance(logs, BucketPath) else nullcontext()
        # In a sweep, evaluation writes to the trainer's W&B run, so it must come after.
        with copying, self._evaluating_beside(None if sweep_trial() else cluster.live_evaluator):
            return supervisor.run(stop_requested)

    @contextmanager
    def _evaluating_beside(self, place: EvaluatorPlace | None) -> Iterator[None]:
        """The trainer shows its results. Whatever it has not finished is left to the last evaluation."""
        if place is None:
            yield
            return
        options = ["--watch", "--patience=inf"] + ["--stand-by"] * (place.device == "cpu" and self.has_gpus)
        with (
            (self.log_dir / "evaluator.log").open("a") as log,
            self.start_evaluator(place, *options, log=log) as watcher,
        ):
            try:
                yield
            finally:
                watcher.terminate()
