"""`yolov3 status`: runs side by side."""

import logging
import shutil
from contextlib import suppress
from textwrap import TextWrapper
from typing import Any

from pipeline.errors import UserError
from pipeline.filesystem.buckets import place
from pipeline.filesystem.files import pretty_json
from pipeline.model.names import describe
from pipeline.runtime.terminal import TABLE_WIDTH, table_text
from pipeline.store.model_card import read_header
from pipeline.store.provenance import Provenance
from pipeline.store.results import as_text, best_step, interval_text, run_results
from pipeline.store.run_folder import RunFolder, identity
from pipeline.tracking.metrics_log import read_rows

logger = logging.getLogger(__name__)

Status = dict[str, Any]


def status(paths: list[str], as_json: bool) -> int:
    """A folder that is not a run is named, the others are still shown, and the exit status is then 1."""
    runs = []
    for path in paths:
        try:
            runs.append(_status(RunFolder(place(path))))
        except UserError as error:
            logger.error(error)
    differing = {key for run in runs for key, value in run["settings"].items() if value != runs[0]["settings"][key]}
    for run in runs:
        run["settings"] = {key: value for key, value in run["settings"].items() if key in differing}
    if as_json or runs:
        print(pretty_json(runs) if as_json else _as_text(runs, shutil.get_terminal_size((TABLE_WIDTH, 0)).columns))
    return int(len(runs) < len(paths))


def _status(run: RunFolder) -> Status:
    (config, provenance), results = run.read_config(), run_results(run)
    last = (read_rows(run.metrics_file) or [{"step": 0}])[-1]
    scores = {
        step: {"step": step} | {key: result.get(key) for key in ("AP", "interval", "images")}
        for step, result in results.items()
    }
    return {
        "run": str(run.path),
        "state": run.state(provenance.total_steps),
        "step": last["step"],
        "total_steps": provenance.total_steps,
        "images_per_second": last.get("images_per_second"),
        "latest": scores[max(results)] if results else None,
        "best": scores[best_step(results)] if results else None,
        "network": _network(run, provenance),
        "parent": config.model.weights or None,
        "settings": identity(config, provenance.inputs),
    }


def _network(run: RunFolder, provenance: Provenance) -> str | None:
    if not provenance.network:  # Version 1 did not record it.
        with suppress(UserError):
            return describe(read_header(run.model_file("last")).card.architecture)
    return provenance.network or None


def _as_text(runs: list[Status], width: int) -> str:
    """A table of the figures, and below it what may be long."""
    rows = [
        [
            run["run"],
            run["state"],
            f"{run['step']:,}/{run['total_steps']:,}",
            f"{run['images_per_second']:.1f}" if run["step"] else "-",
            *(as_text(score["AP"]) if score else "-" for score in (run["latest"], run["best"])),
        ]
        for run in runs
    ]
    lines = table_text(["Run", "State", "Step", "Images/s", "Latest AP", "Best AP"], rows, 2, width).splitlines()
    # Only between words, so that a path can be copied whole.
    wrap = TextWrapper(width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False).wrap
    for run in runs:
        described = {name: run[name] and _score_text(run[name]) for name in ("latest", "best")}
        described |= {"network": run["network"], "parent": run["parent"]}
        details = {name: text for name, text in described.items() if text} | run["settings"]
        lines += ["", run["run"], *(line for name, value in details.items() for line in wrap(f"  {name}: {value}"))]
    return "\n".join(lines)


def _score_text(score: Status) -> str:
    images = f" on {score['images']:,} images" if score["images"] else ""
    return f"AP {as_text(score['AP'])} at {score['step']:,}{images}{interval_text(score)}"
