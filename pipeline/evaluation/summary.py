"""What follows from a run's results: its best model, its report and its evaluation run in W&B."""

from contextlib import closing, suppress
from functools import partial

from pipeline.errors import UserError
from pipeline.evaluation import upload
from pipeline.filesystem.files import link_file
from pipeline.filesystem.locks import locked
from pipeline.store.model_card import read_header
from pipeline.store.results import Result, best_step, run_results
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.sinks import Sinks

_REPORTED = ".reported"  # marks a result, so that what a killed evaluator left undone is done by the next


def bring_up_to_date(run: RunFolder, conditions: Result) -> dict[int, Result]:
    """Gives the results that stand. It writes nothing if none is new, or if they are not of the run's own settings."""
    results = run_results(run, conditions)
    if (
        not results
        or run.variant
        or (run.report_file.exists() and _best_is_current(run, results) and not _unreported(run, results))
    ):
        return results
    with locked(run.reporter_lock, wait=True):
        results = run_results(run, conditions)  # Another evaluator may have added one.
        if results:
            _report(run, results)
    return results


def _report(run: RunFolder, results: dict[int, Result]) -> None:
    from pipeline.evaluation.report import write_report  # matplotlib is slow to import.

    best, steps = best_step(results), _unreported(run, results)
    if not _best_is_current(run, results):
        link_file(run.model_file(best), run.model_file("best"))
    if not steps:
        write_report(run, results)
        return
    config, provenance = run.read_config()
    with closing(Sinks(config, provenance, run, "eval")) as sinks:
        sinks.wandb.submit(partial(upload.send_results, run, results, steps, config.tracking))
        for step in steps:
            sinks.log_to_tensorboard(upload.scalars(step, results[step]))
        write_report(run, results)
    for step in steps:
        (run.result_dir(step) / _REPORTED).touch()


def _unreported(run: RunFolder, results: dict[int, Result]) -> list[int]:
    return [step for step in results if not (run.result_dir(step) / _REPORTED).exists()]


def _best_is_current(run: RunFolder, results: dict[int, Result]) -> bool:
    with suppress(UserError):
        return read_header(run.model_file("best")).sha256 == results[best_step(results)]["model_sha256"]
    return False
