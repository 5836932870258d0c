"""`yolov3 shard`: a labelled dataset to one folder of WebDataset tars for each split."""

from contextlib import ExitStack
from pathlib import Path

from pipeline.data.manifest import MANIFEST, Manifest, read_manifest
from pipeline.data.records import Split
from pipeline.data.shard_reader import ShardSet
from pipeline.data.shard_writer import source_stamp, write_split
from pipeline.data.sources.coco import read_splits
from pipeline.errors import UserError
from pipeline.files import published, remove_drafts
from pipeline.locks import locked

_FAULTS_SHOWN = 20


def shard(source: Path, out: Path, image_dir: Path | None = None) -> None:
    splits = read_splits(source, image_dir)
    write_shards(splits, [source_stamp(split) for split in splits], out)


def write_shards(splits: list[Split], stamps: list[str], out: Path) -> None:
    """Write the splits that changed. None is published until all are written."""
    is_new, lock = not out.exists(), out / ".lock"
    for split in splits:
        _refuse_foreign(out / split.name)
    try:
        with locked(lock, wait=True), ExitStack() as drafts:
            remove_drafts(out)
            manifests = [
                _current(out / split.name, stamp)
                or write_split(split, drafts.enter_context(published(out / split.name)), stamp)
                for split, stamp in zip(splits, stamps, strict=True)
            ]
    finally:
        if is_new and list(out.glob("*")) == [lock]:
            lock.unlink()
            out.rmdir()
    for split, manifest in zip(splits, manifests, strict=True):
        _report(manifest, out / split.name)


def _refuse_foreign(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    ours = read_manifest(folder).file_names if MANIFEST in names else set()
    if foreign := sorted(names - ours):
        raise UserError(f"{folder} holds files that are not our shards, such as {foreign[0]}. Choose another folder.")


def _current(folder: Path, stamp: str) -> Manifest | None:
    try:
        manifest = ShardSet(folder).manifest
    except UserError:
        return None
    return manifest if manifest.source_stamp == stamp else None


def _report(manifest: Manifest, folder: Path) -> None:
    print(f"{folder}: {manifest.images:,} images, {manifest.boxes:,} boxes, {len(manifest.classes):,} classes")
    for fault in manifest.left_out[:_FAULTS_SHOWN]:
        print(f"  left out {fault}")
    if len(manifest.left_out) > _FAULTS_SHOWN:
        print(f"  and {len(manifest.left_out) - _FAULTS_SHOWN:,} more, all listed in {folder / MANIFEST}")
