"""`yolov3 predict`: drawn images and videos, one detections.json and perhaps a dataset, in constant memory."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from pipeline.data.sources.layout import printable
from pipeline.errors import UserError
from pipeline.filesystem.files import atomic_write
from pipeline.imaging.images import SUFFIXES, BadImage
from pipeline.inference.detector import Detections, Detector, Prepared
from pipeline.inference.media import VideoFrame, is_video, media_files, no_media, open_video, video_frames
from pipeline.inference.prelabelling import Format, writing_dataset
from pipeline.inference.results import coco_columns
from pipeline.runtime.parallel import map_ahead
from pipeline.runtime.terminal import with_bar

logger = logging.getLogger(__name__)


class _Result(NamedTuple):
    found: Detections
    frame: np.ndarray | None = None


def predict(detector: Detector, inputs: list[Path], out: Path | None, draws: bool, form: Format | None) -> int:
    """A file that cannot be read is named, the others are still done, and the exit status is then 1."""
    out = out or next(path for number in itertools.count(1) if not (path := Path(f"predictions-{number}")).exists())
    targets = {source: target if draws else None for source, target in _targets(inputs, out).items()}
    videos = {source: targets.pop(source) for source in list(targets) if is_video(source)}
    unreadable: list[Path] = []
    results = itertools.chain(
        map(_Result, _images(detector, targets, unreadable)),
        *(_video(detector, source, target, unreadable) for source, target in videos.items()),
    )
    count = 0
    with (
        writing_dataset(out / "dataset", form, detector.card) if form else nullcontext() as dataset,
        atomic_write(out / "detections.json") as draft,
        draft.open("wb") as file,
    ):
        file.write(b"[")
        for found, frame in results:
            if dataset:
                dataset.add(found, frame)
            origin = {"file": printable(str(found.file))} | ({} if found.frame is None else {"frame": found.frame})
            columns = (column.tolist() for column in (found.class_ids, *coco_columns(found)))
            for class_id, bbox, score in zip(*columns, strict=True):
                kind = {"name": detector.classes[class_id], "category_id": detector.card.category_ids[class_id]}
                file.write(b",\n" if count else b"\n")
                file.write(msgspec.json.encode(origin | kind | {"bbox": bbox, "score": score}))
                count += 1
        file.write(b"\n]\n")
    print(f"{count:,} detections in {len(targets) + len(videos) - len(unreadable):,} files; see {out}")
    if form:
        print(f"The model-labelled dataset is in {out / 'dataset'}")
    return 1 if unreadable else 0


def _targets(inputs: list[Path], out: Path) -> dict[Path, Path]:
    """Where the drawing of each file goes. No two share a name, and none takes the place of an input."""
    names: dict[Path, Path] = {}
    for given in inputs:
        if not given.exists():
            raise UserError(f"{given}: no such file or folder. Check the path.")
        if out.resolve() == (given if given.is_dir() else given.parent).resolve():
            raise UserError(f"Drawings in {out} could overwrite {given}. Choose another folder for --out.")
        names |= (
            {path: path.relative_to(given) for path in _media(given, out)}
            if given.is_dir()
            else {given: Path(given.name)}
        )
    if not names:
        raise no_media(inputs[0])
    taken, targets = {str(source.resolve()).lower() for source in names}, {}
    for source, name in names.items():
        suffix = ".mp4" if is_video(name) else name.suffix if name.suffix.lower() in SUFFIXES else ".jpg"
        choices = (out / name.with_name(f"{name.stem}{f'-{n}' if n > 1 else ''}{suffix}") for n in itertools.count(1))
        targets[source] = next(choice for choice in choices if str(choice.resolve()).lower() not in taken)
        taken.add(str(targets[source].resolve()).lower())
    return targets


def _media(folder: Path, out: Path) -> list[Path]:
    """Without the drawings of an earlier call."""
    drawings = out.resolve() if out.resolve().is_relative_to(folder.resolve()) else None
    return [path for path in media_files(folder) if drawings not in path.resolve().parents]


def _images(detector: Detector, targets: dict[Path, Path | None], unreadable: list[Path]) -> Iterator[Detections]:
    def prepare(source: Path) -> Prepared | None:
        try:
            return detector.prepare(source)
        except BadImage as error:
            logger.error(f"{error}. It is left out.")
            unreadable.append(source)
            return None

    def draw(found: Detections) -> Detections:
        if found.file and (target := targets[found.file]):
            target.parent.mkdir(parents=True, exist_ok=True)
            found.drawn_on(found.file).save(target, quality=90)
        return found

    threads = detector.decoding_threads
    prepared = map_ahead(prepare, with_bar(targets, "Images", len(targets)), threads, detector.images_ahead)
    return map_ahead(draw, detector.detect(filter(None, prepared)), threads, ahead=2 * threads)


def _video(detector: Detector, source: Path, target: Path | None, unreadable: list[Path]) -> Iterator[_Result]:
    capture = open_video(source)
    waiting: deque[np.ndarray] = deque()  # frames that the detector has taken and not yet answered

    def frames() -> Iterator[VideoFrame]:
        try:
            for frame in video_frames(source, capture):
                waiting.append(frame.pixels)
                yield frame
        except BadImage as error:
            logger.error(f"{error}. What cannot be read is left out.")
            unreadable.append(source)

    results = detector.stream(frames())
    if (first := next(results, None)) is None:
        return
    rate, length = capture.get(cv2.CAP_PROP_FPS) or 25, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    framed = (
        _Result(found, waiting.popleft()) for found in with_bar(itertools.chain([first], results), "Frames", length)
    )
    if target is None:
        yield from framed
        return
    with atomic_write(target) as draft:
        writer = cv2.VideoWriter(str(draft.resolve()), cv2.VideoWriter.fourcc(*"mp4v"), rate, first.size)
        for result in framed:
            assert result.frame is not None
            writer.write(cv2.cvtColor(np.asarray(result.found.drawn_on(result.frame)), cv2.COLOR_RGB2BGR))
            yield result
        writer.release()
