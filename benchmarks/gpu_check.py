"""Run the CUDA tests, time training and prediction, and write it all to one file. It needs no network or dataset."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch

import peer
from pipeline.data.scenes import write_scenes
from pipeline.runtime.hardware import require_working_driver
from pipeline.runtime.parallel import usable_cores

HERE = Path(__file__).parent
COCO_CLASSES = 80


def scenes_with_coco_head(folder: Path) -> Path:
    """The head and the loss cost more with more classes, so unused ones are added."""
    write_scenes(folder, {"train": 64, "val": 200}, size=(640, 480))
    for path in folder.glob("annotations/*.json"):
        labels = json.loads(path.read_text())
        unused = range(len(labels["categories"]) + 1, COCO_CLASSES + 1)
        labels["categories"] += [{"id": number, "name": f"class {number}"} for number in unused]
        path.write_text(json.dumps(labels))
    return folder


def report(line: str) -> None:
    for stream in (sys.stdout, out):
        print(line, file=stream, flush=True)


def passes(name: str, *arguments: object) -> bool:
    report(f"\n== {name}, from {time.monotonic() - start:.0f} s")
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            report(line.rstrip())
    return process.returncode == 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
arguments, start = parser.parse_args(), time.monotonic()
require_working_driver()
os.environ.update(BENCH_SHORT="1", BENCH_ALONE="" if peer.is_installed() else "1")
with arguments.out.open("w") as out, tempfile.TemporaryDirectory() as scratch:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    report(f"{', '.join(gpus) or 'No GPU, so the CUDA tests skip and the timings are of the CPU'}")
    report(f"{usable_cores()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    side_by_side = [f"--numprocesses={min(6, usable_cores())}"] if gpus and find_spec("xdist") else []
    results = [passes("tests", "-m", "pytest", "-q", "--tb=short", *side_by_side, HERE.parent / "tests" / "cuda")]
    dataset = scenes_with_coco_head(Path(scratch, "scenes"))
    results += [
        passes(name, HERE / f"bench_{name}.py", dataset, scratch) for name in ("step", "training", "prediction")
    ]
    report(
        f"\n{'Passed' if all(results) else 'FAILED'} in {time.monotonic() - start:.0f} s. This is in {arguments.out}."
    )
sys.exit(not all(results))
