"""With this folder on PYTHONPATH, ranks and evaluators only note in $STARTED what they were given."""

import json
import os
import sys
import time
from pathlib import Path

command, folder = sys.orig_argv, Path(os.environ["STARTED"])
if "LOCAL_RANK" in os.environ or "eval" in command:
    is_step = "SLURM_STEP_ID" in os.environ
    role = "rank" if "eval" not in command else "inside" if is_step else os.environ["SLURM_JOB_NAME"].partition("-")[0]
    (folder / f"{role}.{os.getpid()}").write_text(json.dumps({"command": command, **os.environ}))
    while role == "rank" and not all(any(folder.glob(f"{live}.*")) for live in ("watch", "inside")):
        time.sleep(0.1)
    os._exit(0)
