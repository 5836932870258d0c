"""The `coco` recipe on a small network from scratch, as a proxy for COCO. docs/benchmarks.md has the method.

`choices` changes one thing at a time, and scores on held-out training images. `race` scores on validation images.
Each run is added to OUT/runs.json as it ends, and a second call goes on from there.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

import peer
from pipeline.model.builtins import yolov3
from pipeline.model.darknet.cfg import Cfg, format_cfg
from pipeline.model.specs import Conv
from pipeline.store.run_folder import RunFolder
from timing import make_train, run, seconds, shards_of

BATCH = 8
SGD = "optimizer.name=nesterov", "optimizer.lr=0.00125", "optimizer.weight_decay=0.0005", "optimizer.clip_norm=35"
ANCHORS = ("model.head=anchors",)
# The choices start from these usual values, and `coco` has those that did better.
USUAL = "optimizer.lr=0.00177", "optimizer.momentum=0.9", "optimizer.weight_decay=0.00354", "schedule.name=cosine"
USUAL += "schedule.final=0.05", "augment.mosaic_until=0.9", "augment.mixup=0.5"
EARLIER = (*USUAL, *SGD, *ANCHORS, "loss.classes=1", "augment.mosaic_until=0.95")  # `coco` of version 1, at this batch
IN_EQUAL_TIME = {
    "usual values": (),
    "anchors": ANCHORS,
    "SGD": SGD,
    "anchors with the paper's assignment": (*ANCHORS, "loss.name=paper", "loss.box=1", "loss.classes=1"),
    "no mixup": ("augment.mixup=0",),
}
FASTER = ("optimizer.lr=0.0035",)
LARGER = f"train.batch_size={4 * BATCH}", "optimizer.weight_decay=0.00707"
ON_EQUAL_IMAGES = {
    "less mixup": (),
    "twice the rate": FASTER,
    "four times the rate": ("optimizer.lr=0.007",),
    "less momentum": (*FASTER, "optimizer.momentum=0.8"),
    "linear decay, fewer mosaics": (*FASTER, "schedule.name=linear", "schedule.final=0.01", "augment.mosaic_until=0.7"),
    "larger batch": (*LARGER, *FASTER),
    "larger batch, twice the rate": (*LARGER, "optimizer.lr=0.007"),
    "larger batch, less momentum": (*LARGER, "optimizer.lr=0.007", "optimizer.momentum=0.75"),
}


def train(name: str, size: int, *settings: str) -> dict:
    """Darknet-21 and YOLOv3's neck, a quarter as wide. Sizes vary by a third either way, as in `coco`."""
    layers = [
        replace(layer, filters=layer.filters // 4) if isinstance(layer, Conv) and layer.batch_norm else layer
        for layer in yolov3(blocks=(1, 1, 2, 2, 1), spp=True)
    ]
    (cfg := out / "proxy.cfg").write_text(format_cfg(Cfg(tuple(layers), (size, size), "letterbox")))
    least, most = (32 * round(size * share / 32) for share in (0.7, 1.3))
    network = f"model.name={cfg}", f"model.size={size}", f"augment.multi_scale=[{least},{most}]"
    network += ("model.fit_anchors=true",) * ("model.head=anchors" in settings)
    result = make_train(dataset, out / name, *network, f"train.batch_size={BATCH}", *settings, recipe="coco")
    return result | {"steps": RunFolder(out / name).read_config()[1].total_steps}


def train_peer(size: int, minutes: float) -> dict:
    data = peer.converted(dataset, out / "yolo")
    settings = {"imgsz": size, "batch": 16, "time": minutes / 60, "close_mosaic": 1}
    # Left to itself it takes MuSGD here, and then finishes one epoch on a CPU without bf16.
    settings |= {"optimizer": "AdamW", "lr0": 0.002, "warmup_bias_lr": 0, "warmup_epochs": 1}
    command = peer.command("train", model="yolo26n.yaml", scratch=out, name="peer", data=data, **settings)
    return {"seconds": seconds(lambda: run(*command))} | peer.scores(dataset, out / "peer")


def once(name: str, work: Callable[[], dict]) -> dict:
    record = json.loads(path.read_text()) if (path := out / "runs.json").exists() else {}
    if name not in record:
        path.write_text(json.dumps(record := record | {name: work()}, indent=1))
    result = record[name]
    print(f"{name}: AP {result['AP']:.4f}, AP50 {result['AP50']:.4f} in {result['seconds']:.0f} s", flush=True)
    return result


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["choices", "race"])
parser.add_argument("dataset", type=Path, help="in COCO's layout")
parser.add_argument("out", type=Path)
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--size", type=int, default=192)
arguments = parser.parse_args()
dataset, out, size = arguments.dataset.resolve(), arguments.out.resolve(), arguments.size
out.mkdir(parents=True, exist_ok=True)
length = f"train.minutes={arguments.minutes}"
if arguments.part == "choices":
    start = f"data.train={shards_of(dataset, out) / 'train'}", *USUAL
    timed = {
        name: once(name, partial(train, f"choice-{number}", size, length, *start, *changes))
        for number, (name, changes) in enumerate(IN_EQUAL_TIME.items())
    }
    for number, (name, changes) in enumerate(ON_EQUAL_IMAGES.items()):
        steps = timed["usual values"]["steps"] // (4 if LARGER[0] in changes else 1)
        settings = *start, f"train.steps={steps}", "augment.mixup=0.15", *changes
        once(name, partial(train, f"tuning-{number}", size, *settings))
else:
    ours = once("coco", lambda: train("coco", size, length))
    once("ultralytics", lambda: train_peer(size, ours["seconds"] / 60))  # Ours may have run over its budget.
    once("earlier coco", lambda: train("earlier", size, length, *EARLIER))
    larger = f"train.batch_size={4 * BATCH}", f"train.steps={ours['steps'] // 4}"
    once("coco at four times the batch", lambda: train("larger", size, *larger))
