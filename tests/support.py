"""What several test modules share."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from pipeline.config.load import load_config
from pipeline.data.batch import pad_targets
from pipeline.data.loader import create_loader
from pipeline.data.records import training_boxes
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.model.network import Network
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.runtime.distributed import World
from pipeline.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
MICRO_CFG = ROOT / "tests" / "micro.cfg"
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
YOLOV3 = [sys.executable, "-m", "pipeline"]
LAUNCH = [*YOLOV3, "run", "quick"]
# -o keeps make from installing: the tests' own environment serves.
MAKE = ["make", "-C", ROOT, f"BIN={Path(sys.executable).parent}", "-o", ".venv/.installed"]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_downloads = pytest.mark.skipif(
    "YOLOV3_TEST_DOWNLOADS" not in os.environ, reason="YOLOV3_TEST_DOWNLOADS is not set"
)


def needs(*programs):
    usable = os.geteuid() == 0 and all(map(shutil.which, programs))
    return pytest.mark.skipif(not usable, reason=f"needs root and {', '.join(programs)}")


def real_data(path):
    if "YOLOV3_TEST_DATA" not in os.environ:
        pytest.skip("YOLOV3_TEST_DATA does not name the folder of real data")
    return Path(os.environ["YOLOV3_TEST_DATA"], path)


def micro_settings(shards, run_dir, *more):
    """Overrides for a run of the micro network. Later ones win."""
    return [
        *(f"data.train={shards / 'train'}", f"data.val={shards / 'val'}", f"run.dir={run_dir}"),
        *(f"model.name={MICRO_CFG}", "model.size=64", "train.steps=12", "train.device=cpu", "tracking.mode=disabled"),
        "checkpoint.keep=2",  # Tests remove the last one, to resume from the one before.
        *map(str, more),
    ]


def micro_overrides(shards, run_dir, *more):
    """The same, as the Python API takes them."""
    return dict(setting.split("=", 1) for setting in micro_settings(shards, run_dir, *more))


def new_trainer(overrides, recipe="quick", world=None):
    world = world or World(CPU)
    plan = plan_run(load_config(recipe, overrides), recipe, Machine(world.size))
    return Trainer(plan, world)


def on_a_fixed_batch(shards, *settings, recipe="quick", device=CPU):
    overrides = micro_settings(
        shards, "run", "train.steps=30", "train.batch_size=8", "schedule.warmup_steps=3", *settings
    )
    trainer = new_trainer(overrides, recipe, World(device))
    with create_loader(trainer.plan.dataset, range(8), 0, 0, device) as batches:
        return trainer, next(batches)


def assert_learns(trainer, batch):
    losses = [trainer.train_step(batch, step)["loss"].item() for step in range(30)]
    assert losses[-1] < 0.9 * losses[0]


def code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def without_hub(folder):
    """The environment of a machine with no network and an empty Hugging Face cache."""
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "empty"), "HF_HUB_CACHE": str(folder / "empty")}


def torchrun(ranks, *arguments):
    agent = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*agent, f"--nproc-per-node={ranks}", *map(str, arguments)]


def run(command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def result_of(run_dir, step):
    return json.loads((run_dir / f"eval/step-{step}/metrics.json").read_text())


def logged_steps(run_dir):
    path = run_dir / "metrics.jsonl"
    return [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def assert_same_weights(first_run, second_run):
    first, second = (load_file(folder / "models" / "last.safetensors") for folder in (first_run, second_run))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def targets_of(*images):
    """Each image is a list of (class, x1, y1, x2, y2)."""
    arrays = [np.array(rows, np.float64).reshape(-1, 5) for rows in images]
    return pad_targets([(rows[:, 1:], rows[:, 0].astype(np.int64)) for rows in arrays], CPU)


@torch.no_grad()
def lively_network(architecture, size):
    """Random weights whose BatchNorm statistics suit them, so that a signal reaches the heads."""
    torch.manual_seed(0)
    network = Network(architecture, size)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.3, 0.8)
            module.bias.uniform_(-0.3, 0.6)
            module.momentum = 1.0
    network.train()(torch.rand(4, 3, size[1], size[0]))
    return network.eval()


def sharded_boxes(folder):
    """By each image's base name, rows of class name, x, y, width and height."""
    shards, found = ShardSet(Folder(folder)), {}
    for sample in shards:
        corners, classes = training_boxes(sample.labels, shards.manifest.class_of_category)
        rows = [
            (shards.manifest.classes[c], *box[:2], *(box[2:] - box[:2]))
            for c, box in zip(classes, corners, strict=True)
        ]
        found[Path(sample.labels.file_name).name.lower()] = rows
    return found
