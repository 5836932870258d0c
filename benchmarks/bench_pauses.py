"""What the loop waits for beside its steps: a checkpoint of YOLOv3, against torch.save, and the tracking calls."""

import contextlib
import cProfile
import io
import pstats
from functools import partial

import torch

from pipeline.config.load import load_config
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_device, keep_freed_memory
from pipeline.stages.assembly import build_stepper
from pipeline.stages.choices import Machine
from pipeline.stages.plan import plan_run
from pipeline.stages.train import train
from pipeline.store.checkpoints import CheckpointWriter
from timing import ratios, rounds, seconds, shards_of, spread, take_turns, workplace


def our_pause() -> float:
    taken = seconds(lambda: (state.has_finite_weights(), writer.save(1, state.tensors())))
    writer.wait()
    return taken


dataset, scratch = workplace()
source = f"data.source={shards_of(dataset, scratch)}"
keep_freed_memory()
plan, world = plan_run(load_config("coco", [source]), "coco", Machine()), World(choose_device("auto"))
with contextlib.redirect_stdout(None):
    state = build_stepper(plan, world).state
writer = CheckpointWriter(scratch / "checkpoints", 1, plan.card, world)
plain = partial(seconds, lambda: torch.save(state.tensors(), scratch / "state.pt"))
slow, fast = take_turns(plain, our_pause, rounds=rounds(5), warm_up=1)
megabytes = sum(tensor.nbytes for tensor in state.tensors().values()) / 1e6
print(f"{megabytes:.0f} MB of state: torch.save {spread(slow)} s, our pause {spread(fast, 3)} s, {ratios(slow, fast)}")

config = load_config("quick", [source, f"run.dir={scratch / 'tracked'}", "train.steps=100", "tracking.mode=offline"])
with contextlib.redirect_stdout(io.StringIO()), cProfile.Profile() as profile:
    train(config, "quick")
spent = {(path.rpartition("/")[2], name): entry[3] for (path, _, name), entry in pstats.Stats(profile).stats.items()}
tracking = spent["recorder.py", "record"] + spent["throughput.py", "add"] + spent["throughput.py", "take_row"]
print(f"tracking calls in 100 steps of quick: {tracking / spent['step.py', '__call__']:.2%} of the steps' time")
