"""Run under torchrun by test_ranks.py: each rank saves its batches and the gradient that it would apply."""

import itertools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from pipeline.data.loader import create_loader
from pipeline.runtime.distributed import join_world
from pipeline.training.setup import own_lanes
from support import new_trainer

out, *overrides = sys.argv[1:]
with join_world("cpu") as world:
    saved = {}
    for recipe, micro_batch in (("quick", "null"), ("classic", 2), ("paper", 3)):
        trainer = new_trainer([*overrides, f"train.micro_batch_size={micro_batch}"], recipe, world)
        lanes = own_lanes(trainer.config.train, world)
        for workers in (0, 2) if recipe == "quick" else (0,):
            with create_loader(trainer.plan.dataset, lanes, 0, workers, world.device) as opened:
                batches = list(itertools.islice(opened, 25))
            saved[recipe, workers] = [
                [
                    (image, boxes[present], classes[present])
                    for image, boxes, classes, present, _ in zip(images, *targets, strict=True)
                ]
                for images, targets in batches
            ]
        network = trainer.state.network.eval()  # BatchNorm and dropout aside
        trainer.accumulate_gradients(batches[0], 0)
        saved[recipe] = [parameter.grad.clone() for parameter in network.parameters()]
    torch.save(saved, Path(out, f"{world.rank}.pt"))
