"""Run the benchmarks, each in a process of its own. docs/benchmarks.md has the figures and the methods."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.data.scenes import write_scenes

AGAINST_THE_PEER = ["evaluation", "training", "loader", "prediction"]
NAMES = [*AGAINST_THE_PEER, "step", "pauses", "nodes", "memory", "commands", "scoring", "sharding", "remote"]
NAMES += ["large_evaluation", "operations", "pixels", "bucket"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a dataset in COCO's layout, with train and val; by default generated scenes")
parser.add_argument(
    "--photos", default="", help="natural photographs for the commands benchmark; by default those of --data"
)
parser.add_argument("--short", action="store_true", help="only those against the peer, with fewer rounds and epochs")
parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; by default all")
arguments = parser.parse_args()
if not set(arguments.names) <= set(NAMES) or not Path(arguments.data or ".").is_dir():
    parser.error(f"give a dataset's folder, as in make bench DATA=dir, and names from {', '.join(NAMES)}")
os.environ.update(BENCH_SHORT="1" * arguments.short, BENCH_PHOTOS=arguments.photos)
failed = False
with tempfile.TemporaryDirectory() as scratch:
    if not arguments.data:
        write_scenes(Path(scratch, "scenes"), {"train": 200, "val": 80}, size=(640, 480))
    for name in arguments.names or (AGAINST_THE_PEER if arguments.short else NAMES):
        print(f"\n== {name}", flush=True)
        script = Path(__file__).with_name(f"bench_{name}.py")
        failed |= bool(
            subprocess.call([sys.executable, "-u", script, arguments.data or Path(scratch, "scenes"), scratch])
        )
sys.exit(failed)
