"""`yolov3 dashboard` and `yolov3 sync`: the commands that need a W&B account."""

import subprocess
import sys
from typing import Any

from pipeline.errors import UserError, missing_extra
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.wandb_sink import import_wandb, project_name


def create_dashboard(entity: str | None, project: str | None) -> None:
    wandb = _logged_in()
    try:
        from pipeline.tracking.dashboard import workspace
    except ImportError:
        raise missing_extra("A dashboard", "dashboard") from None
    try:
        print(f"Created {workspace(entity or wandb.Api().default_entity, project_name(project or '')).save().url}")
    except Exception as error:  # The client raises many kinds.
        raise UserError(
            f"W&B did not take the dashboard: {error}. Check the network, --entity and --project."
        ) from None


def sync(run: RunFolder, dry_run: bool) -> int:
    """W&B sends the segments of a resumed run in order, and passes over those that it has."""
    segments = sorted(run.path.resolve().glob("wandb/*run-*"))
    if not segments:
        raise UserError(f"{run.path} has no W&B runs. Name a run folder that was trained with tracking on.")
    if not dry_run:
        _logged_in()
    # An online segment may have ended while the server was down. One that is still being written must be left.
    online = [] if run.state(run.read_config()[1].total_steps) == "training" else ["--include-online"]
    return subprocess.call(
        [sys.executable, "-m", "wandb", "sync", "--dry-run" if dry_run else "--yes", *online, *segments]
    )


def _logged_in() -> Any:
    wandb = import_wandb()
    if not wandb.login(prompt=False, verify=False):
        raise UserError("You are not logged in to W&B, or WANDB_MODE is offline. Run: wandb login")
    return wandb
