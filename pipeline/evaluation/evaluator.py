"""Scoring one model file on a set of shards.

torch is imported only once there is something to score, so that a call from cron with nothing to do is instant.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.config.checks import eval_settings
from pipeline.config.schema import EvalConfig
from pipeline.data.classes import describe_classes, paired_classes
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError
from pipeline.evaluation.bootstrap import ap_interval
from pipeline.evaluation.diagnosis import write_diagnosis
from pipeline.evaluation.review_files import write_review
from pipeline.evaluation.scene import Scene, detection_limit
from pipeline.evaluation.scoring import score_scene
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import write_json
from pipeline.store import results
from pipeline.store.model_card import Card, identify
from pipeline.store.onnx_card import OnnxCard
from pipeline.store.results import Result, as_text
from pipeline.store.run_folder import METRICS

if TYPE_CHECKING:
    from pipeline.runtime.distributed import World

logger = logging.getLogger(__name__)


class DataChoice(NamedTuple):
    location: str  # a dataset, which is then sharded, or its shards
    split: str | None = None
    classes: list[str] | dict[str, str] = []  # as `data.classes`  # noqa: RUF012


@dataclass(frozen=True)
class Evaluator:
    shards: ShardSet
    settings: EvalConfig
    plugins: Collection[str]
    device: str
    world: "World | None" = None  # under torchrun, where the other ranks help to detect

    @classmethod
    def open(
        cls,
        data: DataChoice,
        settings: dict[str, Any],
        plugins: Collection[str],
        device: str,
        world: "World | None" = None,
    ) -> "Evaluator":
        from pipeline.data.splits import open_for_evaluation, with_known_classes

        checked = eval_settings(EvalConfig(), settings)
        shards = with_known_classes(open_for_evaluation(data.location, data.split), data.classes, "classes")
        return cls(shards, checked, plugins, device, world)

    @property
    def fitted_settings(self) -> EvalConfig:
        limit = self.settings.max_detections or detection_limit(self.shards.box_counts())
        return replace(self.settings, max_detections=limit)

    @property
    def conditions(self) -> Result:
        return results.conditions(self.shards.fingerprint, self.fitted_settings)

    def score(self, model: Place, out: Place | None, diagnose: bool = False) -> Result:
        return self._score(model, out, diagnose)[0]

    def score_and_review(self, model: Place, out: Path | None) -> Result:
        """`out` also gets a report, and a list of the labels that the model disagrees with."""
        result, scene, shards, card = self._score(model, out, diagnose=True)
        if out:
            from pipeline.evaluation.report import write_model_report  # matplotlib is slow to import.

            review = write_review(scene, shards, card.tones, out)
            write_model_report(model, str(self.shards.folder), result, review, out)
        return result

    def _score(self, model: Place, out: Place | None, diagnose: bool) -> tuple[Result, Scene, ShardSet, Card]:
        from pipeline.evaluation.detection import DetectionTask, detect_together
        from pipeline.runtime.distributed import World
        from pipeline.runtime.hardware import choose_device, choose_dtype, dtype_name

        settings, world = self.fitted_settings, self.world or World(choose_device(self.device))
        (card, sha256), dtype = identify(model), dtype_name(choose_dtype(settings.precision, world.device))
        measured = results.of_hash(sha256) | self.conditions
        measured["dtype"] = card.precision if isinstance(card, OnnxCard) else dtype
        shards, unshared = self._with_shared_classes(card)
        scene = detect_together(world, DetectionTask(model, shards, settings, self.plugins, self.device))
        result = score_scene(scene, settings.scorer, settings.max_detections) | measured | unshared
        result["per_class"] |= {
            name: None for name in result.get("only_in_model", []) if name not in result["per_class"]
        }
        result |= {"images": len(shards), "interval": ap_interval(scene, result["AP"], result["max_detections"])}
        if out:
            scene.write_results(out / results.DETECTIONS)
            if diagnose:
                write_diagnosis(scene, shards, result["max_detections"], out, card.tones)
            write_json(out / METRICS, result)  # Last, since it marks the model as scored.
        logger.info(f"{model} on {len(shards):,} images: AP {as_text(result['AP'])}{results.interval_text(result)}")
        return result, scene, shards, card

    def _with_shared_classes(self, card: Card) -> tuple[ShardSet, Result]:
        """Also gives the names of the classes that only one side has."""
        names = self.shards.manifest.classes
        if not (paired := paired_classes(card.classes, names, card.category_ids, self.shards.manifest.category_ids)):
            raise UserError(
                f"The model's {describe_classes(card.classes)} are not the {describe_classes(names)} of "
                f"{self.shards.folder}. Use a dataset with the model's classes, or rename its classes with "
                "--classes '{old: new}'."
            )
        unshared = {
            "only_in_model": [name for index, name in enumerate(card.classes) if index not in paired.values()],
            "only_in_data": [name for index, name in enumerate(names) if index not in paired],
        }
        shared = (
            self.shards.with_classes({index: names[index] for index in paired}) if unshared["only_in_data"] else None
        )
        return shared or self.shards, {side: classes for side, classes in unshared.items() if classes}
