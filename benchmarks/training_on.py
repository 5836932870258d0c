"""Training on from a finished run for a fifth as long: on the same classes, and with one class added.

Usage: training_on.py DATASET OUT STEPS. The dataset is in COCO's layout, and its last class is the one that is added.
"""

import json
import statistics
import sys
from pathlib import Path

from pipeline.filesystem.files import write_json
from timing import make_train, workplace


def without_last_class(dataset: Path, folder: Path) -> Path:
    for split in ("train", "val"):
        labels = json.loads((dataset / f"annotations/instances_{split}.json").read_text())
        dropped = labels["categories"].pop()["id"]
        labels["annotations"] = [label for label in labels["annotations"] if label["category_id"] != dropped]
        write_json(folder / f"annotations/instances_{split}.json", labels)
        if not (folder / split).exists():
            (folder / split).symlink_to(dataset / split)
    return folder


(dataset, out), steps = workplace(), int(sys.argv[3])
fewer = without_last_class(dataset, out / f"{dataset.name}-fewer")
parent = make_train(fewer, out / f"{dataset.name}-parent", f"train.steps={steps}")
print(f"Parent: AP {parent['AP']:.3f}")
settings = f"model.weights={out / f'{dataset.name}-parent/models/last.safetensors'}", f"train.steps={steps // 5}"
same = make_train(fewer, out / f"{dataset.name}-same", *settings)
print(f"Trained on: AP {same['AP']:.3f}")
more = make_train(dataset, out / f"{dataset.name}-more", *settings)["per_class"]
old = statistics.mean(more.pop(name) for name in parent["per_class"])
print(f"With a class added: the old classes have AP {old:.3f}, {old / parent['AP']:.0%} of the parent's; {more}")
