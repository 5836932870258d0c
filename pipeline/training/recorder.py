"""What rank 0 writes as the run goes: rows of metrics, and models to score."""

from dataclasses import dataclass, field

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.drawing import contact_sheet, draw_boxes
from pipeline.files import copy_file, published
from pipeline.store.model_card import ModelCard
from pipeline.store.model_file import save_model
from pipeline.store.results import standing_result
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import MetricsLog, Row
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.sinks import Sinks

_PICTURED_IMAGES = 8


@dataclass(frozen=True)
class Recorder:
    run: RunFolder
    card: ModelCard
    metrics: MetricsLog
    sinks: Sinks
    progress: ProgressDisplay
    _awaited: list[int] = field(default_factory=list)  # the newest models that have no result yet

    def record(self, step: int, batch: Batch, row: Row | None) -> None:
        self.progress.advance(step)
        if step == 1:
            self._save_picture(batch)
        if row:
            self.metrics.append(row)
            self.sinks.log(row)
            self._show_new_result()
            self.progress.show(row)

    def publish(self, step: int, weights: dict[str, Tensor]) -> None:
        self.run.forget_result(step)  # A resumed run may replace a model that was already scored.
        save_model(self.run.model_file(step), self.card, weights)
        copy_file(self.run.model_file(step), self.run.model_file("last"))
        self._awaited[:] = *self._awaited[-2:], step

    def close(self) -> None:
        self.progress.close()
        self.sinks.close()

    def _show_new_result(self) -> None:
        for step in list(self._awaited):
            if result := standing_result(self.run.result_dir(step), {}):
                self.progress.show_ap(step, result["AP"])
                self._awaited.remove(step)

    def _save_picture(self, batch: Batch) -> None:
        arrays = (tensor[:_PICTURED_IMAGES].cpu().numpy() for tensor in (batch.images, *batch.targets[:3]))
        tiles = [
            draw_boxes(
                image, boxes[present], classes[present], [self.card.classes[index] for index in classes[present]]
            )
            for image, boxes, classes, present in zip(*arrays, strict=True)
        ]
        with published(self.run.batch_picture) as draft:
            contact_sheet(tiles, across=4 if tiles[0].width > 160 else 8).save(draft, quality=88)
