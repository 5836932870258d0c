"""The review of a dataset's labels as files: a CSV of all the suspects, and a picture of each of the first."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.shard_reader import ShardSet
from pipeline.evaluation.review import Suspect, find_suspects
from pipeline.evaluation.scene import Scene
from pipeline.filesystem.files import atomic_write
from pipeline.imaging import boxes
from pipeline.imaging.drawing import LABELLED, SEEN, draw_in_colours
from pipeline.imaging.images import PADDING, load_picture, paste
from pipeline.imaging.tones import Tones

REVIEW = "label-review.csv"
_PICTURES, _SIDE, _CONTEXT, _MOST_ZOOM = 48, 320, 2.5, 6
_COLUMNS = ["rank", "fault", "suspicion", "file_name", "image_id", "annotation_id"]
_COLUMNS += [f"{side}{key}" for side in ("label_", "model_") for key in ("class", "x", "y", "width", "height")]
_COLUMNS += ["model_score", "picture"]


class PicturedSuspect(NamedTuple):
    fault: str
    labelled: str | None  # a class
    seen: str
    file_name: str
    picture: str


class Review(NamedTuple):
    count: int  # type: ignore[assignment]
    pictured: list[PicturedSuspect]


def write_review(scene: Scene, shards: ShardSet, tones: Tones, folder: Path) -> Review:
    suspects, pictured = find_suspects(scene), []
    with atomic_write(folder / REVIEW) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        (table := csv.writer(file)).writerow(_COLUMNS)
        for rank, suspect in enumerate(suspects, 1):
            image, picture = scene.images[suspect.image], f"suspect-{rank:02d}.jpg" * (rank <= _PICTURES)
            label_id = None if suspect.label is None else image.annotations[suspect.label].id
            labelled, seen = _sides(suspect, scene)
            cells = [rank, suspect.fault, round(suspect.suspicion, 3), image.file_name, image.image_id, label_id]
            cells += [*(labelled or [None] * 5), *seen, round(scene.rows[suspect.detection, 5], 3), picture]
            table.writerow(map(_as_text, cells))
            if picture:
                _save_picture(suspect, scene, shards, tones, folder / picture)
                pictured.append(
                    PicturedSuspect(suspect.fault, labelled[0] if labelled else None, seen[0], image.file_name, picture)
                )
    for rank in range(len(pictured) + 1, _PICTURES + 1):  # of an earlier review
        (folder / f"suspect-{rank:02d}.jpg").unlink(missing_ok=True)
    return Review(len(suspects), pictured)


def _sides(suspect: Suspect, scene: Scene) -> tuple[list, list]:
    """The class and the bbox of the label, if there is one, and of what the model sees."""
    names, (_, *bbox, _, number) = scene.truth.classes, scene.rows[suspect.detection].tolist()
    seen = [names[int(number) - 1], *(round(value, 1) for value in bbox)]
    if suspect.label is None:
        return [], seen
    label = scene.images[suspect.image].annotations[suspect.label]
    return [names[scene.class_numbers[label.category_id] - 1], *label.bbox], seen


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _save_picture(suspect: Suspect, scene: Scene, shards: ShardSet, tones: Tones, path: Path) -> None:
    labelled, seen = _sides(suspect, scene)
    corners = boxes.corners_from_coco([side[1:] for side in (seen, labelled) if side])
    picture = load_picture(shards.read(scene.positions[suspect.image], 1)[0].image, tones=tones)
    inside = boxes.clip(corners, (0, 0, *picture.size))
    lows, highs = inside[:, :2].min(axis=0), inside[:, 2:].max(axis=0)
    zoom = max(_SIDE / max(picture.size), min(_SIDE / (_CONTEXT * max(1, *(highs - lows))), _MOST_ZOOM))
    size = (np.array(picture.size) * zoom).round().clip(1)
    spare = _SIDE - size
    left, top = (
        np.where(spare > 0, spare / 2, (_SIDE / 2 - zoom * (lows + highs) / 2).clip(spare, 0)).astype(int).tolist()
    )
    canvas = np.full((_SIDE, _SIDE, 3), PADDING, np.uint8)
    placement = paste(picture, canvas, (left, top), (int(size[0]), int(size[1])), (0, 0, _SIDE, _SIDE))
    drawn = draw_in_colours(canvas, placement.to_canvas(corners), [SEEN, LABELLED][: len(corners)], line=3)
    with atomic_write(path) as draft:
        drawn.save(draft, quality=88)
