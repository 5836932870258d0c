"""Running a detector over a set of shards, which hold all that scoring needs. Ranks may share the images."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.config.schema import DETECTOR_OPTIONS, EvalConfig
from pipeline.data.classes import describe_classes, match_classes
from pipeline.data.order import share
from pipeline.data.records import ImageLabels, LabelSet
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError
from pipeline.evaluation.scoring import Detection
from pipeline.inference.detector import Detector
from pipeline.inference.results import coco_rows
from pipeline.runtime.distributed import World
from pipeline.runtime.terminal import with_bar

logger = logging.getLogger(__name__)


class DetectionTask(NamedTuple):
    model: Path
    shards: ShardSet
    settings: EvalConfig
    plugins: Collection[str]


def detect_together(world: World, task: DetectionTask) -> tuple[LabelSet, list[Detection]]:
    """Rank 0 calls this while the others are in `help_detect`."""
    world.on_main(lambda: task)
    return _detect_shares(world, task)


def help_detect(world: World) -> None:
    """Take a share of each of rank 0's tasks, until it calls `dismiss_helpers`."""
    while task := world.on_main(lambda: None):
        with suppress(UserError, OSError):  # Rank 0 has it too, and says so.
            _detect_shares(world, task)


def dismiss_helpers(world: World) -> None:
    world.on_main(lambda: None)


def _detect_shares(world: World, task: DetectionTask) -> tuple[LabelSet, list[Detection]]:
    """Each rank takes whole batches, so the detections are those that one rank would give."""

    def own_share() -> tuple[LabelSet, list[Detection]]:
        options = {key: getattr(task.settings, key) for key in DETECTOR_OPTIONS}
        firsts = share(range(0, len(task.shards), task.settings.batch_size), world.rank, world.size)
        detector = Detector.load(task.model, device=str(world.device), plugins=task.plugins, **options)
        return detect_all(detector, task.shards.part(slice(firsts.start, firsts.stop)))

    (truth, detections), *others = world.on_each(own_share)
    for more_truth, more_detections in others:
        truth.images += more_truth.images
        detections += more_detections
    return truth, detections


def detect_all(detector: Detector, shards: ShardSet) -> tuple[LabelSet, list[Detection]]:
    """The labels and the detections, both with the dataset's own ids."""
    category_of_class = _categories(detector.classes, shards)
    labels: list[ImageLabels] = []

    def images() -> Iterator[bytes]:
        for sample in shards:
            labels.append(sample.labels)
            yield sample.image

    detections = [
        Detection(labels[position].image_id, category_of_class[class_id], bbox, score)
        for position, found in enumerate(with_bar(detector.stream(images()), "Evaluating", len(shards)))
        for class_id, bbox, score in coco_rows(found)
    ]
    return LabelSet(shards.folder, shards.manifest.classes, shards.manifest.category_ids, labels), detections


def _categories(classes: list[str], shards: ShardSet) -> list[int]:
    match = match_classes(classes, shards.manifest.classes)
    if match is None:
        raise UserError(
            f"The model's {describe_classes(classes)} match the {describe_classes(shards.manifest.classes)} of "
            f"{shards.folder} neither by name nor by order. Use a dataset with the model's classes."
        )
    if match.differences:
        logger.warning(f"Classes are matched by order, taking {', '.join(match.differences)}.")
    return [shards.manifest.category_ids[index] for index in match.dataset_index]
