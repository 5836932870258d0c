"""The dataset report: what a user should know about the labels before training on them."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.data.anchors import anchor_coverage, fit_anchors, sizes_in_input
from pipeline.data.findings import Findings
from pipeline.data.fitted_tones import fit_tones
from pipeline.data.records import CROWD, training_boxes
from pipeline.data.shard_reader import ShardSet
from pipeline.imaging.drawing import contact_sheet, draw_boxes
from pipeline.imaging.images import fit, load_picture
from pipeline.runtime.terminal import table_text

REPORT, SAMPLES = "dataset-report.txt", "dataset-samples.jpg"
_ANCHOR_SETUPS = {"quick": (6, 320), "coco": (9, 640)}  # anchors and input size, by recipe
_TILE, _TILES_ACROSS, _TILES = (400, 300), 4, 12


def report_text(splits: dict[str, ShardSet], findings: dict[str, Findings], most_rows: int | None = None) -> str:
    """With `most_rows`, long lists are cut short for a terminal."""
    parts = [_split_table(splits, findings), _class_table(splits, findings, most_rows)]
    box_sizes = next(iter(splits.values())).box_sizes()
    if len(box_sizes):
        parts += [_size_table(box_sizes), _anchor_table(box_sizes)]
    lists = {f"Left out of {name}": found.left_out for name, found in findings.items()}
    lists |= {f"Adjusted in {name}": found.adjusted for name, found in findings.items()}
    for title, lines in (lists | dict(_warnings(splits, findings))).items():
        shown = lines[:most_rows] + [f"and {len(lines) - len(lines[:most_rows]):,} more"] * (lines[:most_rows] != lines)
        parts += [f"{title} ({len(lines):,}):\n" + "".join(f"  {line}\n" for line in shown)] if lines else []
    return "\n".join(parts)


def _split_table(splits: dict[str, ShardSet], findings: dict[str, Findings]) -> str:
    rows = [
        (name, len(splits[name]), found.backgrounds, sum(found.class_boxes), found.ignored_boxes, len(found.left_out))
        for name, found in findings.items()
    ]
    return table_text(["Split", "Images", "Without labels", "Boxes", "Crowd or difficult", "Left out"], rows)


def _class_counts(splits: dict[str, ShardSet], findings: dict[str, Findings]) -> dict[str, dict[str, tuple[int, int]]]:
    """Images and boxes, by class and then by split."""
    counts: dict[str, dict[str, tuple[int, int]]] = {}
    for split, found in findings.items():
        for name, images, boxes in zip(
            splits[split].manifest.classes, found.class_images, found.class_boxes, strict=True
        ):
            before = counts.setdefault(name, dict.fromkeys(splits, (0, 0)))[split]
            counts[name][split] = before[0] + images, before[1] + boxes
    return counts


def _class_table(splits: dict[str, ShardSet], findings: dict[str, Findings], most_rows: int | None) -> str:
    rows = [(name, *itertools.chain(*counts.values())) for name, counts in _class_counts(splits, findings).items()]
    columns = ["Class", *(f"{split} {kind}" for split in splits for kind in ("images", "boxes"))]
    more = len(rows) - len(rows[:most_rows])
    return table_text(columns, rows[:most_rows] + [(f"and {more:,} more",)] * bool(more))


def _size_table(box_sizes: np.ndarray) -> str:
    shares = (5, 25, 50, 75, 95)
    sides = np.percentile(box_sizes[:, 2:], shares, axis=0).round().astype(int).T.tolist()
    return table_text(["Box pixels", *(f"{share}%" for share in shares)], [("width", *sides[0]), ("height", *sides[1])])


def _anchor_table(box_sizes: np.ndarray) -> str:
    rows = []
    for recipe, (count, side) in _ANCHOR_SETUPS.items():
        sizes = sizes_in_input(box_sizes, (side, side), "letterbox")
        mean_iou, within_reach = anchor_coverage(sizes, fit_anchors(sizes, count))
        tiny = (sizes.min(axis=1) < 4).mean()
        rows.append((f"{recipe}: {count} at {side}", f"{mean_iou:.2f}", f"{within_reach:.1%}", f"{tiny:.1%}"))
    return table_text(["Fitted anchors", "Mean best IoU", "Boxes within 4x", "Boxes under 4 px"], rows)


def _warnings(splits: dict[str, ShardSet], findings: dict[str, Findings]) -> Iterator[tuple[str, list[str]]]:
    if "train" not in findings:
        return
    trained = findings["train"].image_hashes
    for split in sorted(findings.keys() - {"train"}):
        twins = [f"{name} = {trained[key]}" for key, name in findings[split].image_hashes.items() if key in trained]
        yield f"warning: images in {split} that are identical to one in train, which inflates AP", twins
    unseen = [name for name, counts in _class_counts(splits, findings).items() if not counts["train"][1]]
    yield "warning: classes with no training box", unseen


def write_samples(shards: ShardSet, path: Path) -> None:
    """The first images with their boxes, as training reads them. Misread labels show at a glance."""
    tiles, tones = [], fit_tones(shards)
    for sample in shards.read(0, min(_TILES, len(shards))):
        corners, classes = training_boxes(sample.labels, shards.manifest.class_of_category)
        canvas, placement = fit(load_picture(sample.image, _TILE, tones=tones), _TILE, "letterbox")
        names = ["ignored" if index == CROWD else shards.manifest.classes[index] for index in classes]
        tiles.append(draw_boxes(canvas, placement.to_canvas(corners), classes, names))
    contact_sheet(tiles, _TILES_ACROSS).save(path, quality=88)
