"""Mosaic batches on one core, against ultralytics: from a dataset that fits in memory, and from one that does not."""

import itertools
import os
from collections import deque
from functools import partial

import torch

import peer
from pipeline.config.load import load_config
from pipeline.data.loader import create_loader
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.planning.plan import train_dataset
from pipeline.process.allocator import keep_freed_memory
from timing import Side, ratios, repeated, rounds, seconds, shards_of, spread, take_turns, workplace

BATCH, STEPS = 16, 20

dataset, scratch = workplace()
cases = {
    "small set, the peer with its RAM cache": (dataset, "ram"),
    "3,000 images, no cache": (repeated(dataset, scratch, train=3000, val=1), False),
}
cases = {
    name: (shards_of(source, scratch), peer.converted(source, scratch / f"{source.name}-yolo"), cache)
    for name, (source, cache) in cases.items()
}
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(1)
keep_freed_memory()
for (name, (shards, data, cache)), size in itertools.product(cases.items(), (416, 640)):
    config = load_config("quick", [f"model.size={size}", f"train.batch_size={BATCH}", "train.steps=1000"])
    with (
        Side(*peer.command("serve_batches", scratch=scratch, data=data, batch=BATCH, imgsz=size, cache=cache)) as other,
        create_loader(
            train_dataset(ShardSet(Folder(shards / "train")), config, 32), range(BATCH), 0, 0, torch.device("cpu")
        ) as batches,
    ):
        sides = partial(other.time_once, STEPS), partial(seconds, lambda: deque(itertools.islice(batches, STEPS), 0))
        slow, fast = take_turns(*sides, rounds=rounds(3), warm_up=1)
    theirs, ours = (spread([BATCH * STEPS / taken for taken in side], 0) for side in (slow, fast))
    print(f"{name}, at {size}: ultralytics {theirs}, ours {ours} images/s, {ratios(slow, fast)}")
