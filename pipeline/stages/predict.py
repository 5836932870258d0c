"""`yolov3 predict`: drawn images and videos, and one detections.json, in constant memory."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import cv2
import msgspec
import numpy as np
import torch

from pipeline.errors import UserError
from pipeline.files import published
from pipeline.images import SUFFIXES, BadImage
from pipeline.inference.detector import Detections, Detector, Prepared
from pipeline.inference.results import coco_rows
from pipeline.parallel import map_ahead
from pipeline.terminal import with_bar

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")

_Found = tuple[Path, int | None, Detections]  # a file, the frame if it is a video, and what is in it


def predict(detector: Detector, inputs: list[Path], out: Path) -> int:
    """A file that cannot be read is named, the others are still done, and the exit status is then 1."""
    targets = _targets(inputs, out)
    videos = {source: targets.pop(source) for source in list(targets) if source.suffix.lower() in VIDEO_SUFFIXES}
    unreadable: list[Path] = []
    results = itertools.chain(
        _images(detector, targets, unreadable),
        *(_video(detector, source, target, unreadable) for source, target in videos.items()),
    )
    count = 0
    with published(out / "detections.json") as draft, draft.open("wb") as file:
        file.write(b"[")
        for source, frame, found in results:
            place = {"file": str(source)} if frame is None else {"file": str(source), "frame": frame}
            for class_id, bbox, score in coco_rows(found):
                kind = {"name": detector.classes[class_id], "category_id": detector.card.category_ids[class_id]}
                file.write(b",\n" if count else b"\n")
                file.write(msgspec.json.encode(place | kind | {"bbox": bbox, "score": score}))
                count += 1
        file.write(b"\n]\n")
    print(f"{count:,} detections in {len(targets) + len(videos) - len(unreadable):,} files; see {out}")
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
        raise UserError(
            f"There is no image or video in {inputs[0]}. These are read: {' '.join(SUFFIXES + VIDEO_SUFFIXES)}"
        )
    taken, targets = {str(source.resolve()).lower() for source in names}, {}
    for source, name in names.items():
        suffix = (
            ".mp4"
            if name.suffix.lower() in VIDEO_SUFFIXES
            else name.suffix
            if name.suffix.lower() in SUFFIXES
            else ".jpg"
        )
        choices = (out / name.with_name(f"{name.stem}{f'-{n}' if n > 1 else ''}{suffix}") for n in itertools.count(1))
        targets[source] = next(choice for choice in choices if str(choice.resolve()).lower() not in taken)
        taken.add(str(targets[source].resolve()).lower())
    return targets


def _media(folder: Path, out: Path) -> list[Path]:
    """All but hidden files, and the drawings of an earlier call."""
    drawings = out.resolve() if out.resolve().is_relative_to(folder.resolve()) else None
    return sorted(
        path
        for path in folder.rglob("[!.]*")
        if path.suffix.lower() in SUFFIXES + VIDEO_SUFFIXES
        and path.is_file()
        and drawings not in path.resolve().parents
    )


def _images(detector: Detector, targets: dict[Path, Path], unreadable: list[Path]) -> Iterator[_Found]:
    def prepare(source: Path) -> tuple[Path, Prepared] | None:
        try:
            return source, detector.prepare(source)
        except BadImage as error:
            print(f"error: {error}. It is left out.", file=sys.stderr)
            unreadable.append(source)
            return None

    def taken(source: Path, image: Prepared) -> Prepared:
        waiting.append(source)
        return image

    def draw(pair: tuple[Path, Detections]) -> _Found:
        source, found = pair
        targets[source].parent.mkdir(parents=True, exist_ok=True)
        found.drawn_on(source).save(targets[source], quality=90)
        return source, None, found

    waiting: deque[Path] = deque()  # files that the detector has taken and not yet answered
    threads = torch.get_num_threads()
    prepared = filter(
        None, map_ahead(prepare, with_bar(targets, "Images", len(targets)), threads, detector.images_ahead)
    )
    results = ((waiting.popleft(), found) for found in detector.detect(itertools.starmap(taken, prepared)))
    return map_ahead(draw, results, threads, ahead=2 * threads)


def _video(detector: Detector, source: Path, target: Path, unreadable: list[Path]) -> Iterator[_Found]:
    capture = cv2.VideoCapture(str(source.resolve()))
    waiting: deque[np.ndarray] = deque()  # frames that the detector has taken and not yet answered

    def frames() -> Iterator[np.ndarray]:
        while (frame := capture.read()[1]) is not None:
            waiting.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            yield waiting[-1]

    results = detector.stream(frames())
    if (first := next(results, None)) is None:
        print(f"error: {source}: cannot be read as a video. It is left out.", file=sys.stderr)
        unreadable.append(source)
        return
    with published(target) as draft:
        rate, length = capture.get(cv2.CAP_PROP_FPS) or 25, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        writer = cv2.VideoWriter(str(draft.resolve()), cv2.VideoWriter.fourcc(*"mp4v"), rate, waiting[0].shape[1::-1])
        for number, found in enumerate(with_bar(itertools.chain([first], results), "Frames", length)):
            writer.write(cv2.cvtColor(np.asarray(found.drawn_on(waiting.popleft())), cv2.COLOR_RGB2BGR))
            yield source, number, found
        writer.release()
