"""report.html, for a run or for one model on a dataset: one file that needs no account and no network."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pipeline.config.load import to_yaml
from pipeline.evaluation import plots
from pipeline.evaluation.diagnosis import WorstImage, read_diagnosis
from pipeline.evaluation.review_files import REVIEW, Review
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import write_bytes
from pipeline.imaging import drawing
from pipeline.imaging.images import load_picture
from pipeline.store.results import Result, as_text, best_step, figures, unshared_text
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import LOSS_TERMS, RATES, read_rows

REPORT = "report.html"


def write_report(run: RunFolder, results: dict[int, Result]) -> None:
    """The curves cover the whole run, and the rest describes its best model."""
    (config, provenance), rows, step = run.read_config(), read_rows(run.metrics_file), best_step(results)
    logged, augment = rows[-1] if rows else {}, config.augment
    mosaic_end = (
        augment.mosaic_until * provenance.total_steps if augment.mosaic and 0 < augment.mosaic_until < 1 else None
    )
    mark = mosaic_end if mosaic_end and mosaic_end <= logged.get("step", 0) else None
    scores = [result | {"step": scored} for scored, result in results.items()]
    losses = [name for name in ("loss", *LOSS_TERMS) if name in logged]
    training = {
        "provenance": provenance,
        "config": to_yaml(config),
        "step": logged.get("step", 0),
        "speed": np.median([row["images_per_second"] for row in rows] or [0]),
        "best_step": step,
        "batch": run.batch_picture.read_bytes() if run.batch_picture.exists() else None,
        "charts": {
            "Validation AP": plots.over_steps(scores, ["AP", "AP50", "AP75"], mark),
            "Loss": plots.over_steps(rows, losses, mark, logarithmic=True),
            "Learning rate": plots.over_steps(rows, [name for name in RATES if name in logged], mark),
            "Images per second": plots.over_steps(rows, ["images_per_second"], mark),
        },
    }
    _write(run.report_file, results[step], run.result_dir(step), name=run.path.resolve().name, training=training)


def write_model_report(model: Place, data: str, result: Result, review: Review, folder: Place) -> None:
    _write(folder / REPORT, result, folder, name=model.name, data=data, review=review, review_file=REVIEW)


def _write(path: Place, result: Result, folder: Place, **parts: Any) -> None:
    diagnosis = read_diagnosis(folder)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {
        "figure": as_text,
        "base64": lambda content: base64.b64encode(content).decode(),
        "drawn": lambda image: _drawn(folder, image, diagnosis.classes),
        "saved": lambda name: (folder / name).read_bytes(),
    }
    page = templates.get_template(REPORT).render(
        {"training": None, "review": None} | parts,
        result=result,
        figures=figures(result),
        unshared=unshared_text(result),
        per_class=sorted(
            result["per_class"].items(), key=lambda pair: -1 if pair[1] is None else pair[1], reverse=True
        ),
        diagnosis=diagnosis,
        colours={name.lower(): getattr(drawing, name) for name in ("RIGHT", "MISSED", "FALSE", "LABELLED", "SEEN")},
        model_charts={
            "Precision and recall": plots.precision_recall(diagnosis, result),
            "F1 by confidence": plots.f1_by_confidence(diagnosis),
            f"Confusions at confidence {diagnosis.best_conf:.2f}": plots.confusion_matrix(diagnosis),
        },
    )
    write_bytes(path, page.encode(errors="replace"))


def _drawn(folder: Place, image: WorstImage, classes: list[str]) -> bytes:
    """Only errors have captions, so that they stand out in a crowd. A result of 0.1.0 shows every box as an error."""
    shown = [
        (box, drawing.FALSE, f"{classes[box.class_index]} {box.score:.2f}")
        for box in image.predicted
        if not box.is_matched
    ]
    shown += [(box, drawing.MISSED, classes[box.class_index]) for box in image.truth if not box.is_matched]
    shown += [(box, drawing.RIGHT, "") for box in image.predicted if box.is_matched]
    boxes, colours, captions = zip(*shown, strict=True) if shown else ((), (), ())
    pixels, corners = (
        load_picture((folder / image.picture).read_bytes()).pixels,
        np.array([box.corners for box in boxes]),
    )
    drawing.draw_in_colours(pixels, corners, colours, captions, line=2).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()
