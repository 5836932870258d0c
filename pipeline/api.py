"""Training, evaluating and exporting from Python. These return objects and raise exceptions.

They leave the caller's process as it was: its signal handlers, its random generators and its logging.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipeline.config.load import as_overrides
from pipeline.deployment.exporting import OnnxOptions, export_darknet, export_onnx
from pipeline.errors import TrainingFailed, UserError
from pipeline.evaluation.evaluator import DataChoice, Evaluator
from pipeline.evaluation.runs import RunEvaluator
from pipeline.filesystem.buckets import Place, place
from pipeline.filesystem.urls import local_path
from pipeline.launch.caller import run_for_caller
from pipeline.launch.hosts import local_cluster
from pipeline.launch.job import Job, Request
from pipeline.store.model_card import model_path
from pipeline.store.onnx_card import OnnxPrecision
from pipeline.store.results import best_step
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import Row, read_rows
from pipeline.tracking.progress import ProgressDisplay


@dataclass(frozen=True)
class Run:
    """A run folder. Each property is read from it anew."""

    path: Place

    @property
    def history(self) -> list[Row]:
        """The rows of metrics.jsonl."""
        return read_rows(self._folder.metrics_file)

    @property
    def best_model(self) -> Place:
        """The model file with the highest validation AP."""
        return self._folder.model_file("best")

    @property
    def last_model(self) -> Place:
        return self._folder.model_file("last")

    @property
    def finished(self) -> bool:
        """False for a run that was stopped early."""
        return self._folder.state(self._folder.read_config()[1].total_steps) == "finished"

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(place(self.path))


def train(
    recipe: str | Path = "finetune",
    overrides: Mapping[str, object] | None = None,
    *,
    nodes: int = 1,
    gpus: int | None = None,
    on_step: Callable[[Row], object] | None = None,
) -> Run:
    """Shard, train and evaluate on this machine, as `yolov3 run` does. The same call resumes an unfinished run.

    `overrides` maps dotted config keys to values. `gpus` is the count for each node: by default all, and 0 for the CPU.
    `on_step` gets each row of metrics, and returns True to stop the run at that step.
    """
    request = Request.parse(str(recipe), as_overrides(overrides or {}), str(nodes), "" if gpus is None else str(gpus))
    cluster = local_cluster(request.nodes, request.gpus)
    job = Job.prepare(request, [host.gpus for host in cluster.hosts])
    run, display = Run(job.plan.run.path.resolve()), None

    def show_and_ask(row: Row) -> bool:
        nonlocal display
        if display is None:  # Only now is the length of a run with a time budget known.
            total_steps, steps_per_epoch = job.plan.run.read_config()[1].total_steps, round(row["step"] / row["epoch"])
            display = bar.enter_context(closing(ProgressDisplay(int(row["step"]), total_steps, steps_per_epoch)))
        display.advance(int(row["step"]))
        display.show(row)
        answer = on_step(row) if on_step else None
        return answer is True or answer is np.True_  # `file.write` and the like return other true values.

    with ExitStack() as bar:
        if not run_for_caller(job, cluster, show_and_ask):
            raise TrainingFailed(f"A signal stopped the workers of {run.path}. The same call resumes.")
    if job.plan.run.model_steps():
        evaluate(run, job.validation_shards, device=job.evaluation_device)
    return run


def evaluate(
    target: Run | str | Place,
    data: str | Path | None = None,
    *,
    split: Literal["train", "val", "test"] | None = None,
    classes: list[str] | dict[str, str] | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    plugins: Collection[str] = (),
    **settings: Any,
) -> dict[str, Any]:
    """COCO's figures, with the keys of metrics.json, for a run's best model or for a model file on `data`.

    `data` is a dataset or its shards. For a model file, `split` chooses one of its splits, `classes` is as
    `data.classes`, and `out` gets the metrics, the detections, a report and a list of labels to check.
    `settings` are those of the config's `eval` section, such as `conf`, `iou` and `size`.
    """
    path = model_path(target.path if isinstance(target, Run) else target)
    if not path.exists():
        raise UserError(f"{path}: no such run folder or model file. Check the path.")
    if path.is_dir() and not (out or split or classes):
        evaluator = RunEvaluator.open(RunFolder(path), str(data) if data else None, settings, plugins, device)
        standing = evaluator.score_pending(wait=True)
        for failure in evaluator.failures.values():
            raise failure
        if not standing:
            raise UserError(f"{path} has no model yet. Train it further first.")
        return standing[best_step(standing)]
    if path.is_dir() or not data:
        raise UserError(f"{path}: give a run without `out`, `split` and `classes`, or a model file with `data`.")
    chosen = DataChoice(str(data), split, classes or [])
    return Evaluator.open(chosen, settings, plugins, device).score_and_review(
        path, local_path(out, "out") if out else None
    )


def export(
    model: str | Place,
    out: str | Place,
    *,
    format: Literal["onnx", "darknet"] = "onnx",
    size: int | Sequence[int] | None = None,
    precision: OnnxPrecision = "fp32",
    data: str | Path | None = None,
    end_to_end: bool = False,
    plugins: Collection[str] = (),
    **thresholds: float,
) -> Place:
    """Write a model file as one ONNX file, or as a folder of Darknet's files. Gives `out`.

    `precision` is fp32, fp16 or int8. `data` calibrates int8, and the file's AP on it is logged beside the model's.
    With `end_to_end` the graph resizes and does NMS too, under the `thresholds` conf, iou and max_detections.
    """
    options = OnnxOptions(precision, str(data or ""), end_to_end, thresholds)
    if format == "onnx":
        export_onnx(model_path(model), place(out, "out"), size, plugins, options)
    elif format != "darknet":
        raise UserError(f"format cannot be '{format}'. Use onnx or darknet.")
    elif options != OnnxOptions():
        raise UserError("Darknet's files hold only the network, in fp32. Leave out all but the size, or choose onnx.")
    else:
        export_darknet(model_path(model), place(out, "out"), size, plugins)
    return place(out)
