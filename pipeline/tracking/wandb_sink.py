"""Weights & Biases, driven from a thread of its own so that it can neither hold training up nor stop it."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.config.schema import TrackingConfig
from pipeline.errors import UserError
from pipeline.tracking.metrics_log import Row

logger = logging.getLogger(__name__)

Job = Literal["train", "eval"]
Outcome = Literal["finished", "failed", "killed", "preempted"]  # as W&B names a run's states

_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255, "preempted": 1}
_DATA_DIR = "WANDB_DATA_DIR"
_CONNECT_SECONDS = 20
_FINISH_SECONDS = 20
_UPLOAD_SECONDS = 900  # for a model


def project_name(configured: str) -> str:
    return configured or os.environ.get("WANDB_PROJECT", "yolov3")


def sweep_trial() -> str:
    """The id that a sweep's agent gave this trial, if one started it."""
    return os.environ.get("WANDB_RUN_ID", "") if "WANDB_SWEEP_ID" in os.environ else ""


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def _wanted_mode(wandb: Any, tracking: TrackingConfig) -> str:
    return wandb.setup(wandb.Settings(silent=True)).settings.mode if tracking.mode == "auto" else tracking.mode


def describe_login(tracking: TrackingConfig) -> str:
    """Raises if a run would try to go online, and fail."""
    if tracking.mode != "auto":
        return tracking.mode
    if (mode := _wanted_mode(wandb := import_wandb(), tracking)) != "online":
        return mode
    try:
        if not wandb.login(prompt=False, verify=False):
            return "not logged in, so runs are recorded offline. For dashboards, run: wandb login"
        return f"logged in, with the entity {wandb.Api(timeout=_CONNECT_SECONDS).default_entity}"
    except Exception as error:  # The client raises many kinds.
        raise UserError(
            f"It refused or did not answer ({error}). Run `wandb login --relogin`, or set tracking.mode=offline."
        ) from None


def send_rows(rows: list[Row], run: Any, is_new: bool = False) -> int:
    """Log those that W&B lacks, and give their count. An offline segment cannot ask, so it takes only new rows."""
    if run.offline and not is_new:
        return 0
    last = run.summary.get("step", 0) if run.resumed else 0
    if last and run.summary.get("_step") != last:  # Release 0.1.0 numbered its rows from 0.
        rows = [row for row in rows if row["step"] > last]
    # The client drops the rows that the server's history has. That is surer than the summary, which is sent apart.
    for row in rows:
        run.log(row, step=int(row["step"]), commit=True)
    return sum(row["step"] > last for row in rows)


@dataclass(frozen=True)
class WandbRun:
    """The trainer and the evaluator each have a W&B run, in one group: two writers to one run would lose history."""

    tracking: TrackingConfig
    run_name: str
    folder: Path
    run_id: str
    config: dict[str, Any]
    job: Job

    @property
    def finish_seconds(self) -> int:
        return _UPLOAD_SECONDS if self.job == "eval" and self.tracking.upload_model else _FINISH_SECONDS

    @contextmanager
    def staging_in_run_folder(self) -> Iterator[None]:
        """Tables and artifacts would otherwise be copied to the user's home."""
        staging = str(self.folder / "wandb")
        os.environ.setdefault(_DATA_DIR, staging)
        try:
            yield
        finally:
            if os.environ.get(_DATA_DIR) == staging:  # The caller may go on to another run.
                del os.environ[_DATA_DIR]

    def open(self, mode: Literal["online", "offline", "disabled"]) -> Any:
        wandb = import_wandb()
        settings = wandb.Settings(
            reinit="create_new",  # A caller's own W&B run is left as it is.
            silent=True,
            # These keep the console, the code, the packages and the machine's names from being sent.
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_save_requirements=False,
            host="",
            program="yolov3",
            stop_fn=None if self.job == "train" else lambda: None,  # The Stop button is for training.
            init_timeout=_CONNECT_SECONDS,
            finish_timeout=self.finish_seconds,
            finish_timeout_raises=True,
        )
        # In a sweep W&B imposes the trial's id, and looks for the AP there. So evaluation then continues that run.
        job = "train" if sweep_trial() else self.job
        name, suffix = self.tracking.name or self.run_name, "" if job == "train" else f"-{job}"
        run = wandb.init(
            mode=mode,
            project=project_name(self.tracking.project),
            entity=self.tracking.entity or None,
            tags=self.tracking.tags or None,
            name=name + suffix,
            id=self.run_id + suffix,
            group=f"{name[:100]}-{self.run_id}",
            job_type=job,
            resume="allow",
            dir=self.folder,
            config=self.config,
            settings=settings,
        )
        run.define_metric("*", step_metric="step")  # An evaluator's results may come in any order.
        return run


def finish(run: Any, outcome: Outcome) -> None:
    if outcome == "preempted":
        run.mark_preempting()
    run.finish(_EXIT_CODES[outcome])


def _warn_of(error: Exception) -> None:
    logger.warning(f"W&B stopped recording ({error}). Send it the rest later with: yolov3 sync RUN")


class WandbSink:
    def __init__(self, wanted: WandbRun) -> None:
        self._wanted = wanted
        self._outcome: Outcome = "finished"
        self._has_failed = False
        self._work: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        if wanted.tracking.mode != "disabled":
            self._wandb = import_wandb()  # Not in the thread, where it would race with the caller's imports.
            self._thread.start()

    def submit(self, work: Callable[[Any], object]) -> None:
        """Have `work` called with W&B's run, in the background."""
        if self._thread.is_alive():
            self._work.put(work)

    def close(self, outcome: Outcome) -> None:
        if self._thread.is_alive():
            self._outcome = outcome
            self._work.put(None)
            self._thread.join(_CONNECT_SECONDS + _FINISH_SECONDS + self._wanted.finish_seconds)

    def _serve(self) -> None:
        try:
            with self._wanted.staging_in_run_folder():
                if run := self._open():
                    for work in iter(self._work.get, None):
                        self._attempt(work, run)
                    finish(run, self._outcome)
        except Exception as error:  # Whatever W&B raises, the run goes on.
            _warn_of(error)

    def _attempt(self, work: Callable[[Any], object], run: Any) -> None:
        """After a failure nothing more is sent, so that what W&B has stays a beginning that a sync can continue."""
        try:
            if not self._has_failed:
                work(run)
        except Exception as error:
            self._has_failed = True
            _warn_of(error)

    def _open(self) -> Any:
        wandb, wanted = self._wandb, self._wanted
        mode = _wanted_mode(wandb, wanted.tracking)
        if mode == "disabled":
            return None
        if mode == "online" and wandb.login(prompt=False, verify=False):
            try:
                run = wanted.open("online")
                logger.info(f"W&B: {run.url}")
                return run
            except wandb.Error as error:
                logger.warning(f"W&B refused or did not answer ({error}). Recording offline.")
        return wanted.open("offline")
