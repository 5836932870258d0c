"""report.html: one file that needs no account and no network."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np

from pipeline.config.load import to_yaml
from pipeline.evaluation import plots
from pipeline.evaluation.diagnosis import Box, read_diagnosis
from pipeline.filesystem.files import write_bytes
from pipeline.imaging.drawing import draw_boxes
from pipeline.imaging.images import load_picture
from pipeline.store.results import Result, as_text, best_step, figures
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import LOSS_TERMS, RATES, read_rows


def write_report(run: RunFolder, results: dict[int, Result]) -> None:
    """The curves cover the whole run, and the rest describes its best model."""
    (config, provenance), rows, step = run.read_config(), read_rows(run.metrics_file), best_step(results)
    best, folder = results[step], run.result_dir(step)
    diagnosis = read_diagnosis(folder)
    logged = rows[-1] if rows else {}
    scores = [result | {"step": scored} for scored, result in results.items()]
    training_charts = {
        "Validation AP": plots.over_steps(scores, ["AP", "AP50", "AP75"]),
        "Loss": plots.over_steps(rows, [name for name in ("loss", *LOSS_TERMS) if name in logged], logarithmic=True),
        "Learning rate": plots.over_steps(rows, [name for name in RATES if name in logged]),
        "Images per second": plots.over_steps(rows, ["images_per_second"]),
    }
    model_charts = {
        "Precision and recall": plots.precision_recall(diagnosis, best),
        "F1 by confidence": plots.f1_by_confidence(diagnosis),
        f"Confusions at confidence {diagnosis.best_conf:.2f}": plots.confusion_matrix(diagnosis),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {
        "figure": as_text,
        "base64": lambda content: base64.b64encode(content).decode(),
        "drawn": lambda boxes, picture: _drawn(folder / picture, boxes, diagnosis.classes),
    }
    page = templates.get_template("report.html").render(
        name=run.path.resolve().name,
        provenance=provenance,
        config=to_yaml(config),
        step=logged.get("step", 0),
        speed=np.median([row["images_per_second"] for row in rows] or [0]),
        best_step=step,
        figures=figures(best),
        per_class=sorted(best["per_class"].items(), key=lambda pair: -1 if pair[1] is None else pair[1], reverse=True),
        diagnosis=diagnosis,
        training_charts=training_charts,
        model_charts=model_charts,
        batch=run.batch_picture.read_bytes() if run.batch_picture.exists() else None,
    )
    write_bytes(run.report_file, page.encode(errors="replace"))


def _drawn(picture: Path, boxes: list[Box], classes: list[str]) -> bytes:
    captions = [classes[box.class_index] + ("" if box.score is None else f" {box.score:.2f}") for box in boxes]
    corners, indices = np.array([box.corners for box in boxes]), np.array([box.class_index for box in boxes])
    draw_boxes(load_picture(picture).pixels, corners, indices, captions).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()
