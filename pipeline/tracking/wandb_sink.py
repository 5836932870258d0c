"""Weights & Biases, driven from a thread of its own so that it can neither hold training up nor stop it."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pipeline.config.schema import TrackingConfig
from pipeline.tracking.metrics_log import Row

logger = logging.getLogger(__name__)

Job = Literal["train", "eval"]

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


class WandbSink:
    """The trainer and the evaluator each have a W&B run, in one group: two writers to one run would lose history."""

    def __init__(self, tracking: TrackingConfig, run_dir: Path, run_id: str, config: dict[str, Any], job: Job) -> None:
        self._tracking, self._run_dir, self._run_id, self._config, self._job = tracking, run_dir, run_id, config, job
        self._finish_seconds = _UPLOAD_SECONDS if job == "eval" and tracking.upload_model else _FINISH_SECONDS
        self._work: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        if tracking.mode != "disabled":
            self._wandb = import_wandb()  # Not in the thread, where it would race with the caller's imports.
            self._thread.start()

    def log(self, row: Row) -> None:
        self.submit(lambda run: run.log(row))

    def submit(self, work: Callable[[Any], object]) -> None:
        """Have `work` called with W&B's run, in the background."""
        if self._thread.is_alive():
            self._work.put(work)

    def close(self) -> None:
        if self._thread.is_alive():
            self._work.put(None)
            self._thread.join(_CONNECT_SECONDS + _FINISH_SECONDS + self._finish_seconds)

    def _serve(self) -> None:
        # Tables and artifacts are staged here, so that the run folder has all that a later sync needs.
        staging = str(self._run_dir / "wandb")
        os.environ.setdefault(_DATA_DIR, staging)
        try:
            run = self._open()
            # W&B's own step starts again in each offline segment and cannot go back after a resume, so plots use ours.
            run.define_metric("*", step_metric="step")
            for work in iter(self._work.get, None):
                work(run)
            run.finish()
        except Exception as error:  # Whatever W&B raises, the run goes on.
            logger.warning(f"W&B stopped recording ({error}). The run folder still has every figure.")
        finally:
            if os.environ.get(_DATA_DIR) == staging:  # The caller may go on to another run.
                del os.environ[_DATA_DIR]

    def _open(self) -> Any:
        wandb = self._wandb

        # The config and the metrics are all that leaves the machine: no console, code, diff or list of packages.
        settings = wandb.Settings(
            reinit="create_new",  # A caller's own W&B run is left as it is.
            silent=True,
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_save_requirements=False,
            init_timeout=_CONNECT_SECONDS,
            finish_timeout=self._finish_seconds,
        )
        # In a sweep W&B imposes the trial's id, and looks for the AP there. So evaluation then continues that run.
        job = "train" if sweep_trial() else self._job
        name, suffix = self._tracking.name or self._run_dir.name, "" if job == "train" else f"-{job}"
        options: dict[str, Any] = {
            "project": project_name(self._tracking.project),
            "entity": self._tracking.entity or None,
            "tags": self._tracking.tags or None,
            "name": name + suffix,
            "id": self._run_id + suffix,
            "group": f"{name[:100]}-{self._run_id}",
            "job_type": job,
            "resume": "allow",
            "dir": self._run_dir,
            "config": self._config,
            "settings": settings,
        }
        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode if self._tracking.mode == "auto" else "offline"
        if mode == "disabled":
            return wandb.init(mode="disabled", settings=settings)
        if mode == "online" and wandb.login(prompt=False, verify=False):
            try:
                run = wandb.init(mode="online", **options)
                logger.info(f"W&B: {run.url}")
                return run
            except wandb.Error as error:
                logger.warning(f"W&B refused or did not answer ({error}). Recording offline.")
        return wandb.init(mode="offline", **options)
