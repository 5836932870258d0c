"""Spoil 5% of a dataset's training labels, train on them, and count the faults at the top of the label review.

The top has as many rows as there are faults. A second call keeps the trained model.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

from pipeline.imaging import boxes
from timing import YOLOV3, run

SHARE, FAULTS = 0.05, ("missing", "misnamed", "misplaced")
SHIFT = (0.3, 0.6)  # of the box's own size, in any direction


def spoil(labels: dict, rng: np.random.Generator) -> list[tuple[str, dict]]:
    """Gives each fault with its annotation."""
    annotations, kinds = labels["annotations"], [category["id"] for category in labels["categories"]]
    chosen = rng.choice(len(annotations), round(SHARE * len(annotations)), replace=False)
    faults = [(FAULTS[number % 3], annotations[index]) for number, index in enumerate(chosen)]
    for fault, label in faults:
        if fault == "missing":
            annotations.remove(label)
        elif fault == "misnamed":
            label["category_id"] = int(rng.choice([kind for kind in kinds if kind != label["category_id"]]))
        else:
            (x, y, width, height), length, turn = label["bbox"], rng.uniform(*SHIFT), rng.uniform(0, 2 * np.pi)
            label["bbox"] = [x + width * length * np.cos(turn), y + height * length * np.sin(turn), width, height]
    return faults


def points_at(row: dict, fault: str, label: dict) -> bool:
    if row["image_id"] != str(label["image_id"]):
        return False
    if fault != "missing":
        return row["annotation_id"] == str(label["id"])
    seen = boxes.corners_from_coco([float(row[f"model_{key}"]) for key in ("x", "y", "width", "height")])
    return boxes.overlaps(seen, boxes.corners_from_coco(label["bbox"])).item() >= 0.5


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset", type=Path, help="with annotations/instances_train.json and train/")
parser.add_argument("out", type=Path)
parser.add_argument("minutes", type=float, help="of training")
arguments = parser.parse_args()
out = arguments.out / arguments.dataset.name
out.mkdir(parents=True, exist_ok=True)

labels = json.loads((arguments.dataset / "annotations/instances_train.json").read_text())
faults = spoil(labels, np.random.default_rng(0))
(out / "train.json").write_text(json.dumps(labels))
run(*YOLOV3, "shard", out / "train.json", out / "shards", "--images", arguments.dataset)
data = f"data.train={out}/shards/train", f"data.val={out}/shards/train"
run(
    *YOLOV3,
    "train",
    "finetune",
    *data,
    f"train.minutes={arguments.minutes}",
    f"run.dir={out}/run",
    "tracking.mode=disabled",
)
run(*YOLOV3, "eval", out / "run/models/last.safetensors", "--data", out / "shards/train", "--out", out / "review")

with (out / "review/label-review.csv").open(encoding="utf-8-sig") as file:
    top = list(csv.DictReader(file))[: len(faults)]
found = [fault for fault, label in faults if any(points_at(row, fault, label) for row in top)]
print(f"{arguments.dataset.name}: {len(found)} of {len(faults)} faults are in the top, {len(found) / len(faults):.0%}")
for kind in FAULTS:
    rows, real = [row for row in top if row["fault"] == kind], [label for fault, label in faults if fault == kind]
    right = sum(any(points_at(row, kind, label) for label in real) for row in rows)
    precision, recall = right / max(1, len(rows)), found.count(kind) / len(real)
    print(f"  {kind}: precision {precision:.2f} of {len(rows)}, recall {recall:.2f} of {len(real)}")
