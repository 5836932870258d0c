"""Sharding real photographs and a generated set of COCO's size, then starting to train on that set."""

import io
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from pipeline.data.sources.recognise import read_splits
from timing import YOLOV3, peak_megabytes, seconds

PHOTOS, COCO_IMAGES, COCO_BOXES = 5000, 118_000, 860_000


def write_labels(folder: Path, images: list, annotations: list, category_ids: list[int]) -> None:
    categories = [{"id": kind, "name": f"class {kind}"} for kind in category_ids]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances_train.json").write_bytes(msgspec.json.encode(labels))


def repeat_photos(dataset: Path, folder: Path) -> None:
    split, images, annotations = read_splits(dataset)[-1], [], []
    folder.mkdir()
    for number in range(PHOTOS):
        labels = split.labels.images[number % len(split.labels.images)]
        (folder / f"{number}.jpg").symlink_to((split.image_dir / labels.file_name).resolve())
        images.append({"id": number, "file_name": f"{number}.jpg", "width": labels.width, "height": labels.height})
        annotations += [msgspec.to_builtins(label) | {"image_id": number} for label in labels.annotations]
    write_labels(folder, images, annotations, split.labels.category_ids)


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
    write_labels(folder, images, annotations, list(range(80)))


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


def main(dataset: Path, scratch: Path) -> None:
    repeat_photos(dataset, scratch / "photos")
    taken = seconds(lambda: peak_megabytes(*YOLOV3, "shard", scratch / "photos", scratch / "photos-shards"))
    print(f"{PHOTOS:,} photographs: {PHOTOS / taken:.0f} images/s")
    shutil.rmtree(scratch / "photos-shards")

    for name, share in (("tenth", 0.1), ("whole", 1)):
        generate(scratch / name, share)
        start = time.perf_counter()
        peak = peak_megabytes(*YOLOV3, "shard", scratch / name, scratch / f"{name}-shards")
        taken, manifest = (
            time.perf_counter() - start,
            json.loads((scratch / f"{name}-shards/train/manifest.json").read_text()),
        )
        size = (scratch / name / "instances_train.json").stat().st_size / 1e6
        counts = f"{manifest['images']:,} images, {manifest['boxes']:,} boxes"
        print(f"{counts}, {size:.0f} MB of JSON: {taken:.1f} s, {peak:.0f} MB")

    peak_megabytes(*YOLOV3, "shard", dataset, scratch / "given-shards")
    for name in ("given", "whole"):
        settings = [f"data.source={scratch / f'{name}-shards'}", f"run.dir={scratch / f'{name}-run'}"]
        start, resume = first_step_seconds(*settings), first_step_seconds(*settings)
        peak = peak_megabytes(
            *YOLOV3,
            "train",
            "quick",
            *settings[:1],
            f"run.dir={scratch / f'{name}-long'}",
            "train.steps=200",
            "tracking.mode=disabled",
        )
        print(
            f"{name} set: first step after {start:.1f} s, or {resume:.1f} s on a resume; {peak:.0f} MB over 200 steps"
        )


main(*map(Path, sys.argv[1:]))
