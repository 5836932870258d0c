"""The peak memory of training with recipe `quick`, and of predicting over 200 and 2,000 images."""

import itertools
import sys
from pathlib import Path

from timing import YOLOV3, peak_megabytes, shards_of

dataset, scratch = map(Path, sys.argv[1:])
shards, run_dir = shards_of(dataset, scratch), scratch / "memory"
settings = [f"data.train={shards / 'train'}", f"data.val={shards / 'val'}", f"run.dir={run_dir}", "train.steps=250"]
print(f"train quick: {peak_megabytes(*YOLOV3, 'train', 'quick', *settings, 'tracking.mode=offline'):.0f} MB")

photos = itertools.cycle(sorted(dataset.resolve().rglob("*.jpg")))
for count in (200, 2000):
    folder = scratch / f"photos-{count}"
    folder.mkdir()
    for number, photo in zip(range(count), photos, strict=False):
        (folder / f"{number}.jpg").symlink_to(photo)
    command = ["predict", run_dir / "models/last.safetensors", folder, "--out", scratch / f"drawn-{count}"]
    print(f"predict {count} images: {peak_megabytes(*YOLOV3, *command):.0f} MB")
