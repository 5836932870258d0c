"""Running a detector over a set of shards, which hold all that scoring needs. Ranks may share the images."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pipeline.config.schema import DETECTOR_OPTIONS, EvalConfig
from pipeline.data.classes import paired_classes
from pipeline.data.order import share
from pipeline.data.records import ImageLabels, LabelSet
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError
from pipeline.evaluation.scene import Scene
from pipeline.filesystem.buckets import Place
from pipeline.inference.detector import Detector
from pipeline.inference.results import coco_columns
from pipeline.runtime.distributed import World
from pipeline.runtime.terminal import with_bar
from pipeline.store.onnx_card import is_onnx_file


class DetectionTask(NamedTuple):
    model: Place
    shards: ShardSet
    settings: EvalConfig
    plugins: Collection[str]
    device: str  # as it was asked for


def detect_together(world: World, task: DetectionTask) -> Scene:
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


def _detect_shares(world: World, task: DetectionTask) -> Scene:
    """Each rank takes whole batches, so the detections are those that one rank would give."""

    def own_share() -> tuple[list[ImageLabels], np.ndarray]:
        options = {key: getattr(task.settings, key) for key in DETECTOR_OPTIONS}
        firsts = share(range(0, len(task.shards), task.settings.batch_size), world.rank, world.size)
        # ONNX Runtime may lack the GPU that torch has, which is no mistake unless it was asked for.
        device = task.device if is_onnx_file(task.model) and world.size == 1 else str(world.device)
        detector = Detector.load(task.model, device=device, plugins=task.plugins, **options)
        return _detect(detector, task.shards.part(slice(firsts.start, firsts.stop)), firsts.start)

    return _as_scene(world.on_each(own_share), task.shards)


def detect_all(detector: Detector, shards: ShardSet) -> Scene:
    return _as_scene([_detect(detector, shards, 0)], shards)


def _detect(detector: Detector, shards: ShardSet, first_position: int) -> tuple[list[ImageLabels], np.ndarray]:
    """The labels, and the detections as the rows that a `Scene` takes."""
    manifest, card = shards.manifest, detector.card
    paired = paired_classes(card.classes, manifest.classes, card.category_ids, manifest.category_ids)
    dataset_class = np.full(len(card.classes), -1)
    dataset_class[list(paired.values())] = list(paired)
    detector = dataclasses.replace(detector, skipped_classes=np.flatnonzero(dataset_class < 0).tolist())
    labels: list[ImageLabels] = []

    def images() -> Iterator[bytes]:
        for sample in shards:
            labels.append(sample.labels)
            yield sample.image

    rows = bytearray()  # It grows in place, where joining arrays would hold everything twice.
    for position, found in enumerate(with_bar(detector.stream(images()), "Evaluating", len(shards)), first_position):
        columns = np.full(len(found), position), *coco_columns(found), np.take(dataset_class, found.class_ids)
        rows += np.column_stack(columns).tobytes()
    return labels, np.frombuffer(rows).reshape(-1, 7)


def _as_scene(shares: list[tuple[list[ImageLabels], np.ndarray]], shards: ShardSet) -> Scene:
    images, manifest = [image for labels, _ in shares for image in labels], shards.manifest
    rows = np.concatenate([rows for _, rows in shares]) if len(shares) > 1 else shares[0][1]
    return Scene(LabelSet(shards.folder, manifest.classes, manifest.category_ids, images), rows)
