"""What rank 0 writes as the run goes: rows of metrics, and models to score."""

from dataclasses import dataclass

from torch import Tensor

from pipeline.files import copy_file
from pipeline.store.model_card import ModelCard
from pipeline.store.model_file import save_model
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import MetricsLog, Row
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.wandb_sink import WandbSink


@dataclass(frozen=True)
class Recorder:
    run: RunFolder
    card: ModelCard
    metrics: MetricsLog
    wandb: WandbSink
    progress: ProgressDisplay

    def log(self, row: Row) -> None:
        self.metrics.append(row)
        self.wandb.log(row)
        self.progress.show(row)

    def publish(self, step: int, weights: dict[str, Tensor]) -> None:
        self.run.forget_result(step)  # A resumed run may replace a model that was already scored.
        save_model(self.run.model_file(step), self.card, weights)
        copy_file(self.run.model_file(step), self.run.model_file("last"))

    def close(self) -> None:
        self.progress.close()
        self.wandb.close()
