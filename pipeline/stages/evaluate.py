"""`yolov3 eval`: score one model file, or every model of a run that has no standing result.

torch is imported only once there is something to score, so that a call from cron with nothing to do is instant.
"""

import dataclasses
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import msgspec

from pipeline.config.schema import EvalConfig
from pipeline.data.records import LabelSet
from pipeline.data.shard_reader import ShardSet, open_validation
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.evaluation.diagnosis import write_diagnosis
from pipeline.evaluation.scoring import Detection, score_detections
from pipeline.evaluation.summary import bring_up_to_date
from pipeline.evaluation.table import print_scores
from pipeline.files import write_bytes, write_json
from pipeline.locks import is_locked, locked
from pipeline.store import results
from pipeline.store.results import Result, as_text
from pipeline.store.run_folder import RunFolder, content_name

Detect = Callable[[Path, ShardSet, EvalConfig], tuple[LabelSet, list[Detection]]]

BELOW_MINIMUM = 3  # the exit status, so that a gate can tell a weak model from a failure
_POLL_SECONDS = 1


def with_detector(device: str, work: Callable[[Detect], int]) -> int:
    """Under torchrun, rank 0 does the work, and the other ranks help whenever it detects."""

    def alone(model: Path, shards: ShardSet, settings: EvalConfig) -> tuple[LabelSet, list[Detection]]:
        from pipeline.evaluation.evaluator import detect_together
        from pipeline.runtime.distributed import World
        from pipeline.runtime.hardware import choose_device

        return detect_together(World(choose_device(device)), model, shards, settings)

    if os.environ.get("WORLD_SIZE", "1") == "1":
        return work(alone)
    from pipeline.evaluation.evaluator import detect_together
    from pipeline.runtime.distributed import join_world

    with join_world(device, timeout=timedelta(days=20)) as world:  # A watcher's helpers wait between models.
        return world.lead(work, detect_together) or 0


def evaluate_file(model: Path, data: str, out: Path, settings: EvalConfig, min_ap: float | None, detect: Detect) -> int:
    result = _score(model, ShardSet(Folder(data)), out, settings, detect, diagnose=False)
    print_scores(result)
    return _gate(result, min_ap)


def _score(model: Path, shards: ShardSet, out: Path, settings: EvalConfig, detect: Detect, diagnose: bool) -> Result:
    measured = results.of_model(model) | results.conditions(shards.fingerprint, settings)
    truth, detections = detect(model, shards, settings)
    result = score_detections(truth, detections, settings.scorer, settings.max_detections) | measured
    write_bytes(out / results.DETECTIONS, msgspec.json.encode(detections))
    if diagnose:
        write_diagnosis(truth, detections, shards, settings.max_detections, out)
    write_json(out / results.METRICS, result)  # Last, since it marks the model as scored.
    print(f"{model} on {len(shards):,} images: AP {as_text(result['AP'])}")
    return result


def _gate(result: Result | None, min_ap: float | None) -> int:
    if min_ap is None or (result and (result["AP"] or 0) >= min_ap):
        return 0
    print(f"AP is {as_text(result['AP'] if result else None)}, which is below --min-ap {min_ap}.", file=sys.stderr)
    return BELOW_MINIMUM


@dataclass
class RunEvaluator:
    """One of any number that share a run. A claim on a model is a lock, which ends with its holder."""

    run: RunFolder
    shards: ShardSet
    settings: EvalConfig
    detect: Detect
    _scored: set[int] = field(default_factory=set)
    _settled: dict[int, int] = field(default_factory=dict)  # each model's modification time when it was dealt with
    _failed: set[int] = field(default_factory=set)

    def evaluate(self, watch: bool, patience_seconds: float, min_ap: float | None) -> int:
        """A damaged model is reported, the others are still scored, and the exit status is then 1."""
        if watch:
            self._follow(patience_seconds)
        standing = self._score_pending(wait=False)
        if watch or min_ap is not None:  # The verdict must include what other evaluators are scoring.
            standing = self._score_pending(wait=True)
        if not standing:
            print(f"{self.run.path} has no scored model yet.")
            return int(bool(self._failed)) or _gate(None, min_ap)
        step = results.best_step(standing)
        if self._scored:
            print_scores(standing[step])
        print(f"Best: AP {as_text(standing[step]['AP'])}, AP50 {as_text(standing[step]['AP50'])} at step {step}")
        print(f"  model    {self.run.model_file('best')}\n  report   {self.run.report_file}")
        print(f"  results  {self.run.result_dir(step) / results.METRICS}")
        return int(bool(self._failed)) or _gate(standing[step], min_ap)

    def _follow(self, patience_seconds: float) -> None:
        """Until the run has finished, or has had no trainer for so long that it is not merely restarting."""
        total_steps, last_alive = self.run.read_config()[1].total_steps, time.monotonic()
        while (state := self.run.state(total_steps)) != "finished":
            if state == "training":
                last_alive = time.monotonic()
            elif time.monotonic() - last_alive >= patience_seconds:
                return
            if self._unsettled():
                self._score_pending(wait=False)
            time.sleep(_POLL_SECONDS)

    def _unsettled(self) -> dict[int, int]:
        times = {step: self.run.model_file(step).stat().st_mtime_ns for step in self.run.model_steps()}
        return {step: changed for step, changed in times.items() if self._settled.get(step) != changed}

    def _score_pending(self, wait: bool) -> dict[int, Result]:
        conditions = results.conditions(self.shards.fingerprint, self.settings)
        for step, changed in self._unsettled().items():
            self._failed.discard(step)
            try:
                if not self._score_once(step, conditions, wait):
                    continue
            except UserError as error:
                print(f"error: {error}", file=sys.stderr)
                self._failed.add(step)
            self._settled[step] = changed
        return bring_up_to_date(self.run, conditions)

    def _score_once(self, step: int, conditions: Result, wait: bool) -> bool:
        """Gives False if another evaluator is at it."""
        model, out = self.run.model_file(step), self.run.result_dir(step)
        if results.standing_result(out, conditions | results.of_model(model)):
            return True
        with locked(self.run.scorer_lock(step), wait) as claimed:
            if claimed and not results.standing_result(out, conditions | results.of_model(model)):
                self.run.forget_result(step)
                _score(model, self.shards, out, self.settings, self.detect, diagnose=True)
                self._scored.add(step)
            return claimed


def wait_for_run(run: RunFolder, patience_seconds: float) -> None:
    """A watcher may start before its trainer, or while that is timing its steps."""
    deadline = time.monotonic() + patience_seconds
    while not (run.config_file.exists() or run.path.is_file()):
        if time.monotonic() >= deadline and not is_locked(run.trainer_lock):
            return
        time.sleep(_POLL_SECONDS)


def validation_shards(run: RunFolder, moved_data: str | None) -> ShardSet:
    config, provenance = run.read_config()
    if not moved_data:
        return open_validation(config.data)
    shards = open_validation(dataclasses.replace(config.data, **{"val" if config.data.val else "train": moved_data}))  # type: ignore[arg-type]
    if content_name(shards.fingerprint) != provenance.inputs["data.val"]:
        raise UserError(f"{shards.folder} is not the data of {run.path}. For other data, name a model file and --out.")
    return shards
