"""A full YOLOv3 training step at 416, against the same network and loss in plain fp32, and its profile."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

from pipeline.config.load import load_config
from pipeline.data.loader import create_loader
from pipeline.loss.losses import GlobalCounts
from pipeline.model.network import Network
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.process.allocator import keep_freed_memory
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_device
from pipeline.training.trainer import Trainer
from timing import Side, ratios, rounds, seconds, shards_of, spread, take_turns

ON_GPU = torch.cuda.is_available()
BATCH, STEPS = (64, 10) if ON_GPU else (8, 1)


def step_function(side: str, shards: Path) -> Callable[[], torch.Tensor]:
    overrides = [
        f"data.train={shards / 'train'}",
        "model.name=yolov3",
        "model.size=416",
        "augment.multi_scale=[]",
        "model.head=anchors",
        "train.steps=100000",
        *["train.compile=false"] * (side == "plain"),
        f"train.batch_size={BATCH}",
    ]
    plan, world = plan_run(load_config("coco", overrides), "coco", Machine()), World(choose_device("auto"))
    with create_loader(plan.dataset, range(BATCH), 0, 0, world.device) as batches:
        batch = next(batches)
    trainer = Trainer(plan, world)
    if side == "ours":
        keep_freed_memory()
        return lambda: trainer.train_step(batch, 0)["loss"]

    # What torch gives by default: fp32, channels first, and an optimizer that is not fused.
    torch.backends.cudnn.deterministic = False
    network = Network(plan.card.architecture, plan.card.size).to(world.device)
    network.head.start_from_priors()
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-5, momentum=0.9, nesterov=True, weight_decay=5e-4)
    priors = network.decoder(plan.card.size, world.device)

    def plain_step() -> torch.Tensor:
        counts = GlobalCounts(BATCH, trainer.loss.count(batch.targets, priors))
        logits = network(batch.images.permute(0, 3, 1, 2).contiguous() / 255)
        loss = trainer.loss(logits, batch.targets, priors, counts)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return plain_step


def serve(side: str, shards: Path) -> None:
    """Take steps for each line of input. The sides need a process each, since the allocator's setting is global."""
    step = step_function(side, shards)
    for _ in sys.stdin:
        print(seconds(lambda: [step() for _ in range(STEPS)][-1].item()) / STEPS, flush=True)
    if side == "ours":
        with torch.profiler.profile() as profile:
            step().item()
        order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=20, max_name_column_width=60), file=sys.stderr)


def main(dataset: Path, scratch: Path) -> None:
    shards = shards_of(dataset, scratch)
    with (
        Side(sys.executable, __file__, "plain", shards) as plain,
        Side(sys.executable, __file__, "ours", shards) as ours,
    ):
        slow, fast = take_turns(plain.time_once, ours.time_once, rounds=rounds(3), warm_up=1)
        print(f"plain fp32  {spread([BATCH / taken for taken in slow])} images/s")
        print(f"ours        {spread([BATCH / taken for taken in fast])} images/s, {ratios(slow, fast)}")
        ours.communicate()


if __name__ == "__main__":
    if sys.argv[1] in ("plain", "ours"):
        serve(sys.argv[1], Path(sys.argv[2]))
    else:
        main(*map(Path, sys.argv[1:]))
