"""From the `data` settings to the training and validation shards."""

import dataclasses
import re
from pathlib import Path

from pipeline.config.schema import GENERATED_SCENES, DataConfig
from pipeline.data.classes import describe_classes
from pipeline.data.manifest import MANIFEST
from pipeline.data.scenes import write_scenes
from pipeline.data.shard_reader import ShardSet, open_validation
from pipeline.data.shard_writer import source_stamp
from pipeline.data.sources.coco import read_splits
from pipeline.errors import UserError
from pipeline.files import fingerprint
from pipeline.stages.shard import write_shards

_SCENE_COUNTS = {"train": 512, "val": 128}


def dataset_name(data: DataConfig) -> str:
    path = Path(data.source).resolve() if data.source else Path(data.train).resolve().parent
    return re.sub(r"\W+", "-", path.stem).strip("-") or "data"


def with_shard_folders(data: DataConfig) -> DataConfig:
    """The same settings with absolute `train` and `val` folders, sharding `source` first if that is needed."""
    train, val = data.train, data.val
    if not train:
        root = _sharded(data)
        train, val = str(root / "train"), val or (str(root / "val") if (root / "val").is_dir() else "")
    return dataclasses.replace(data, train=str(Path(train).resolve()), val=val and str(Path(val).resolve()))


def open_splits(data: DataConfig) -> tuple[ShardSet, ShardSet]:
    train, val = ShardSet(Path(data.train)), open_validation(data)
    if sorted(train.manifest.classes) != sorted(val.manifest.classes):
        raise UserError(
            f"data.train has {describe_classes(train.manifest.classes)}, and data.val has "
            f"{describe_classes(val.manifest.classes)}. Give both splits the same categories."
        )
    return train if data.val else train.hold_out(data.holdout)[0], val


def _sharded(data: DataConfig) -> Path:
    if not data.source:
        raise UserError("There is no data to train on. Set data.source to a dataset, or data.train to its shards.")
    source = Path(data.source)
    if data.source == GENERATED_SCENES:
        source = Path(data.shards_dir, "scenes-source")
        if not source.exists():
            write_scenes(source, _SCENE_COUNTS)
    if (source / "train" / MANIFEST).is_file():
        return source
    splits = [split for split in read_splits(source) if split.name != "test" or source.is_file()]
    if len(splits) == 1:
        splits[0].name = "train"
    if not any(split.name == "train" for split in splits):
        raise UserError(f"{source} has no training split. Name a label file to train on.")
    # The folder follows the content, so edited labels get new shards and earlier runs keep theirs.
    stamps = [source_stamp(split) for split in splits]
    root = Path(data.shards_dir, f"{dataset_name(data)}-{fingerprint(stamps)[:8]}")
    write_shards(splits, stamps, root)
    return root
