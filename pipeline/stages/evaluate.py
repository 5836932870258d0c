"""`yolov3 eval`: score one model file, or every model of a run that has no standing result."""

import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.fields import as_written
from pipeline.errors import UserError
from pipeline.evaluation.evaluator import DataChoice, Evaluator
from pipeline.evaluation.review_files import REVIEW
from pipeline.evaluation.runs import RunEvaluator, wait_for_run
from pipeline.evaluation.table import scores_text
from pipeline.process.allocator import keep_freed_memory
from pipeline.runtime.contract import world_size
from pipeline.store.model_card import model_path
from pipeline.store.results import Result, as_text, best_step
from pipeline.store.run_folder import METRICS, RunFolder

if TYPE_CHECKING:
    from pipeline.runtime.distributed import World

BELOW_MINIMUM = 3  # the exit status, so that a gate can tell a weak model from a failure


@dataclass(frozen=True)
class Options:
    target: str
    data: str | None
    split: str | None
    classes: str
    out: Path | None
    watch: bool
    patience: float
    stand_by: bool
    min_ap: float | None
    device: str
    plugins: list[str]
    settings: dict[str, Any]  # of the eval section


def evaluate(options: Options) -> int:
    """Under torchrun, rank 0 does the work, and the other ranks take a share of the images."""
    if options.min_ap is not None and not 0 <= options.min_ap <= 1:
        raise UserError(f"--min-ap cannot be {options.min_ap}. Give a fraction from 0 to 1.")
    keep_freed_memory()
    if world_size() == 1:
        return _evaluate(options, None)

    from pipeline.evaluation.detection import dismiss_helpers, help_detect
    from pipeline.runtime.distributed import join_world

    with join_world(options.device, timeout=timedelta(days=20)) as world:  # A watcher's helpers wait between models.
        if not world.is_main:
            help_detect(world)
            return 0
        try:
            return _evaluate(options, world)
        finally:
            dismiss_helpers(world)


def _evaluate(options: Options, world: "World | None") -> int:
    target = model_path(options.target)
    if options.watch:
        wait_for_run(RunFolder(target), options.patience)
    if not target.exists():
        raise UserError(f"{target}: no such run folder or model file. Check the path.")
    if target.is_dir() and not (options.out or options.split or options.classes):
        return _evaluate_run(RunFolder(target), options, world)
    if target.is_dir() or options.watch or not options.data:
        raise UserError(
            f"{target}: give a run folder without --out, --split and --classes, or a model file with --data DATASET."
        )
    data = DataChoice(options.data, options.split, as_written("--classes", options.classes))
    evaluator = Evaluator.open(data, options.settings, options.plugins, options.device, world)
    result = evaluator.score_and_review(target, options.out)
    print(scores_text(result))
    if options.out:
        print(f"  report           {options.out / 'report.html'}\n  labels to check  {options.out / REVIEW}")
    return _gate(result, options.min_ap)


def _evaluate_run(run: RunFolder, options: Options, world: "World | None") -> int:
    evaluator = RunEvaluator.open(run, options.data, options.settings, options.plugins, options.device, world)
    if options.watch:
        evaluator.follow(options.patience, options.stand_by)
    standing = evaluator.score_pending(wait=options.watch or options.min_ap is not None)
    if not standing:
        print(f"{run.path} has no scored model yet.")
        return 1 if evaluator.failures else _gate(None, options.min_ap)
    best = standing[step := best_step(standing)]
    if evaluator.scored:
        print(scores_text(best))
    print(f"Best: AP {as_text(best['AP'])}, AP50 {as_text(best['AP50'])} at step {step}")
    if evaluator.run.variant:
        print(f"These are not the run's own settings or data, so its results stay.\n  model    {run.model_file(step)}")
    else:
        print(f"  model    {run.model_file('best')}\n  report   {run.report_file}")
    print(f"  results  {evaluator.run.result_dir(step) / METRICS}")
    return 1 if evaluator.failures else _gate(best, options.min_ap)


def _gate(result: Result | None, min_ap: float | None) -> int:
    if min_ap is None or (result and (result["AP"] or 0) >= min_ap):
        return 0
    print(f"AP is {as_text(result['AP'] if result else None)}, which is below --min-ap {min_ap}.", file=sys.stderr)
    return BELOW_MINIMUM
