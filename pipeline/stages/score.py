"""`yolov3 score`: a results file from any detector against COCO labels."""

import sys
from pathlib import Path

from pipeline.config.schema import EvalConfig
from pipeline.data.sources.coco import read_labels
from pipeline.data.vetting import refuse_bad_labels
from pipeline.evaluation.scoring import Detection, score_detections
from pipeline.evaluation.table import print_scores
from pipeline.files import pretty_json, read_json


def score(labels: Path, results: Path, settings: EvalConfig, as_json: bool) -> None:
    truth = read_labels(labels)
    refuse_bad_labels(truth)
    detections = read_json(results, list[Detection], "a COCO results file")
    for fault in truth.bad_labels:
        print(f"warning: left out {fault}", file=sys.stderr)
    if unknown := sorted({found.category_id for found in detections}.difference(truth.category_ids)):
        print(
            f"warning: {results} has category ids that {labels} lacks, and they are not scored: {unknown[:10]}. "
            "Results must use the labels' own ids, not class indices.",
            file=sys.stderr,
        )
    scores = score_detections(truth, detections, settings.scorer, settings.max_detections)
    if as_json:
        print(pretty_json(scores))
    else:
        print_scores(scores)
