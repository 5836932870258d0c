"""`yolov3 dashboard` and `yolov3 sync`: the commands that need a W&B account."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from pipeline.errors import UserError, missing_extra
from pipeline.evaluation.upload import send_results
from pipeline.filesystem.folders import written_locally
from pipeline.filesystem.locks import locked
from pipeline.store.results import run_results
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import read_rows
from pipeline.tracking.sinks import wandb_run_of
from pipeline.tracking.wandb_sink import Job, Outcome, finish, import_wandb, project_name, send_rows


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


def sync(run: RunFolder, dry_run: bool) -> None:
    """From the run's own files, and not from W&B's segments: the server may have any part of those already."""
    if not any((run.path / "wandb").glob("*run-*")):
        raise UserError(f"{run.path} has no W&B runs. Name a run folder that was trained with tracking on.")
    (config, provenance), rows, results = run.read_config(), read_rows(run.metrics_file), run_results(run)
    if (state := run.state(provenance.total_steps)) == "training":
        print(f"{run.path} is training, so its rows are left for a later sync.")  # Ours would end its W&B run.
        rows = []
    if dry_run:
        print(f"Of {len(rows):,} rows of metrics and {len(results):,} results, those that W&B lacks would be sent.")
        return
    wandb, outcome = _logged_in(), "finished" if state == "finished" else _outcome(run)

    def send(job: Job, work: Callable[[Any], int], outcome: Outcome) -> int:
        with written_locally(run.path) as folder:
            wanted = wandb_run_of(config, provenance, run, job, folder)
            with wanted.staging_in_run_folder():
                count = work(opened := wanted.open("online"))
                finish(opened, outcome)
        return count

    try:
        with locked(run.reporter_lock, wait=True):
            sent_rows = send("train", partial(send_rows, rows), outcome) if rows else 0
            sent = send("eval", partial(send_results, run, results, [], config.tracking), "finished") if results else 0
    except (wandb.Error, TimeoutError) as error:
        raise UserError(f"W&B did not take the run: {error}. Check the network and `wandb login`.") from None
    print(f"Sent {sent_rows:,} rows of metrics and {sent:,} results that W&B lacked.")


def _outcome(run: RunFolder) -> Outcome:
    """A trainer that was killed could not write one."""
    written = run.outcome_file.read_bytes() if run.outcome_file.exists() else b""
    return next((outcome for outcome in get_args(Outcome) if outcome.encode() == written), "failed")


def _logged_in() -> Any:
    wandb = import_wandb()
    wandb.setup(wandb.Settings(silent=True))  # It would warn of each row that the server has already.
    if not wandb.login(prompt=False, verify=False):
        raise UserError("You are not logged in to W&B, or WANDB_MODE is offline. Run: wandb login")
    return wandb
