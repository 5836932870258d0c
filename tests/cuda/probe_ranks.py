"""Run under torchrun by test_two_ranks.py: rank 0 saves what a step gives, eager and compiled."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))
from pipeline.data.loader import create_loader
from pipeline.runtime.distributed import World
from pipeline.training.setup import own_lanes
from support import new_trainer

out, *overrides = sys.argv[1:]
rank, size, gpus = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.cuda.device_count()
torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
torch.backends.cudnn.allow_tf32 = False
dist.init_process_group("nccl" if gpus >= size else "gloo")  # NCCL refuses two ranks on one GPU.
world = World(device, rank, size, dist.new_group(backend="gloo"))
trainer, saved = new_trainer(overrides, "quick", world), []
with create_loader(trainer.plan.dataset, own_lanes(trainer.config.train, world), 0, 0, device) as batches:
    for step in range(3):
        loss = world.sum(trainer.accumulate_gradients(next(batches), step)["loss"])
        gradient = torch.cat([parameter.grad.flatten() for parameter in trainer.state.network.parameters()])
        saved.append((loss.cpu(), gradient.cpu(), torch.cat(trainer.state.running_statistics).cpu()))
        trainer.state.optimizer.zero_grad()
if world.is_main:
    torch.save(saved, out)
dist.destroy_process_group()
