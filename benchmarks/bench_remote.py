"""Training speed from HTTP and S3 servers on loopback, with and without 50 ms added to each request."""

import os
import sys
import time
from pathlib import Path

from pipeline.config.load import load_config
from pipeline.data.loader import create_loader
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.process.allocator import keep_freed_memory
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_device
from pipeline.training.trainer import Trainer
from timing import YOLOV3, run, shards_of, spread, workplace

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from object_stores import s3_environment, s3_server
from servers import FaultyProxy, FileServer, serving

STEPS, ROUNDS, DELAY_SECONDS = 25, 5, 0.05


def compare(name: str, location: str, proxy: FaultyProxy) -> None:
    plan, world = (
        plan_run(load_config("quick", [f"data.source={location}"]), "quick", Machine()),
        World(choose_device("auto")),
    )
    trainer = Trainer(plan, world)
    size = plan.config.train.batch_size

    def images_per_second(delay: float) -> float:
        proxy.delay = delay
        with create_loader(plan.dataset, range(size), 0, 0, world.device) as batches:
            trainer.train_step(next(batches), 0)  # Filling the lanes is part of starting, not of the speed.
            start = time.perf_counter()
            for step in range(STEPS):
                trainer.train_step(next(batches), step)["loss"].item()
            return STEPS * size / (time.perf_counter() - start)

    prompt, delayed = zip(
        *[(images_per_second(0), images_per_second(DELAY_SECONDS)) for _ in range(ROUNDS)], strict=True
    )
    kept = spread([100 * slow / fast for slow, fast in zip(delayed, prompt, strict=True)], 0)
    print(f"{name}: {spread(prompt, 1)} images/s, and {spread(delayed, 1)} delayed: {kept}% kept")


dataset, scratch = workplace()
keep_freed_memory()
with serving(FileServer(shards_of(dataset, scratch))) as url, serving(proxy := FaultyProxy(url)) as proxied:
    compare("http", proxied, proxy)
with s3_server() as s3, serving(proxy := FaultyProxy(s3.endpoint)) as proxied:
    os.environ.update(s3_environment(proxied))
    run(*YOLOV3, "shard", dataset, f"{s3.bucket}/shards")
    compare("s3", f"{s3.bucket}/shards", proxy)
