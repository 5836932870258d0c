"""Scoring every model of a run that has no standing result. Any number of evaluators may share a run."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pipeline.config.checks import eval_settings
from pipeline.config.recorded import lies_in
from pipeline.data.shard_reader import open_validation
from pipeline.errors import UserError
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.summary import bring_up_to_date
from pipeline.filesystem.folders import move_folder
from pipeline.filesystem.locks import is_locked, locked
from pipeline.filesystem.outages import riding_out
from pipeline.store import results
from pipeline.store.results import Result
from pipeline.store.run_folder import METRICS, RunFolder, content_name

if TYPE_CHECKING:
    from pipeline.runtime.distributed import World

logger = logging.getLogger(__name__)

_POLL_SECONDS, _STAND_BY_SECONDS = 1, 5
_REMOTE_POLL_SECONDS = 5  # Each request is paid for.


@dataclass
class RunEvaluator:
    """A claim on a model is a lock, which ends with its holder. A damaged model does not keep the others unscored."""

    run: RunFolder
    evaluator: Evaluator
    scored: set[int] = field(default_factory=set)  # the steps that this evaluator has scored
    failures: dict[int, UserError] = field(default_factory=dict)
    _settled: dict[int, float] = field(default_factory=dict)  # each model's modification time when it was dealt with

    @classmethod
    def open(
        cls,
        run: RunFolder,
        moved_data: str | None,
        settings: dict[str, Any],
        plugins: Collection[str],
        device: str,
        world: "World | None" = None,
    ) -> "RunEvaluator":
        """`settings` replace those of the run's `eval` section. If that changes the figures, they are kept apart."""
        config, provenance = run.read_config()
        checked = eval_settings(config.eval, settings)
        if moved_data:
            from pipeline.data.splits import reopen_validation  # An idle call need not wait for the dataset readers.

            shards = reopen_validation(config.data, moved_data)
        else:
            shards = open_validation(config.data)
        is_own_data = content_name(shards.fingerprint) == provenance.inputs["data.val"]
        if not is_own_data and (moved_data or not config.data.val):
            raise UserError(f"{shards.folder} is not the data of {run.path}. For other data, name a model file.")
        if not config.data.val and (positions := run.held_out_positions()):
            shards = shards.whole.split_off(positions)[1]
        allowed = [module for module in config.model.allowed_plugins if not lies_in(run.path, module)]
        evaluator = Evaluator(shards, checked, [*plugins, *allowed], device, world)
        own = replace(evaluator, settings=config.eval).conditions | ({} if is_own_data else {"data_fingerprint": ""})
        return cls(RunFolder(run.path, results.variant_name(evaluator.conditions, own)), evaluator)

    def follow(self, patience_seconds: float, stands_by: bool = False) -> None:
        """Score models as they come, until the run has finished or has been without a trainer for this long.

        An evaluator that stands by is a slow one, and gives any other the time to claim each model first.
        """
        config, provenance = self.run.read_config()
        last_alive = time.monotonic()

        def look() -> str:
            state = self.run.state(provenance.total_steps)
            if state != "finished" and self._unsettled():
                time.sleep(_STAND_BY_SECONDS * stands_by)
                self.score_pending(wait=False)
            return state

        while (state := riding_out(look, self.run.path, config.data.outage_minutes)) != "finished":
            if state == "training":
                last_alive = time.monotonic()
            elif time.monotonic() - last_alive >= patience_seconds:
                return
            time.sleep(_REMOTE_POLL_SECONDS if self.run.is_remote else _POLL_SECONDS)

    def score_pending(self, wait: bool) -> dict[int, Result]:
        """Gives all the results that stand, by step. With `wait`, they include what other evaluators are scoring."""
        self._score_unsettled(wait=False)
        if wait:
            self._score_unsettled(wait=True)
        return bring_up_to_date(self.run, self.evaluator.conditions)

    def _score_unsettled(self, wait: bool) -> None:
        for step, changed in self._unsettled().items():
            self.failures.pop(step, None)
            try:
                if not self._score_once(step, wait):
                    continue
            except UserError as error:
                logger.error(error)
                self.failures[step] = error
            self._settled[step] = changed

    def _unsettled(self) -> dict[int, float]:
        return {step: changed for step, changed in self.run.model_times().items() if self._settled.get(step) != changed}

    def _score_once(self, step: int, wait: bool) -> bool:
        """Gives False if another evaluator is at it."""
        model, out, conditions = self.run.model_file(step), self.run.result_dir(step), self.evaluator.conditions
        if results.standing_result(out, conditions | results.of_model(model)):
            return True
        with locked(self.run.scorer_lock(step), wait) as claimed:
            if claimed and not results.standing_result(out, conditions | results.of_model(model)):
                self._set_aside(step)
                self.evaluator.score(model, out, diagnose=not self.run.variant)
                self.scored.add(step)
            return claimed

    def _set_aside(self, step: int) -> None:
        """When the run's own settings have changed, what was measured under the earlier ones stays as a variant."""
        out = self.run.result_dir(step)
        if not self.run.variant and (old := results.standing_result(out, results.of_model(self.run.model_file(step)))):
            aside = RunFolder(self.run.path, results.variant_name(old, self.evaluator.conditions))
            aside.forget_result(step)
            aside.result_dir(step).parent.mkdir(exist_ok=True)
            move_folder(out, aside.result_dir(step), METRICS)
        self.run.forget_result(step)


def wait_for_run(run: RunFolder, patience_seconds: float) -> None:
    """A watcher may start before its trainer, or while that is timing its steps."""
    deadline = time.monotonic() + patience_seconds
    while not (run.config_file.exists() or run.path.is_file()):
        if time.monotonic() >= deadline and not is_locked(run.trainer_lock):
            return
        time.sleep(_POLL_SECONDS)
