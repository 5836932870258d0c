"""What rank 0 writes as the run goes: rows of metrics, and models to score."""

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.filesystem.files import atomic_write, copy_file, write_json
from pipeline.imaging.drawing import contact_sheet, draw_boxes
from pipeline.planning.plan import Plan
from pipeline.store.model_file import save_model
from pipeline.store.results import standing_result
from pipeline.store.run_folder import Provenance
from pipeline.tracking.metrics_log import MetricsLog, Row
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.sinks import Sinks

_PICTURED_IMAGES = 8


class Recorder:
    def __init__(self, plan: Plan, provenance: Provenance, first_step: int) -> None:
        self._run, self._card, dataset = plan.run, plan.card, plan.dataset
        if not plan.config.data.val and not first_step:
            held_out = [{"image_id": image.labels.image_id, "file_name": image.labels.file_name} for image in plan.val]
            write_json(self._run.path / "holdout.json", held_out)
        self._metrics = MetricsLog(self._run.metrics_file, first_step)
        self._sinks = Sinks(plan.config, provenance, self._run, "train", first_step)
        self._progress = ProgressDisplay(first_step, dataset.total_steps, dataset.order.steps_per_epoch)
        self._awaited: list[int] = []  # the newest models that have no result yet

    def record(self, step: int, batch: Batch, row: Row | None) -> None:
        self._progress.advance(step)
        if step == 1:
            self._save_picture(batch)
        if row:
            self._metrics.append(row)
            self._sinks.log(row)
            self._show_new_result()
            self._progress.show(row)

    def save_model(self, step: int, weights: dict[str, Tensor]) -> None:
        self._run.forget_result(step)  # A resumed run may replace a model that was already scored.
        save_model(self._run.model_file(step), self._card, weights)
        copy_file(self._run.model_file(step), self._run.model_file("last"))
        self._awaited = [*self._awaited[-2:], step]

    def flush_to_disk(self) -> None:
        self._metrics.flush_to_disk()

    def close(self) -> None:
        self._progress.close()
        self._sinks.close()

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
