"""From the `data` settings to the training and validation shards."""

import dataclasses
import logging
import re
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.config.schema import GENERATED_SCENES, DataConfig
from pipeline.data.classes import describe_classes
from pipeline.data.manifest import MANIFEST
from pipeline.data.records import Split
from pipeline.data.scenes import write_scenes
from pipeline.data.shard_reader import ShardSet, open_validation
from pipeline.data.shard_writer import source_stamp
from pipeline.data.sharding import write_shards
from pipeline.data.sources.recognise import read_splits
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.filesystem.files import fingerprint
from pipeline.filesystem.urls import is_url

logger = logging.getLogger(__name__)

_EVALUATED_SPLITS = ("val", "test")
_SCENE_COUNTS = {"train": 512, "val": 128}
_GENERAL_NAMES = ("train", "data", "obj", "annotations", "labels")  # These say less than the folder above them.


def dataset_name(data: DataConfig) -> str:
    location = data.source or data.train
    path = Path(urlsplit(location).path) if is_url(location) else Path(location).resolve()
    names = (place.stem for place in (path, *path.parents) if place.stem.lower() not in _GENERAL_NAMES)
    return re.sub(r"\W+", "-", next(names, "")).strip("-") or "data"


def with_shard_folders(data: DataConfig) -> DataConfig:
    """The same settings with absolute `train` and `val` folders, sharding `source` first if that is needed."""
    train, val = data.train, data.val
    if not train:
        root = _sharded(data)
        train = (root / "train").location
        val = val or ((root / "val").location if (root / "val").has(MANIFEST) else "")
    train, val = (place if not place or is_url(place) else str(Path(place).resolve()) for place in (train, val))
    return dataclasses.replace(data, train=train, val=val)


def open_splits(data: DataConfig) -> tuple[ShardSet, ShardSet]:
    train, val = ShardSet(Folder(data.train, data)), open_validation(data)
    if sorted(train.manifest.classes) != sorted(val.manifest.classes):
        raise UserError(
            f"data.train has {describe_classes(train.manifest.classes)}, and data.val has "
            f"{describe_classes(val.manifest.classes)}. Give both splits the same categories."
        )
    return train if data.val else train.hold_out(data.holdout)[0], val


def require_validation_boxes(val: ShardSet) -> None:
    if not val.box_counts().any():
        raise UserError(
            f"None of the {len(val):,} validation images in {val.folder} has a box, so no AP could be measured. "
            "Check their labels, or give another data.val or a larger data.holdout."
        )


def open_for_evaluation(location: str) -> ShardSet:
    """One split's shards. Of a dataset, or a folder of splits, the validation split, and otherwise its only one."""
    folder = Folder(location)
    if folder.has(MANIFEST):
        return ShardSet(folder)
    if folder.is_remote or any((folder / name).has(MANIFEST) for name in ("train", *_EVALUATED_SPLITS)):
        shards = ShardSet(next((folder / name for name in _EVALUATED_SPLITS if (folder / name).has(MANIFEST)), folder))
    else:
        splits = {split.name: split for split in read_splits(Path(location))}
        name = next((name for name in _EVALUATED_SPLITS if name in splits), next(iter(splits)))
        shards = ShardSet(_write([splits[name]], DataConfig(source=location)) / name)
    logger.info(f"Evaluating on {shards.folder}")
    return shards


def reopen_validation(data: DataConfig, moved_to: str) -> ShardSet:
    """A run's validation images, from a new place: that of its split's shards, of all its shards or of its dataset."""
    if Folder(moved_to, data).has(MANIFEST):
        return open_validation(dataclasses.replace(data, **{"val" if data.val else "train": moved_to}))  # type: ignore[arg-type]
    return open_validation(with_shard_folders(dataclasses.replace(data, source=moved_to, train="", val="")))


def _sharded(data: DataConfig) -> Folder:
    if not data.source:
        raise UserError("There is no data to train on. Set data.source to a dataset, or data.train to its shards.")
    if is_url(data.source) or Path(data.source, "train", MANIFEST).is_file():
        return Folder(data.source, data)
    source = Path(data.source)
    if data.source == GENERATED_SCENES:
        source = Path(data.shards_dir, "scenes-source")
        if not source.exists():
            write_scenes(source, _SCENE_COUNTS)
    splits = read_splits(source)
    splits = [split for split in splits if split.name != "test"] or splits
    if len(splits) == 1:
        splits[0].name = "train"
    if not any(split.name == "train" for split in splits):
        raise UserError(f"{source} has no training split. Name a label file to train on.")
    return _write(splits, data)


def _write(splits: list[Split], data: DataConfig) -> Folder:
    """The folder follows the content, so edited labels get new shards and earlier runs keep theirs."""
    stamps = [source_stamp(split) for split in splits]
    root = Folder(data.shards_dir, data) / f"{dataset_name(data)}-{fingerprint(stamps)[:8]}"
    write_shards(splits, stamps, root)
    return root
