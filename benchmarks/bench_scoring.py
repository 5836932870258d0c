"""`yolov3 score` against a pycocotools script, as whole commands, on 5,000 images with 100 detections each."""

import json
import sys
from pathlib import Path

import msgspec
import numpy as np

from pipeline.data.sources.recognise import read_splits
from timing import YOLOV3, ratios, run, seconds, spread, workplace

IMAGES, DETECTIONS, ROUNDS = 5000, 100, 3
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
print(evaluation.stats[0])
"""


def write_files(dataset: Path, labels_file: Path, results_file: Path) -> None:
    """The validation labels, repeated. Detections are noisy copies of them, and strays of any class."""
    source, rng = next(split for split in read_splits(dataset) if split.name == "val").labels, np.random.default_rng(0)
    annotations, results = [], []
    for image_id in range(1, IMAGES + 1):
        labels = source.images[image_id % len(source.images)].annotations
        for label in labels:
            annotations.append(msgspec.to_builtins(label) | {"id": len(annotations) + 1, "image_id": image_id})
        guesses = [(label.category_id, label.bbox * rng.normal(1, 0.04, 4), 1.0) for label in labels * 3]
        guesses += [(int(kind), rng.uniform(5, 300, 4), 0.3) for kind in rng.choice(source.category_ids, DETECTIONS)]
        results += [
            {
                "image_id": image_id,
                "category_id": kind,
                "bbox": bbox.round(2).tolist(),
                "score": round(top * rng.random(), 5),
            }
            for kind, bbox, top in guesses[:DETECTIONS]
        ]
    images = [{"id": image_id} for image_id in range(1, IMAGES + 1)]
    categories = [{"id": kind, "name": name} for kind, name in zip(source.category_ids, source.classes, strict=True)]
    labels_file.write_text(
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
    )
    results_file.write_text(json.dumps(results))


dataset, scratch = workplace()
files = scratch / "labels.json", scratch / "results.json"
write_files(dataset, *files)
slow, fast, printed = [], [], []
for _ in range(ROUNDS):
    slow.append(seconds(lambda: printed.append(run(sys.executable, "-c", PYCOCOTOOLS, *files))))
    fast.append(seconds(lambda: printed.append(run(*YOLOV3, "score", *files, "--json"))))
print(f"pycocotools   {spread(slow)} s, AP {float(printed[0].split()[-1]):.9f}")
print(f"yolov3 score  {spread(fast)} s, AP {json.loads(printed[1])['AP']:.9f}, {ratios(slow, fast)}")
