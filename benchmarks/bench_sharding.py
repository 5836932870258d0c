"""Sharding real photographs and a generated set of COCO's size, then starting to train on that set."""

import io
import json
import shutil
import subprocess
import time
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from timing import YOLOV3, repeated, shards_of, timed_with_peak, workplace

PHOTOS, COCO_IMAGES, COCO_BOXES = 5000, 118_000, 860_000


def generate(folder: Path, share: float) -> None:
    """Plain images, so that the labels and the count are what is measured. Polygons make the JSON as big as COCO's."""
    rng, count = np.random.default_rng(0), round(COCO_IMAGES * share)
    folder.mkdir()
    Image.new("RGB", (640, 480), "grey").save(plain := io.BytesIO(), "JPEG")
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(plain.getvalue() + str(number).encode())
    polygon = msgspec.Raw(msgspec.json.encode([rng.uniform(0, 480, 62).round(2).tolist()]))
    annotations = [
        {"id": n, "image_id": n % count, "category_id": n % 80, "bbox": bbox, "iscrowd": 0, "segmentation": polygon}
        for n, bbox in enumerate(rng.uniform(4, 240, (round(COCO_BOXES * share), 4)).round(2).tolist())
    ]
    images = [{"id": number, "file_name": f"{number}.jpg", "width": 640, "height": 480} for number in range(count)]
    categories = [{"id": kind, "name": f"class {kind}"} for kind in range(80)]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances_train.json").write_bytes(msgspec.json.encode(labels))


def first_step_seconds(*settings: str) -> float:
    """From the command to its first step. It is then stopped, which leaves a checkpoint to resume from."""
    command = [*YOLOV3, "train", "quick", *settings, "tracking.every_steps=1", "tracking.mode=disabled"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        next(line for line in trainer.stdout if line.startswith("step "))
        taken = time.perf_counter() - start
        trainer.terminate()
        trainer.communicate()
    return taken


dataset, scratch = workplace()
taken, _ = timed_with_peak(*YOLOV3, "shard", repeated(dataset, scratch, train=PHOTOS), scratch / "photos-shards")
print(f"{PHOTOS:,} photographs: {PHOTOS / taken:.0f} images/s")
shutil.rmtree(scratch / "photos-shards")

for name, share in (("tenth", 0.1), ("whole", 1)):
    generate(scratch / name, share)
    taken, peak = timed_with_peak(*YOLOV3, "shard", scratch / name, scratch / f"{name}-shards")
    manifest = json.loads((scratch / f"{name}-shards/train/manifest.json").read_text())
    counts = f"{manifest['images']:,} images, {manifest['boxes']:,} boxes"
    size = (scratch / name / "instances_train.json").stat().st_size / 1e6
    print(f"{counts}, {size:.0f} MB of JSON: {taken:.1f} s, {peak:.0f} MB")

for name, shards in (("given", shards_of(dataset, scratch)), ("whole", scratch / "whole-shards")):
    source, folder = f"data.source={shards}", f"run.dir={scratch / f'{name}-run'}"
    start, resume = first_step_seconds(source, folder), first_step_seconds(source, folder)
    _, peak = timed_with_peak(
        *YOLOV3, "train", "quick", source, f"{folder}-long", "train.steps=200", "tracking.mode=disabled"
    )
    print(f"{name} set: first step after {start:.1f} s, or {resume:.1f} s on a resume; {peak:.0f} MB over 200 steps")
