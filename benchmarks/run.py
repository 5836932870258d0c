"""Run the benchmarks, each in a process of its own. docs/benchmarks.md has the figures and the methods."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ["step", "loader", "memory", "scoring", "prediction", "sharding", "remote"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="a dataset of photographs in COCO's layout, with train and val")
parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; by default all")
arguments = parser.parse_args()
if not arguments.data or not set(arguments.names) <= set(NAMES):
    parser.error(f"give a dataset, as in make bench DATA=dir, and names from {', '.join(NAMES)}")
with tempfile.TemporaryDirectory() as scratch:
    for name in arguments.names or NAMES:
        print(f"\n== {name}", flush=True)
        subprocess.run(
            [sys.executable, Path(__file__).with_name(f"bench_{name}.py"), arguments.data, scratch], check=True
        )
