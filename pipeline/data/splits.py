"""From the `data` settings to the training and validation shards."""

import dataclasses
import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.config.schema import GENERATED_SCENES, DataConfig
from pipeline.data.classes import clean_name, describe_classes, paired_classes
from pipeline.data.manifest import MANIFEST
from pipeline.data.records import Split
from pipeline.data.scenes import write_scenes
from pipeline.data.shard_reader import ShardSet, open_validation, select_classes
from pipeline.data.shard_writer import source_stamp
from pipeline.data.sharding import write_shards
from pipeline.data.sources.joining import join
from pipeline.data.sources.recognise import read_splits
from pipeline.data.storage import Folder
from pipeline.errors import UserError, did_you_mean
from pipeline.filesystem.files import cache_dir, fingerprint
from pipeline.filesystem.urls import is_url

logger = logging.getLogger(__name__)

_EVALUATED_SPLITS = ("val", "test", "train")
_CALIBRATION_SPLITS = ("train", "val", "test")
_NAMED_SOURCES = 3
_SCENE_COUNTS = {"train": 512, "val": 128}
# These say less than the folder above them.
_GENERAL_NAMES = ("train", "data", "obj", "annotations", "labels", "classes")


def dataset_name(data: DataConfig) -> str:
    names = [_name_of(location) for location in data.sources or [data.train]]
    return "+".join(names[:_NAMED_SOURCES])


def _name_of(location: str) -> str:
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
    stored = ShardSet(Folder(data.train, data))
    train, val = with_known_classes(stored, data.classes, "data.classes"), open_validation(data)
    paired = paired_classes(
        train.manifest.classes, val.manifest.classes, train.manifest.category_ids, val.manifest.category_ids
    )
    if unknown := [name for index, name in enumerate(val.manifest.classes) if index not in paired]:
        raise UserError(
            f"data.val has {describe_classes(unknown)} that data.train lacks. Give both splits the same names, "
            "or list the classes to keep in data.classes."
        )
    return train if data.val else train.hold_out(data.holdout)[0], val


def with_known_classes(shards: ShardSet, classes: list[str] | dict[str, str], key: str) -> ShardSet:
    known = list(map(clean_name, shards.manifest.classes))
    for name in (name for name in classes if clean_name(name) not in known):
        raise UserError(
            f"{key}: '{name}' is not among the {describe_classes(known)} of {shards.folder}.{did_you_mean(name, known)}"
        )
    return select_classes(shards, classes)


def require_validation_boxes(val: ShardSet) -> None:
    if not (val.manifest.boxes and val.box_counts().any()):
        raise UserError(
            f"None of the {len(val):,} validation images in {val.folder} has a box, so no AP could be measured. "
            "Check their labels, or give another data.val or a larger data.holdout."
        )


def open_for_evaluation(location: str, split: str | None = None) -> ShardSet:
    """One split's shards. Unless it is named, that is the validation split, the test split or the only one."""
    return _open_first_of(location, [split] if split else _EVALUATED_SPLITS, "Evaluating")


def open_for_calibration(location: str) -> ShardSet:
    """The training split, so that the images which are scored play no part. Without one, those that there are."""
    return _open_first_of(location, _CALIBRATION_SPLITS, "Calibrating")


def _open_first_of(location: str, wanted: Sequence[str], purpose: str) -> ShardSet:
    if (folder := Folder(location)).has(MANIFEST):
        return ShardSet(folder)
    sharded = [name for name in _EVALUATED_SPLITS if (folder / name).has(MANIFEST)]
    splits = {} if sharded or folder.is_remote else {found.name: found for found in read_splits(Path(location))}
    if not (name := next((name for name in wanted if name in (sharded or splits)), None)):
        raise UserError(f"{folder} has no {wanted[0]} split. It has: {', '.join(sharded or splits) or 'none'}.")
    shards = ShardSet((_write([splits[name]], DataConfig(source=location)) if splits else folder) / name)
    logger.info(f"{purpose} on {shards.folder}")
    return shards


def reopen_validation(data: DataConfig, moved_to: str) -> ShardSet:
    """A run's validation images, from a new place: that of its split's shards, of all its shards or of its dataset."""
    if Folder(moved_to, data).has(MANIFEST):
        return open_validation(dataclasses.replace(data, **{"val" if data.val else "train": moved_to}))  # type: ignore[arg-type]
    return open_validation(with_shard_folders(dataclasses.replace(data, source=moved_to, train="", val="")))


def _sharded(data: DataConfig) -> Folder:
    if not (sources := data.sources):
        raise UserError("There is no data to train on. Set data.source to a dataset, or data.train to its shards.")
    shards = [source for source in sources if is_url(source) or Path(source, "train", MANIFEST).is_file()]
    if shards and len(sources) > 1:
        raise UserError(
            f"data.source: {shards[0]} holds shards, which cannot be joined. Name the dataset that they came from."
        )
    if shards:
        return Folder(shards[0], data)
    datasets: dict[str, list[Split]] = {}
    for number, source in enumerate(sources, 1):
        if any(Path(source).resolve() == Path(earlier).resolve() for earlier in sources[: number - 1]):
            raise UserError(f"data.source names {source} twice. Leave one out.")
        name = _name_of(source)
        datasets[f"{name}.{number}" if name in datasets else name] = _training_splits(source, data, len(sources) > 1)
    splits = join(datasets) if len(datasets) > 1 else next(iter(datasets.values()))
    if len(splits) == 1:
        splits[0].name = "train"
    return _write(sorted(splits, key=lambda split: split.name), data)


def _training_splits(location: str, data: DataConfig, is_one_of_several: bool) -> list[Split]:
    source = Path(location)
    if location == GENERATED_SCENES:
        source = (cache_dir() if is_url(data.shards_dir) else Path(data.shards_dir)) / "scenes-source"
        if not source.exists():
            write_scenes(source, _SCENE_COUNTS)
    *splits, last = read_splits(source)
    if splits and last.name == "test":
        splits[-1].labels.unread.append(
            f"training passes over the test split's {len(last.labels.images):,} images; "
            f"score a model on them with: yolov3 eval MODEL --data {shlex.quote(str(source))} --split test"
        )
    else:
        splits.append(last)
    if len(splits) == 1 and not (is_one_of_several and splits[0].name == "val"):
        splits[0].name = "train"
    return splits


def _write(splits: list[Split], data: DataConfig) -> Folder:
    """The folder follows the content, so edited labels get new shards and earlier runs keep theirs."""
    stamps = [source_stamp(split) for split in splits]
    root = Folder(data.shards_dir, data) / f"{dataset_name(data)}-{fingerprint(stamps)[:8]}"
    write_shards(splits, stamps, root)
    return root
