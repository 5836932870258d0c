"""Saving a run's models and checkpoints: on all ranks together, or on rank 0 alone when the job is failing."""

import logging
import threading

from pipeline.filesystem.outages import riding_out
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.store.checkpoints import CheckpointWriter
from pipeline.store.run_folder import CHECKPOINT_RECORD
from pipeline.training.divergence import RunningStatistics, require_sound_state
from pipeline.training.recorder import Recorder
from pipeline.training.state import TrainState

logger = logging.getLogger(__name__)

_KEPT_WHILE_TRAINING, _KEPT_AT_THE_END = 2, 1
_EARLIER_WRITE_SECONDS, _RESCUE_SECONDS = 15, 100


class Saver:
    """Only rank 0 has a recorder."""

    def __init__(self, plan: Plan, state: TrainState, world: World, recorder: Recorder | None, step: int) -> None:
        self._plan, self._state, self._world, self._recorder = plan, state, world, recorder
        self._outage_minutes, self._keep = plan.config.data.outage_minutes, plan.config.checkpoint.keep
        self._checkpoints = CheckpointWriter(plan.run.checkpoints_dir, plan.card, world, self._outage_minutes)
        self._model_step, self._checkpoint_step = 0, step
        self._rescuing = threading.Lock()
        self._rescuable: tuple[int, RunningStatistics] | None = None

    @property
    def is_overdue(self) -> bool:
        """Raises if the last checkpoint could not be written."""
        if self._checkpoints.is_idle():
            self._checkpoints.wait()
        return self._checkpoints.minutes_since_save >= self._plan.config.checkpoint.every_minutes

    def save(self, step: int, model: bool, checkpoint: bool) -> None:
        """All ranks call this together. What this step has saved already is not saved again."""
        model, checkpoint = model and step > self._model_step, checkpoint and step > self._checkpoint_step
        if not (model or checkpoint):
            return
        require_sound_state(self._state, self._world, step)

        def record() -> None:
            if self._recorder and model:
                self._recorder.save_model(step, self._state.ema.weights)
            if self._recorder and checkpoint:
                self._recorder.flush_to_disk()

        # The model and the rows go first: a checkpoint tells a resumed run that all before it is done.
        riding_out(lambda: self._world.on_main(record), self._plan.run.path, self._outage_minutes)
        self._model_step = step if model else self._model_step
        if checkpoint:
            keep = self._keep or (_KEPT_AT_THE_END if step == self._plan.dataset.total_steps else _KEPT_WHILE_TRAINING)
            self._checkpoints.save(step, self._state.tensors(), keep, from_main=self._state.statistics_names())
            self._checkpoint_step = step

    def wait(self) -> None:
        self._checkpoints.wait()

    def mark_whole(self, step: int) -> None:
        """The step is taken and recorded. Until the next update, it can be rescued."""
        self._rescuable = step, RunningStatistics(self._state.running_statistics)

    def before_update(self) -> None:
        with self._rescuing:
            self._rescuable = None

    def rescue(self) -> None:
        """Save the last whole step with no help from other ranks. Any thread may call it, and it never raises."""
        if self._recorder:  # The storage or the GPU may be what is stuck, so the wait has a limit.
            (thread := threading.Thread(target=self._save_alone, name="rescue", daemon=True)).start()
            thread.join(_RESCUE_SECONDS)

    def _save_alone(self) -> None:
        folder, alone = self._plan.run.checkpoints_dir, World(self._world.device)
        with self._rescuing:
            if not (self._recorder and self._rescuable):
                return
            (step, statistics), self._rescuable = self._rescuable, None
            try:
                self._checkpoints.is_idle(_EARLIER_WRITE_SECONDS)
                if not (folder / f"step-{step}" / CHECKPOINT_RECORD).exists() and self._state.has_finite_weights():
                    statistics.restore()  # The next step's forward pass may have run.
                    self._recorder.flush_to_disk()
                    writer = CheckpointWriter(folder, self._plan.card, alone, outage_minutes=0)
                    writer.save(step, self._state.tensors(), self._keep or _KEPT_WHILE_TRAINING)
                    writer.wait()
                    logger.info(f"Saved step {step} before ending.")
            except Exception as error:  # The first failure is the one to report.
                logger.debug(f"Step {step} could not be saved before ending: {error}")
