"""Run under torchrun by test_ranks.py: each rank saves its batches and the gradient that it would apply."""

import itertools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from pipeline.data.order import share
from pipeline.data.stream import open_batches
from pipeline.runtime.distributed import join_world
from support import stepper_and_stream

out, *overrides = sys.argv[1:]
with join_world("cpu") as world:
    saved = {}
    for recipe, micro_batch in (("quick", "null"), ("classic", 2), ("paper", 3)):
        stepper, stream = stepper_and_stream([*overrides, f"train.micro_batch_size={micro_batch}"], recipe, world)
        slots = share(range(stream.config.train.batch_size), world.rank, world.size)
        for workers in (0, 2) if recipe == "quick" else (0,):
            with open_batches(stream, slots, 0, workers, world.device) as opened:
                batches = list(itertools.islice(opened, 25))
            saved[recipe, workers] = [
                [
                    (image, boxes[present], classes[present])
                    for image, boxes, classes, present, _ in zip(images, *targets, strict=True)
                ]
                for images, targets in batches
            ]
        network = stepper.state.network.eval()  # BatchNorm and dropout aside
        stepper.accumulate_gradients(batches[0])
        saved[recipe] = [parameter.grad.clone() for parameter in network.parameters()]
    torch.save(saved, Path(out, f"{world.rank}.pt"))
