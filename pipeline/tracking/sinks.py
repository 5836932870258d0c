"""The places beyond metrics.jsonl that get a run's scalars: W&B, and TensorBoard if it is asked for."""

import importlib.util
from contextlib import ExitStack
from pathlib import Path

import msgspec

from pipeline.config.load import shareable
from pipeline.config.schema import Config, TrackingConfig
from pipeline.errors import missing_extra
from pipeline.filesystem.folders import written_locally
from pipeline.store.provenance import Provenance
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import Row
from pipeline.tracking.wandb_sink import Job, Outcome, WandbRun, WandbSink


def check_sinks(tracking: TrackingConfig) -> None:
    if tracking.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise missing_extra("tracking.tensorboard=true", "tensorboard")


def wandb_run_of(config: Config, provenance: Provenance, run: RunFolder, job: Job, folder: Path) -> WandbRun:
    """`folder` gets W&B's own files."""
    described = shareable(config) | {"provenance": msgspec.to_builtins(provenance)}
    return WandbRun(config.tracking, run.path.resolve().name, folder.resolve(), provenance.run_id, described, job)


class Sinks:
    def __init__(self, config: Config, provenance: Provenance, run: RunFolder, job: Job, resumed_step: int = 0) -> None:
        check_sinks(config.tracking)
        self._uploads = ExitStack()
        folder = self._uploads.enter_context(written_locally(run.path))
        self.wandb = WandbSink(wandb_run_of(config, provenance, run, job, folder))
        self._board = None
        if config.tracking.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # The purge hides the steps that a killed trainer logged past its last checkpoint.
            purge_step = resumed_step + 1 if job == "train" else None
            self._board = SummaryWriter(folder / "tensorboard" / job, purge_step=purge_step, max_queue=1000)

    def log_to_tensorboard(self, row: Row) -> None:
        if self._board:
            for name in row.keys() - {"step"}:
                self._board.add_scalar(name, row[name], row["step"])

    def close(self, outcome: Outcome = "finished") -> None:
        if self._board:
            self._board.close()
        self.wandb.close(outcome)
        self._uploads.close()
