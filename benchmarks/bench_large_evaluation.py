"""The peak memory of evaluating a run: on 45,000 images with 100 detections each, and on 500 with 2,000 boxes each."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.data.scenes import write_scenes
from pipeline.filesystem.files import write_json
from timing import YOLOV3, repeated, run, shards_of, timed_with_peak, workplace

CROWDED_IMAGES, CROWDED_BOXES, SIDE = 500, 2000, 640


def crowded(folder: Path, categories: list[dict]) -> Path:
    """With one class, so that every detection is compared with every box."""
    rng = np.random.default_rng(0)
    (folder / "val").mkdir(parents=True)
    images, annotations = [], []
    for number in range(CROWDED_IMAGES):
        coarse = Image.fromarray(rng.integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8))
        coarse.resize((SIDE, SIDE)).save(folder / f"val/{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg"})
        for x, y in rng.uniform(0, SIDE - 16, (CROWDED_BOXES, 2)).round(1).tolist():
            label = {"image_id": number, "category_id": categories[0]["id"], "bbox": [x, y, 16, 16]}
            annotations.append(label | {"id": len(annotations) + 1})
    described = {"images": images, "annotations": annotations, "categories": categories}
    write_json(folder / "annotations/instances_val.json", described)
    return folder


def evaluate(dataset: Path, size: int) -> None:
    """A barely trained small network, with no threshold, fills each image's limit of detections."""
    folder = scratch / f"{dataset.name}-run"
    data = f"data.train={shards_of(scenes, scratch) / 'train'}", f"data.val={shards_of(dataset, scratch) / 'val'}"
    model = f"model.name={Path(__file__).parent.parent / 'tests/micro.cfg'}", "model.size=64", f"eval.size={size}"
    run(*YOLOV3, "train", "quick", *data, *model, "train.steps=20", "eval.conf=0", f"run.dir={folder}")
    taken, peak = timed_with_peak(*YOLOV3, "eval", folder)
    detections = (folder / "eval/step-20/detections.json").read_bytes().count(b"score")
    print(f"{dataset.name}: {detections:,} detections, in {taken:.0f} s and {peak:.0f} MB")


_, scratch = workplace()
write_scenes(scenes := scratch / "small-scenes", {"train": 64, "val": 200})
evaluate(repeated(scenes, scratch, val=45_000), 64)
evaluate(
    crowded(scratch / "crowded", json.loads((scenes / "annotations/instances_val.json").read_text())["categories"]), 384
)
