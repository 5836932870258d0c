"""Weights & Biases, driven from a thread of its own so that it can neither hold training up nor stop it."""

import os
import queue
import threading
from pathlib import Path
from typing import Any

from pipeline.config.schema import TrackingConfig
from pipeline.tracking.metrics_log import Row

_CONNECT_SECONDS = 20
_FINISH_SECONDS = 20


class WandbSink:
    def __init__(self, tracking: TrackingConfig, run_dir: Path, run_id: str, config: dict[str, Any]) -> None:
        self._tracking, self._run_dir, self._run_id, self._config = tracking, run_dir, run_id, config
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        if tracking.mode != "disabled":
            self._thread.start()

    def log(self, row: Row) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def close(self) -> None:
        if self._thread.is_alive():
            self._rows.put(None)
            self._thread.join(_CONNECT_SECONDS + 2 * _FINISH_SECONDS)

    def _serve(self) -> None:
        try:
            run = self._open()
            # W&B's own step starts again in each offline segment and cannot go back after a resume, so plots use ours.
            run.define_metric("*", step_metric="step")
            for row in iter(self._rows.get, None):
                run.log(row)
            run.finish()
        except Exception as error:  # Whatever W&B raises, the run goes on.
            print(f"warning: W&B stopped recording ({error}). metrics.jsonl still has every row.")

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb  # Here, so that the first step does not wait for it.

        # The config and the metrics are all that leaves the machine: no console, code, diff or list of packages.
        settings = wandb.Settings(
            silent=True,
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_save_requirements=False,
            init_timeout=_CONNECT_SECONDS,
            finish_timeout=_FINISH_SECONDS,
        )
        name = self._tracking.name or self._run_dir.name
        options: dict[str, Any] = {
            "project": self._tracking.project or os.environ.get("WANDB_PROJECT", "yolov3"),
            "entity": self._tracking.entity or None,
            "tags": self._tracking.tags or None,
            "name": name,
            "id": self._run_id,
            "job_type": "train",
            "dir": self._run_dir,
            "config": self._config,
            "settings": settings,
        }
        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode if self._tracking.mode == "auto" else "offline"
        if mode == "disabled":
            return wandb.init(mode="disabled")
        if mode == "online" and wandb.login(prompt=False, verify=False):
            try:
                run = wandb.init(mode="online", resume="allow", **options)
                print(f"W&B: {run.url}")
                return run
            except wandb.Error as error:
                print(f"warning: W&B refused or did not answer ({error}). Recording offline.")
        return wandb.init(mode="offline", **options)
