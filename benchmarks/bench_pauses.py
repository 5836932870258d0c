"""The loop's pauses: a checkpoint of YOLOv3, against torch.save and dcp.async_save, and the tracking calls."""

import cProfile
import pstats
import time
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from pipeline.config.load import load_config
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.process.allocator import keep_freed_memory
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_device
from pipeline.stages.train import train
from pipeline.store.checkpoints import CheckpointWriter
from pipeline.training.trainer import Trainer
from timing import ratios, rounds, seconds, shards_of, spread, take_turns, workplace


def our_pause() -> float:
    taken = seconds(lambda: (state.has_finite_weights(), writer.save(1, state.tensors(), keep=1)))
    writer.wait()
    return taken


def library_pause() -> float:
    """With its stager kept, which reuses the buffers as ours does."""
    start = time.perf_counter()
    state.has_finite_weights()
    saving = dcp.async_save(state.tensors(), checkpoint_id=scratch / "async", async_stager=stager, no_dist=True)
    taken = time.perf_counter() - start
    saving.result()
    return taken


dataset, scratch = workplace()
source = f"data.source={shards_of(dataset, scratch)}"
keep_freed_memory()
config = load_config("coco", [source, "model.name=yolov3", "model.head=anchors"])
plan, world = plan_run(config, "coco", Machine()), World(choose_device("auto"))
state = Trainer(plan, world).state
writer = CheckpointWriter(scratch / "checkpoints", plan.card, world)
plain = partial(seconds, lambda: torch.save(state.tensors(), scratch / "state.pt"))
stager = DefaultStager(StagingOptions(False, False, False, False))
slow, library, fast = take_turns(plain, library_pause, our_pause, rounds=rounds(5), warm_up=1)
megabytes = sum(tensor.nbytes for tensor in state.tensors().values()) / 1e6
print(f"{megabytes:.0f} MB of state: torch.save {spread(slow)} s, our pause {spread(fast, 3)} s, {ratios(slow, fast)}")
print(f"dcp.async_save {spread(library, 3)} s, {ratios(library, fast)}")

config = load_config("quick", [source, f"run.dir={scratch / 'tracked'}", "train.steps=100", "tracking.mode=offline"])
with cProfile.Profile() as profile:
    train(config, "quick")
spent = {(path.rpartition("/")[2], name): entry[3] for (path, _, name), entry in pstats.Stats(profile).stats.items()}
tracking = spent["recorder.py", "record"] + spent["throughput.py", "add"] + spent["throughput.py", "take_row"]
print(f"tracking calls in 100 steps of quick: {tracking / spent['trainer.py', 'train_step']:.2%} of the steps' time")
