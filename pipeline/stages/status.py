"""`yolov3 status`: runs side by side."""

import logging
from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.model.names import describe
from pipeline.runtime.terminal import table_text
from pipeline.store.model_card import read_header
from pipeline.store.provenance import Provenance
from pipeline.store.results import as_text, best_step, run_results
from pipeline.store.run_folder import RunFolder, identity
from pipeline.tracking.metrics_log import read_rows

logger = logging.getLogger(__name__)


def status(paths: list[Path]) -> int:
    """A folder that is not a run is named, the others are still shown, and the exit status is then 1."""
    rows, experiments = [], []
    for path in paths:
        run = RunFolder(path)
        try:
            config, provenance = run.read_config()
        except UserError as error:
            logger.error(error)
            continue
        rows.append(
            [
                path,
                run.state(provenance.total_steps),
                *_progress(run, provenance.total_steps),
                *_scores(run),
                _network(run, provenance),
                config.model.weights or "-",
            ]
        )
        experiments.append(identity(config, provenance.inputs))
    if rows:
        differing = [key for key in experiments[0] if any(other[key] != experiments[0][key] for other in experiments)]
        columns = ["Run", "State", "Step", "Images/s", "Latest AP", "Best AP", "Network", "Parent", *differing]
        cells = [
            [*row, *(str(values[key]) for key in differing)] for row, values in zip(rows, experiments, strict=True)
        ]
        print(table_text(columns, cells, text_columns=2), end="")
    return int(len(rows) < len(paths))


def _network(run: RunFolder, provenance: Provenance) -> str:
    if not provenance.network:  # Version 1 did not record it.
        with suppress(UserError):
            return describe(read_header(run.model_file("last")).card.architecture)
    return provenance.network or "-"


def _progress(run: RunFolder, total_steps: int) -> tuple[str, str]:
    last = (read_rows(run.metrics_file) or [{"step": 0}])[-1]
    return f"{last['step']:,}/{total_steps:,}", f"{last['images_per_second']:.1f}" if last["step"] else "-"


def _scores(run: RunFolder) -> list[str]:
    results = run_results(run)
    if not results:
        return ["-", "-"]
    return [f"{as_text(results[step]['AP'])} at {step:,}" for step in (max(results), best_step(results))]
