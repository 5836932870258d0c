"""Scoring one model file on a set of shards.

torch is imported only once there is something to score, so that a call from cron with nothing to do is instant.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.checks import eval_settings
from pipeline.config.schema import EvalConfig
from pipeline.data.shard_reader import ShardSet
from pipeline.evaluation.diagnosis import write_diagnosis
from pipeline.evaluation.scene import detection_limit
from pipeline.evaluation.scoring import score_scene
from pipeline.filesystem.files import write_json
from pipeline.store import results
from pipeline.store.results import Result, as_text

if TYPE_CHECKING:
    from pipeline.runtime.distributed import World

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    shards: ShardSet
    settings: EvalConfig
    plugins: Collection[str]
    device: str
    world: "World | None" = None  # under torchrun, where the other ranks help to detect

    @classmethod
    def open(
        cls, data: str, settings: dict[str, Any], plugins: Collection[str], device: str, world: "World | None" = None
    ) -> "Evaluator":
        """`data` is a dataset, which is then sharded, or its shards."""
        from pipeline.data.splits import open_for_evaluation

        checked = eval_settings(EvalConfig(), settings)
        return cls(open_for_evaluation(data), checked, plugins, device, world)

    @property
    def fitted_settings(self) -> EvalConfig:
        limit = self.settings.max_detections or detection_limit(self.shards.box_counts())
        return replace(self.settings, max_detections=limit)

    @property
    def conditions(self) -> Result:
        return results.conditions(self.shards.fingerprint, self.fitted_settings)

    def score(self, model: Path, out: Path | None, diagnose: bool = False) -> Result:
        from pipeline.evaluation.detection import DetectionTask, detect_together
        from pipeline.runtime.distributed import World
        from pipeline.runtime.hardware import choose_device, choose_dtype, dtype_name

        settings, world = self.fitted_settings, self.world or World(choose_device(self.device))
        measured = results.of_model(model) | self.conditions
        measured["dtype"] = dtype_name(choose_dtype(settings.precision, world.device))
        scene = detect_together(world, DetectionTask(model, self.shards, settings, self.plugins))
        result = score_scene(scene, settings.scorer, settings.max_detections) | measured
        if out:
            scene.write_results(out / results.DETECTIONS)
            if diagnose:
                write_diagnosis(scene, self.shards, result["max_detections"], out)
            write_json(out / results.METRICS, result)  # Last, since it marks the model as scored.
        logger.info(f"{model} on {len(self.shards):,} images: AP {as_text(result['AP'])}")
        return result
