"""Memory: its peak with recipe `quick`, its course over 5,000 steps, and predicting over 200 and 2,000 images."""

import itertools
from pathlib import Path

from pipeline.tracking.metrics_log import read_rows
from timing import YOLOV3, run, shards_of, timed_with_peak, workplace

dataset, scratch = workplace()
train = [*YOLOV3, "train", "quick", f"data.source={shards_of(dataset, scratch)}", "tracking.mode=offline"]
_, peak = timed_with_peak(*train, f"run.dir={scratch / 'memory'}", "train.steps=60", "checkpoint.every_steps=25")
print(f"train quick: {peak:.0f} MB")

small_network = [
    f"model.name={Path(__file__).parent.parent / 'tests/micro.cfg'}",
    "model.size=64",
    "train.batch_size=4",
]
run(*train, *small_network, f"run.dir={scratch / 'long'}", "train.steps=5000")
rows = [row for row in read_rows(scratch / "long/metrics.jsonl") if row["step"] % 1000 == 0]
print("a small network, every 1,000 steps:", ", ".join(f"{1000 * row['memory_gb']:.0f}" for row in rows), "MB")

photos = itertools.cycle(sorted(dataset.rglob("*.jpg"))[:200])
for count in (200, 2000):
    (folder := scratch / f"photos-{count}").mkdir()
    for number, photo in zip(range(count), photos, strict=False):
        (folder / f"{number}.jpg").symlink_to(photo)
    _, peak = timed_with_peak(
        *YOLOV3, "predict", scratch / "memory/models/last.safetensors", folder, "--out", f"{folder}-drawn"
    )
    print(f"predict {count} images: {peak:.0f} MB")
