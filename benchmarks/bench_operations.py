"""The operations that one eager step of YOLOv3-tiny dispatches. On a GPU each costs the host a launch; views do not."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.config.load import load_config
from pipeline.data.batch import blank_batch
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.runtime.distributed import World
from pipeline.training.trainer import Trainer
from timing import shards_of, workplace


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        self.count += not operation.is_view
        return operation(*arguments, **options or {})


settings = [f"data.source={shards_of(*workplace())}", "model.size=128", "train.precision=bf16"]
world = World(torch.device("cpu"))
trainer = Trainer(plan_run(load_config("quick", settings), "quick", Machine()), world)
batch = blank_batch(8, (128, 128), world.device)
trainer.train_step(batch, 0)
with Counting() as counting:
    trainer.train_step(batch, 1)
print(f"{counting.count} operations, views aside")
