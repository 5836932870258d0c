"""Each command on an ordinary small input, and on large ones: big photographs, dense boxes and many classes."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline import Detector
from pipeline.filesystem.files import write_json
from pipeline.tracking.metrics_log import read_rows
from timing import PHOTOS, YOLOV3, run, seconds, workplace

IMAGES, STEPS = 32, 8
# The longer side, the boxes in an image, and the classes.
CASES = {
    "ordinary": (640, 8, 3),
    "4,000 pixels": (4000, 8, 3),
    "500 boxes": (640, 500, 3),
    "1,000 classes": (640, 8, 1000),
}


def generate(folder: Path, side: int, boxes: int, classes: int) -> None:
    rng, size, photos = np.random.default_rng(0), (side, side * 3 // 4), sorted((PHOTOS or dataset).rglob("*.jpg"))
    (folder / "images").mkdir(parents=True)
    for number, photo in zip(range(IMAGES), itertools.cycle(photos)):
        Image.open(photo).convert("RGB").resize(size).save(folder / f"images/{number}.jpg", quality=90)
    drawn = np.hstack([rng.uniform(0, 0.65, (IMAGES * boxes, 2)), rng.uniform(0.02, 0.1, (IMAGES * boxes, 2))]) * side
    labels = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": size[0], "height": size[1]} for n in range(IMAGES)],
        "categories": [{"id": kind, "name": f"class {kind}"} for kind in range(classes)],
        "annotations": [
            {"id": n, "image_id": n % IMAGES, "category_id": int(rng.integers(classes)), "bbox": bbox}
            for n, bbox in enumerate(drawn.tolist())
        ],
    }
    write_json(folder / "instances_train.json", labels)


def timed(*arguments: object) -> str:
    return f"{arguments[0]} {seconds(lambda: run(*YOLOV3, *arguments)):.2f} s"


dataset, scratch = workplace()
for number, (name, case) in enumerate(CASES.items()):
    generate(source := scratch / f"case-{number}", *case)
    shards, folder = source.with_suffix(".shards"), source.with_suffix(".run")
    model, photos = folder / "models/last.safetensors", sorted(source.glob("images/*"))
    settings = [
        f"data.train={shards / 'train'}",
        f"data.val={shards / 'train'}",
        f"run.dir={folder}",
        "tracking.every_steps=4",
    ]
    figures = [
        timed("shard", source, shards),
        timed("train", "quick", *settings, f"train.steps={STEPS}", "tracking.mode=offline"),
        f"{read_rows(folder / 'metrics.jsonl')[-1]['images_per_second']:.1f} images/s",
        timed("eval", folder),
        timed("predict", model, source / "images", "--out", source.with_suffix(".drawn")),
    ]
    (detector := Detector.load(model))(photos[0])
    figures.append(f"Detector {1000 * seconds(lambda: detector(photos)) / IMAGES:.0f} ms an image")  # noqa: B023
    print(f"{name}: {', '.join(figures)}", flush=True)
others = [
    ("--help",),
    ("status", folder),
    ("summary", "yolov3"),
    ("export", model, scratch / "darknet", "--format=darknet"),
]
print(", ".join(timed(*arguments) for arguments in [*others, ("export", model, scratch / "m.onnx", "--format=onnx")]))
