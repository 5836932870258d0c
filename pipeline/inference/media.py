"""The images in folders and videos."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.errors import UserError
from pipeline.imaging.images import SUFFIXES, BadImage, ImageSource

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
_SLACK_FRAMES, _SLACK_SECONDS = 3, 0.25  # The sound may last a little longer than the picture.


class VideoFrame(NamedTuple):
    pixels: np.ndarray  # RGB
    file: Path
    number: int


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def media_files(folder: Path) -> list[Path]:
    """The images and videos at any depth, by name, without hidden files."""
    found = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES + VIDEO_SUFFIXES)
    return sorted(path for path in found if path.is_file())


def no_media(folder: Path) -> UserError:
    return UserError(f"There is no image or video in {folder}. These are read: {' '.join(SUFFIXES + VIDEO_SUFFIXES)}")


def open_video(path: Path) -> cv2.VideoCapture:
    return cv2.VideoCapture(str(path.resolve()))  # Absolute, so that no name is taken for a URL.


def video_frames(path: Path, capture: cv2.VideoCapture) -> Iterator[VideoFrame]:
    """After the last frame that can be read, a video that is cut short raises."""
    number, seconds = 0, 0.0
    while (frame := capture.read()[1]) is not None:
        seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        yield VideoFrame(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), path, number)
        number += 1
    if not number:
        raise BadImage(f"{path}: cannot be read as a video")
    # Some containers state only a duration, and their frames may come unevenly. So the time must fall short too.
    stated, rate = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    if stated - max(number, seconds * rate) > max(_SLACK_FRAMES, _SLACK_SECONDS * rate):
        raise BadImage(f"{path}: is cut short or damaged, and ends after {number:,} of its {stated:,} frames")


def images_in(sources: Iterable[ImageSource | VideoFrame]) -> Iterator[ImageSource | VideoFrame]:
    """The same images, with a folder's files and a video's frames in its place."""
    for source in sources:
        if not isinstance(source, str | Path):
            yield source
        elif (path := Path(source)).is_dir():
            if not (files := media_files(path)):
                raise no_media(path)
            yield from images_in(files)
        elif is_video(path):
            yield from video_frames(path, open_video(path))
        else:
            yield source
