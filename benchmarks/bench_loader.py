"""The mosaic loader on one core, from the tars to padded batches."""

import itertools
import os
import sys
from collections import deque
from pathlib import Path

import torch

from pipeline.config.load import load_config
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.data.stream import Stream, open_batches
from pipeline.runtime.hardware import keep_freed_memory
from timing import seconds, shards_of, spread

BATCH, STEPS, ROUNDS = 16, 50, 5

shards = ShardSet(Folder(shards_of(*map(Path, sys.argv[1:])) / "val"))
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(1)
keep_freed_memory()
for size in (416, 640):
    stream = Stream(shards, load_config("coco", [f"model.size={size}", f"train.batch_size={BATCH}"]), 32)
    with open_batches(stream, range(BATCH), 0, 0, torch.device("cpu")) as batches:
        next(batches)
        rates = [BATCH * STEPS / seconds(lambda: deque(itertools.islice(batches, STEPS), 0)) for _ in range(ROUNDS)]
    print(f"mosaic at {size}: {spread(rates, 0)} images/s on one core")
