"""What rank 0 writes as the run goes: rows of metrics, and models to score."""

from contextlib import suppress
from functools import partial

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.filesystem.files import atomic_write, link_file, write_bytes
from pipeline.filesystem.outages import riding_out
from pipeline.filesystem.sparing import Sparing
from pipeline.imaging.drawing import contact_sheet, draw_boxes
from pipeline.planning.plan import Plan
from pipeline.store.model_file import save_model
from pipeline.store.provenance import Provenance
from pipeline.store.results import standing_result
from pipeline.tracking.metrics_log import MetricsLog, Row, read_rows
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.sinks import Sinks
from pipeline.tracking.wandb_sink import Outcome, send_rows

_PICTURED_IMAGES = 8


class Recorder:
    def __init__(self, plan: Plan, provenance: Provenance, first_step: int) -> None:
        self._run, self._card, dataset = plan.run, plan.card, plan.dataset
        self._outage_minutes = plan.config.data.outage_minutes
        self._run.outcome_file.unlink(missing_ok=True)
        self.outcome: Outcome = "failed"  # until the trainer says otherwise
        self._metrics = MetricsLog(self._run.metrics_file, first_step)
        self._sinks = Sinks(plan.config, provenance, self._run, "train", first_step)
        self._sinks.wandb.submit(partial(send_rows, read_rows(self._run.metrics_file)))
        self._progress = ProgressDisplay(first_step, dataset.total_steps, dataset.order.steps_per_epoch)
        self._looks = Sparing()
        self._awaited: list[int] = []  # the newest models that have no result yet

    def record(self, step: int, batch: Batch, row: Row | None) -> None:
        self._progress.advance(step)
        if step == 1:
            riding_out(lambda: self._save_picture(batch), self._run.path, self._outage_minutes)
        if row:
            self._metrics.append(row)
            self._sinks.log_to_tensorboard(row)
            self._sinks.wandb.submit(partial(send_rows, [row], is_new=True))
            with suppress(OSError):  # It is only for show, and the next row tries again.
                self._looks.call(self._show_new_result)
            self._progress.show(row)

    def save_model(self, step: int, weights: dict[str, Tensor]) -> None:
        self._run.forget_result(step)  # A resumed run may replace a model that was already scored.
        save_model(self._run.model_file(step), self._card, weights)
        link_file(self._run.model_file(step), self._run.model_file("last"))
        self._awaited = [*self._awaited[-2:], step]

    def flush_to_disk(self) -> None:
        self._metrics.flush_to_disk()

    def close(self) -> None:
        self._progress.close()
        self._sinks.close(self.outcome)
        with suppress(OSError):  # A full disk may be why the run is ending.
            write_bytes(self._run.outcome_file, self.outcome.encode())

    def _show_new_result(self) -> None:
        for step in list(self._awaited):
            if result := standing_result(self._run.result_dir(step), {}):
                self._progress.show_ap(step, result["AP"])
                self._awaited.remove(step)

    def _save_picture(self, batch: Batch) -> None:
        arrays = (tensor[:_PICTURED_IMAGES].cpu().numpy() for tensor in (batch.images, *batch.targets[:3]))
        tiles = [
            draw_boxes(
                image, boxes[present], classes[present], [self._card.classes[index] for index in classes[present]]
            )
            for image, boxes, classes, present in zip(*arrays, strict=True)
        ]
        with atomic_write(self._run.batch_picture) as draft:
            contact_sheet(tiles, across=4 if tiles[0].width > 160 else 8).save(draft, quality=88)
