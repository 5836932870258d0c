"""A labelled dataset to one folder of WebDataset tars for each split, and a report."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.data.manifest import MANIFEST, DamagedShards, read_manifest
from pipeline.data.records import Split
from pipeline.data.report import REPORT, SAMPLES, report_text, write_samples
from pipeline.data.shard_reader import ShardSet
from pipeline.data.shard_writer import source_stamp, write_split
from pipeline.data.sources.layout import SPLITS
from pipeline.data.sources.recognise import read_splits
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.filesystem.files import atomic_write
from pipeline.filesystem.folders import remove_drafts
from pipeline.filesystem.locks import locked
from pipeline.runtime.terminal import with_bar

logger = logging.getLogger(__name__)

_ROWS_SHOWN = 20
# Object storage has no rename, so this file claims a folder while its manifest is absent.
_UNFINISHED = ".unfinished"


def shard(source: Path, out: str, image_dir: Path | None = None) -> None:
    folder = Folder(out)
    if folder.scheme.startswith("http"):
        raise UserError(f"{folder}: a web server cannot be written to. Shard to a folder, and serve that.")
    splits = read_splits(source, image_dir)
    write_shards(splits, [source_stamp(split) for split in splits], folder)


def write_shards(splits: list[Split], stamps: list[str], out: Folder) -> None:
    """Write the splits that changed. None is put in place until all are written."""
    _refuse_foreign(out, [split.name for split in splits])
    found = "".join(f"{split.name}: {note}\n" for split in splits for note in split.labels.notes)
    found += "".join(f"Not used: {note}\n" for split in splits for note in split.labels.unread)
    with _held(out), ExitStack() as drafts:
        shards = _whole_splits(out)
        changed = [
            (split, stamp)
            for split, stamp in zip(splits, stamps, strict=True)
            if split.name not in shards or shards[split.name].manifest.source_stamp != stamp
        ]
        if not changed and {REPORT, SAMPLES} <= out.names():
            logger.info(f"{found}{out} is up to date; see {out / REPORT}")
            return
        report, samples = (drafts.enter_context(_atomic_write(out, name)) for name in (REPORT, SAMPLES))
        for split, stamp in changed:
            draft = drafts.enter_context(_atomic_write(out, split.name))
            write_split(split, draft, stamp)
            shards[split.name] = ShardSet(Folder(draft))
        shards = {name: shards[name] for name in SPLITS if name in shards}
        findings = {name: part.findings() for name, part in shards.items()}
        report.write_text(f"{found}\n{report_text(shards, findings)}", "utf-8", "backslashreplace")
        write_samples(next(iter(shards.values())), samples)
        summary = f"{found}\n{report_text(shards, findings, _ROWS_SHOWN)}"
    logger.info(summary)
    for name in sorted(shards.keys() - {split.name for split in splits}):
        logger.info(f"{out / name} is from an earlier command, and was kept.")
    logger.info(f"Wrote {out}, with the whole report in {REPORT} and labelled samples in {SAMPLES}")


def _refuse_foreign(out: Folder, splits: list[str]) -> None:
    present = {name for name in out.names() if not name.startswith(".")}
    foreign = set() if any((out / name).has(MANIFEST) for name in present & set(SPLITS)) else present - set(splits)
    for split in present & set(splits):
        names = (out / split).names()
        if _UNFINISHED not in names:
            ours = read_manifest(out / split).file_names if MANIFEST in names else set()
            foreign |= {f"{split}/{name}" for name in names - ours if not name.startswith(".")}
    if foreign := foreign - {REPORT, SAMPLES}:
        raise UserError(f"{out} holds files that are not our shards, such as {min(foreign)}. Choose another folder.")


def _whole_splits(out: Folder) -> dict[str, ShardSet]:
    whole = {}
    for name in out.names() & set(SPLITS):
        with suppress(DamagedShards):
            whole[name] = ShardSet(out / name)
    return whole


@contextmanager
def _held(out: Folder) -> Iterator[None]:
    """One writer at a time in a local folder, which goes again if it was made for nothing."""
    if out.is_remote:
        yield
        return
    path = Path(out.location)
    is_new, lock = not path.exists(), path / ".lock"
    try:
        with locked(lock, wait=True):
            remove_drafts(path)
            yield
    finally:
        if is_new and list(path.glob("*")) == [lock]:
            lock.unlink()
            path.rmdir()


@contextmanager
def _atomic_write(out: Folder, name: str) -> Iterator[Path]:
    """As `files.atomic_write`, for object storage too."""
    if not out.is_remote:
        with atomic_write(Path(out.location, name)) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory() as staging:
        yield (draft := Path(staging, name))
        if draft.is_dir():
            _upload_split(draft, out / name)
        else:
            out.upload(draft)


def _upload_split(draft: Path, target: Folder) -> None:
    """The old manifest goes first and the new one comes last, so that nothing between looks whole."""
    files = sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST)
    (draft / _UNFINISHED).touch()
    target.upload(draft / _UNFINISHED)
    for name in sorted(target.names() - {_UNFINISHED}, key=lambda name: name != MANIFEST):
        target.remove(name)
    for path in with_bar(files, f"Uploading {draft.name}", len(files)):
        target.upload(path)
    target.remove(_UNFINISHED)
